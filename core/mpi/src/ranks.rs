//! An MPI communicator.
#![allow(unsafe_code)]

use bluefog_membership::Rank;
use bluefog_mpi_abi::{Calls, Comm};

use crate::plugin;

/// Some of the job's ranks, which can tell one another a few bytes during start-up. All of them
/// must make the same calls, apart from `rank` and `size`.
pub struct Ranks {
    pub(crate) calls: &'static Calls,
    /// Live until this is dropped.
    pub(crate) comm: Comm,
}

impl Ranks {
    /// This process's position among them.
    pub fn rank(&self) -> Rank {
        // SAFETY: the handle is live.
        unsafe { (self.calls.rank)(self.comm) as Rank }
    }

    /// How many they are.
    pub fn size(&self) -> usize {
        // SAFETY: the handle is live.
        unsafe { (self.calls.size)(self.comm) }
    }

    /// Those of them that are on this host.
    pub fn on_this_host(&self) -> Self {
        // SAFETY: the handle is live.
        Self { calls: self.calls, comm: unsafe { (self.calls.on_this_host)(self.comm) } }
    }

    /// The bytes of each, in order of position.
    pub fn allgather(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        // SAFETY: the handle is live, and the reader comes with its context.
        plugin::collect(|read, context| unsafe {
            (self.calls.allgather)(self.comm, bytes.as_ptr(), bytes.len(), read, context);
        })
    }

    /// The same ranks, with messages of their own, and failures that come back as codes.
    pub(crate) fn duplicate(&self) -> Self {
        // SAFETY: the handle is live.
        Self { calls: self.calls, comm: unsafe { (self.calls.duplicate)(self.comm) } }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.calls.free)(self.comm) };
    }
}
