//! The C interface between `bluefog-mpi` and the plugin that it loads, `bluefog-mpi-plugin`.
//!
//! The two may come from different builds. Any change here needs a new number in [`SYMBOL`].

use std::ffi::{CStr, c_int, c_void};

/// The plugin's file.
pub const LIBRARY: &str = "libbluefog_mpi_plugin.so";
/// The name under which the plugin exports its [`Calls`].
pub const SYMBOL: &CStr = c"BLUEFOG_MPI_CALLS_1";
/// MPI's code for no error.
pub const SUCCESS: c_int = 0;

/// A communicator. It is live from the call that gives it until [`Calls::free`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Comm(pub *mut c_void);

/// A send or a receive. It is live until [`Calls::test`] says that it is done.
#[repr(transparent)]
pub struct Request(pub *mut c_void);

/// A message that has been matched and not yet received.
#[repr(C)]
pub struct Matched {
    /// The sender's rank.
    pub source: c_int,
    /// Its length in bytes.
    pub len: c_int,
    /// MPI's handle.
    pub message: *mut c_void,
}

/// Takes the caller's context, and bytes that are valid during the call.
pub type Reader = unsafe extern "C" fn(context: *mut c_void, bytes: *const u8, len: usize);

/// All that the plugin does. Only the first two may be called unless MPI is running. Handles must
/// be live, and a transfer's buffer must stay valid until it is done. A `c_int` result is MPI's code.
#[repr(C)]
pub struct Calls {
    /// Whether MPI has been finalized.
    pub is_finalized: extern "C" fn() -> bool,
    /// Starts MPI for many threads. False if it had been started.
    pub initialize: extern "C" fn() -> bool,
    /// Whether any thread may call MPI.
    pub is_threaded: unsafe extern "C" fn() -> bool,
    /// Has `hook(context)` called once, as finalizing starts. Later hooks run first.
    pub before_finalize:
        unsafe extern "C" fn(hook: unsafe extern "C" fn(*mut c_void), context: *mut c_void),
    /// Ends MPI. Collective.
    pub finalize: unsafe extern "C" fn(),
    /// Gives `read` the text for an error's code.
    pub describe: unsafe extern "C" fn(code: c_int, read: Reader, context: *mut c_void),

    /// All ranks of the job.
    pub world: unsafe extern "C" fn() -> Comm,
    /// Those of a communicator's ranks that are on this host. Collective.
    pub on_this_host: unsafe extern "C" fn(Comm) -> Comm,
    /// A copy on which failures come back as codes, instead of aborting the process. Collective.
    pub duplicate: unsafe extern "C" fn(Comm) -> Comm,
    /// Collective, except for the world.
    pub free: unsafe extern "C" fn(Comm),
    /// This process's position.
    pub rank: unsafe extern "C" fn(Comm) -> usize,
    /// The number of ranks.
    pub size: unsafe extern "C" fn(Comm) -> usize,
    /// Gives `read` the bytes of each rank, in order. Collective.
    pub allgather: unsafe extern "C" fn(
        Comm,
        bytes: *const u8,
        len: usize,
        read: Reader,
        context: *mut c_void,
    ),

    /// Starts a send.
    pub send: unsafe extern "C" fn(
        Comm,
        peer: c_int,
        bytes: *const u8,
        len: c_int,
        &mut Request,
    ) -> c_int,
    /// Matches the next message from any rank. False if there is none, or on an error.
    pub probe: unsafe extern "C" fn(Comm, &mut Matched) -> bool,
    /// Starts to receive a message, into room for all of it.
    pub receive: unsafe extern "C" fn(Matched, room: *mut u8, &mut Request) -> c_int,
    /// Finds whether a transfer is done.
    pub test: unsafe extern "C" fn(&mut Request, done: &mut bool) -> c_int,
}
