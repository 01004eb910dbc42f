//! Starting and ending MPI, which another library in the process may also be using.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;

use bluefog_membership::Rank;
use mpi::datatype::PartitionMut;
use mpi::environment::{self, Threading};
use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::calls;

/// Why MPI cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum MpiError {
    /// MPI was finalized already.
    #[error("MPI has been finalized in this process, and cannot be started again")]
    Finalized,
    /// Another library started MPI for a single thread.
    #[error(
        "MPI was started without MPI_THREAD_MULTIPLE, which the MPI link needs; with mpi4py, leave rc.thread_level at its default"
    )]
    Threading,
}

/// Some of the job's ranks, which can tell one another a few bytes during start-up. All of them
/// must make the same calls, apart from `rank` and `size`.
pub struct Ranks(SimpleCommunicator);

impl Ranks {
    /// This process's position among them.
    pub fn rank(&self) -> Rank {
        self.0.rank() as Rank
    }

    /// How many they are.
    pub fn size(&self) -> usize {
        self.0.size() as usize
    }

    /// Those of them that are on this host.
    pub fn on_this_host(&self) -> Self {
        Self(self.0.split_shared(self.0.rank()))
    }

    /// The bytes of each, in order of position.
    pub fn allgather(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let mut lens = vec![0; self.0.size() as usize];
        self.0.all_gather_into(&(bytes.len() as i32), &mut lens[..]);
        let starts = lens.iter().scan(0, |end, len| Some(mem::replace(end, *end + len)));
        let starts: Vec<i32> = starts.collect();
        let mut all = vec![0u8; lens.iter().sum::<i32>() as usize];
        let mut parts = PartitionMut::new(&mut all[..], &lens[..], &starts[..]);
        self.0.all_gather_varcount_into(bytes, &mut parts);
        starts
            .iter()
            .zip(lens)
            .map(|(&at, len)| all[at as usize..][..len as usize].into())
            .collect()
    }
}

/// Never freed, since freeing is collective; finalizing MPI does that.
struct Comm(ManuallyDrop<SimpleCommunicator>);

// SAFETY: a channel is made only under MPI_THREAD_MULTIPLE.
unsafe impl Send for Comm {}

/// A communicator of our own, which closes when MPI is finalized.
#[derive(Clone)]
pub(crate) struct Channel(Arc<Mutex<Option<Comm>>>);

impl Channel {
    /// MPI cannot be finalized while the guard lives.
    pub(crate) fn lock(&self) -> Result<MappedMutexGuard<'_, SimpleCommunicator>, String> {
        MutexGuard::try_map(self.0.lock(), |comm| comm.as_mut().map(|comm| &mut *comm.0))
            .map_err(|_| "MPI has been finalized".into())
    }
}

/// This process's use of MPI.
pub struct Session {
    /// Whether we started MPI, and so have to finalize it.
    owned: bool,
}

type Hook = Box<dyn FnOnce() + Send>;

impl Session {
    /// Whether `mpirun` started this process.
    pub fn is_launched() -> bool {
        ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Starts MPI, unless another library has. All ranks must call this together.
    pub fn start() -> Result<Self, MpiError> {
        if environment::is_finalized() {
            return Err(MpiError::Finalized);
        }
        // Dropping the universe would finalize MPI.
        let owned = mpi::initialize_with_threading(Threading::Multiple).map(mem::forget).is_some();
        Ok(Self { owned })
    }

    /// All ranks of the job.
    pub fn world(&self) -> Ranks {
        Ranks(SimpleCommunicator::world())
    }

    /// Collective.
    pub(crate) fn channel(&self) -> Result<Channel, MpiError> {
        let comm = Comm(ManuallyDrop::new(self.world().0.duplicate()));
        if environment::threading_support() != Threading::Multiple {
            return Err(MpiError::Threading);
        }
        calls::return_errors(&comm.0);
        let channel = Channel(Arc::new(Mutex::new(Some(comm))));
        let closing = channel.clone();
        self.before_finalize(move || *closing.0.lock() = None);
        Ok(channel)
    }

    /// Runs `hook` at the start of `MPI_Finalize`, whoever calls that. Later hooks run first.
    pub fn before_finalize(&self, hook: impl FnOnce() + Send + 'static) {
        unsafe extern "C" fn run(
            _: ffi::MPI_Comm,
            _: c_int,
            hook: *mut c_void,
            _: *mut c_void,
        ) -> c_int {
            // SAFETY: MPI passes back the box made below, once.
            let hook = unsafe { Box::from_raw(hook.cast::<Hook>()) };
            hook();
            ffi::MPI_SUCCESS as c_int
        }
        unsafe extern "C" fn no_copy(
            _: ffi::MPI_Comm,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            keep: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a valid flag.
            unsafe { *keep = 0 };
            ffi::MPI_SUCCESS as c_int
        }
        let hook: *mut Hook = Box::into_raw(Box::new(Box::new(hook)));
        let mut key = 0;
        // SAFETY: MPI is initialised. It deletes MPI_COMM_SELF's attributes first when finalizing.
        unsafe {
            ffi::MPI_Comm_create_keyval(Some(no_copy), Some(run), &mut key, ptr::null_mut());
            ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook.cast());
        }
    }

    /// Finalizes MPI if we started it. Collective.
    pub fn end(&self) {
        if self.owned && !environment::is_finalized() {
            // SAFETY: our channels close themselves first, by their hooks.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}
