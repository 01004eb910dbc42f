//! Starting and ending MPI, which another library in the process may also be using.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use bluefog_mpi_abi::Calls;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::error::MpiError;
use crate::plugin;
use crate::ranks::Ranks;

/// Never freed, since freeing is collective; finalizing MPI does that.
struct Comm(ManuallyDrop<Ranks>);

// SAFETY: a channel is made only under MPI_THREAD_MULTIPLE.
unsafe impl Send for Comm {}

/// A communicator of our own, which closes when MPI is finalized.
#[derive(Clone)]
pub(crate) struct Channel(Arc<Mutex<Option<Comm>>>);

impl Channel {
    /// MPI cannot be finalized while the guard lives.
    pub(crate) fn lock(&self) -> Result<MappedMutexGuard<'_, Ranks>, String> {
        MutexGuard::try_map(self.0.lock(), |comm| comm.as_mut().map(|comm| &mut *comm.0))
            .map_err(|_| "MPI has been finalized".into())
    }
}

/// This process's use of MPI.
pub struct Session {
    calls: &'static Calls,
    /// Whether we started MPI, and so have to finalize it.
    owned: bool,
}

type Hook = Box<dyn FnOnce() + Send>;

impl Session {
    /// Whether `mpirun` started this process.
    pub fn is_launched() -> bool {
        ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Loads MPI and starts it, unless another library has. All ranks must call this together.
    pub fn start() -> Result<Self, MpiError> {
        let calls = plugin::load()?;
        if (calls.is_finalized)() {
            return Err(MpiError::Finalized);
        }
        Ok(Self { calls, owned: (calls.initialize)() })
    }

    /// All ranks of the job.
    pub fn world(&self) -> Ranks {
        // SAFETY: MPI has been started.
        Ranks { calls: self.calls, comm: unsafe { (self.calls.world)() } }
    }

    /// Collective.
    pub(crate) fn channel(&self) -> Result<Channel, MpiError> {
        let comm = Comm(ManuallyDrop::new(self.world().duplicate()));
        // SAFETY: MPI has been started.
        if !unsafe { (self.calls.is_threaded)() } {
            return Err(MpiError::Threading);
        }
        let channel = Channel(Arc::new(Mutex::new(Some(comm))));
        let closing = channel.clone();
        self.before_finalize(move || *closing.0.lock() = None);
        Ok(channel)
    }

    /// Runs `hook` at the start of `MPI_Finalize`, whoever calls that. Later hooks run first.
    pub fn before_finalize(&self, hook: impl FnOnce() + Send + 'static) {
        unsafe extern "C" fn run(hook: *mut c_void) {
            // SAFETY: the plugin passes back the box made below, once.
            let hook = unsafe { Box::from_raw(hook.cast::<Hook>()) };
            hook();
        }
        let hook: *mut Hook = Box::into_raw(Box::new(Box::new(hook)));
        // SAFETY: MPI has been started, and the box lives until `run` takes it.
        unsafe { (self.calls.before_finalize)(run, hook.cast()) };
    }

    /// Finalizes MPI if we started it. Collective.
    pub fn end(&self) {
        if self.owned && !(self.calls.is_finalized)() {
            // SAFETY: our channels close themselves first, by their hooks.
            unsafe { (self.calls.finalize)() };
        }
    }
}
