//! NCCL, through a function table of our own.
//!
//! cudarc's bindings never find the copy that torch has loaded, and two copies in one process
//! misread each other's communicators. So every symbol comes from one handle, and none is linked.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use bluefog_engine::{Collective, Rank};
use bluefog_tensor::{Region, Stream};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::driver::{Current, Result};
use crate::group::{NcclGroup, UINT8, data_type};

const NAME: &str = "libnccl.so.2";
/// That of torch 2.4. In much older ones, only the thread that has made a call can abort it.
const OLDEST: c_int = 22000;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const SUM: c_int = 0;

/// What the ranks of one communicator share, to find one another.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct UniqueId([u8; 128]);

/// `ncclConfig_t` as it was in 2.17, which every later version accepts.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

const NONBLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafebeef,
    version: 21700,
    blocking: 0,
    cga_cluster_size: c_int::MIN,
    min_ctas: c_int::MIN,
    max_ctas: c_int::MIN,
    net_name: null(),
};

type Comm = *mut c_void;

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) -> $result:ty,)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: the types are those of nccl.h, with which a test compares them.
                unsafe {
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|error| error.to_string())?,)*
                    })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion: fn(*mut c_int) -> c_int,
    ncclGetUniqueId: fn(*mut UniqueId) -> c_int,
    ncclCommInitRankConfig: fn(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int,
    ncclCommGetAsyncError: fn(Comm, *mut c_int) -> c_int,
    ncclCommAbort: fn(Comm) -> c_int,
    ncclCommFinalize: fn(Comm) -> c_int,
    ncclCommDestroy: fn(Comm) -> c_int,
    ncclGroupStart: fn() -> c_int,
    ncclGroupEnd: fn() -> c_int,
    ncclSend: fn(*const c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    ncclRecv: fn(*mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    ncclAllReduce: fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    ncclBroadcast: fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    ncclAllGather: fn(*const c_void, *mut c_void, usize, c_int, Comm, *mut c_void) -> c_int,
    ncclGetErrorString: fn(c_int) -> *const c_char,
    ncclGetLastError: fn(Comm) -> *const c_char,
}

/// A loaded NCCL. It displays as its version and path.
pub struct Nccl {
    functions: Functions,
    path: String,
    pub(crate) version: i32,
}

/// As in "2.28.9".
pub(crate) fn dotted(version: i32) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NCCL {} at {}", dotted(self.version), self.path)
    }
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
    text.to_string_lossy().trim().into()
}

fn likely_cause(code: c_int) -> &'static str {
    match code {
        1 => "a CUDA call inside NCCL failed, often for lack of GPU memory",
        2 => "/dev/shm is too small, or NCCL_SOCKET_IFNAME names the wrong network",
        3 | 4 => "a bug in NCCL or in bluefog",
        5 => "ranks share a GPU, or their NCCL settings differ",
        6 => "a peer has exited, or the network has failed",
        8 => "a peer has stalled",
        _ => "this NCCL is newer than bluefog knows",
    }
}

impl Nccl {
    /// The library at `path`, or else the copy that the process has loaded, or else the system's.
    /// This does not initialise CUDA.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        if std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "1") {
            return Err("NCCL_COMM_BLOCKING=1 would make a failure hang; unset it".into());
        }
        let flags = RTLD_NOW | RTLD_LOCAL;
        // SAFETY: NCCL's initialisers ask nothing of their caller.
        let library = unsafe {
            match path {
                Some(path) => Library::open(Some(path), flags),
                None => Library::open(Some(NAME), flags | libc::RTLD_NOLOAD)
                    .or_else(|_| Library::open(Some(NAME), flags)),
            }
        };
        let library = library.map_err(|error| error.to_string())?;
        let functions = Functions::resolve(&library);
        // It starts threads, so it is never unloaded.
        library.into_raw();
        let (functions, mut version) = (functions?, 0);
        let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the pointers are to locals, and zeroes are a valid `Dl_info`.
        let path = unsafe {
            (functions.ncclGetVersion)(&mut version);
            libc::dladdr(functions.ncclGetVersion as *const c_void, found.as_mut_ptr());
            string(found.assume_init().dli_fname)
        };
        let nccl = Self { functions, path, version };
        if version < OLDEST {
            return Err(format!("{nccl} is older than {}", dotted(OLDEST)));
        }
        Ok(nccl)
    }

    /// See pytorch/pytorch#149153 and #153960.
    pub(crate) fn is_known_to_hang(&self) -> bool {
        (22500..22700).contains(&self.version)
    }

    /// Returns whether the call has ended, rather than being still in progress.
    fn check(&self, call: &str, code: c_int) -> Result<bool> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(code == SUCCESS);
        }
        let Functions { ncclGetErrorString, ncclGetLastError, .. } = self.functions;
        // SAFETY: both return C strings, and the second ignores its argument.
        let (name, last) =
            unsafe { (string(ncclGetErrorString(code)), string(ncclGetLastError(null_mut()))) };
        Err(format!(
            "{call} returned {code} ({name}). Likely cause: {}; NCCL_DEBUG=INFO says more, and \
             BLUEFOG_OPS_ON_CPU=1 avoids NCCL. NCCL's last error: {last:?}",
            likely_cause(code)
        ))
    }

    pub(crate) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local.
        self.check("ncclGetUniqueId", unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }
}

/// A nonblocking communicator. Dropping it aborts it, which may block.
pub(crate) struct Communicator {
    nccl: Arc<Nccl>,
    raw: Comm,
    /// Ascending. NCCL knows each by its index here.
    members: Vec<Rank>,
    /// The call whose errors may still come.
    last_call: &'static str,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and this is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Begins to connect. Like `post`, it has ended only once `is_ready` says so.
    pub fn init(
        _: &Current,
        nccl: Arc<Nccl>,
        id: UniqueId,
        rank: Rank,
        members: &[Rank],
    ) -> Result<Self> {
        let last_call = "ncclCommInitRankConfig";
        let mut comm = Self { nccl, raw: null_mut(), members: members.into(), last_call };
        let (size, own) = (members.len() as c_int, comm.number_of(rank));
        let (init, mut config) = (comm.nccl.functions.ncclCommInitRankConfig, NONBLOCKING);
        // SAFETY: the pointers are to locals, which NCCL has done with when it returns.
        let code = unsafe { init(&mut comm.raw, size, id, own, &mut config) };
        comm.nccl.check(comm.last_call, code)?;
        Ok(comm)
    }

    fn number_of(&self, rank: Rank) -> c_int {
        self.members.partition_point(|&member| member < rank) as c_int
    }

    /// Whether the last call has ended, so that its work is on the stream and another may follow.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = SUCCESS;
        // SAFETY: the communicator lives, and the pointer is to a local.
        let code = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.raw, &mut state) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.nccl.check(self.last_call, state)
    }

    /// # Safety
    /// The regions must live until the stream has run the group, or the communicator is dropped.
    pub unsafe fn post(&mut self, _: &Current, group: &NcclGroup, stream: Stream) -> Result<()> {
        self.last_call = "ncclGroupEnd";
        let (nccl, functions) = (&self.nccl, &self.nccl.functions);
        // SAFETY: the caller's promise.
        unsafe {
            nccl.check("ncclGroupStart", (functions.ncclGroupStart)())?;
            let posted = self.fill_group(group, stream.as_ptr());
            // A group is closed even after an error, or it would swallow all later calls.
            posted.and(nccl.check(self.last_call, (functions.ncclGroupEnd)()).map(drop))
        }
    }

    /// # Safety
    /// As for `post`.
    unsafe fn fill_group(&self, group: &NcclGroup, stream: *mut c_void) -> Result<()> {
        let (nccl, functions, comm) = (&self.nccl, &self.nccl.functions, self.raw);
        let address = |region: &Region| {
            assert!(!region.is_scattered(), "NCCL takes only adjoining bytes");
            region.run_at(0).0.cast::<c_void>()
        };
        let (collective, input, output) = match group {
            NcclGroup::Collective { collective, input, output } => (collective, input, output),
            NcclGroup::Transfers { sends, receives } => {
                for (peer, to) in receives {
                    let (peer, len) = (self.number_of(*peer), to.len());
                    // SAFETY: the region is valid for as long as the caller has promised.
                    let code = unsafe {
                        (functions.ncclRecv)(address(to), len, UINT8, peer, comm, stream)
                    };
                    nccl.check("ncclRecv", code)?;
                }
                for (peer, from) in sends {
                    let (peer, len) = (self.number_of(*peer), from.len());
                    // SAFETY: the same.
                    let code = unsafe {
                        (functions.ncclSend)(address(from), len, UINT8, peer, comm, stream)
                    };
                    nccl.check("ncclSend", code)?;
                }
                return Ok(());
            }
        };
        let (from, to, len) = (address(input), address(output), input.len());
        let Functions { ncclAllReduce, ncclBroadcast, ncclAllGather, .. } = functions;
        // SAFETY: the same, and the output has room for what the collective makes of the input.
        let (name, code) = unsafe {
            match *collective {
                Collective::Allreduce { dtype, .. } => {
                    let kind = data_type(dtype).expect("only such sums are offered");
                    let count = len / dtype.alignment();
                    ("ncclAllReduce", ncclAllReduce(from, to, count, kind, SUM, comm, stream))
                }
                Collective::Broadcast { root } => {
                    let root = self.number_of(root);
                    ("ncclBroadcast", ncclBroadcast(from, to, len, UINT8, root, comm, stream))
                }
                Collective::Allgather => {
                    ("ncclAllGather", ncclAllGather(from, to, len, UINT8, comm, stream))
                }
            }
        };
        nccl.check(name, code).map(drop)
    }

    /// The orderly end, once nothing is left on the stream. It waits for the other members.
    pub fn close(mut self) -> Result<()> {
        self.last_call = "ncclCommFinalize";
        // SAFETY: the communicator lives.
        let code = unsafe { (self.nccl.functions.ncclCommFinalize)(self.raw) };
        self.nccl.check(self.last_call, code)?;
        while !self.is_ready()? {
            std::thread::sleep(Duration::from_millis(1));
        }
        let raw = std::mem::replace(&mut self.raw, null_mut());
        // SAFETY: this is its last use.
        let code = unsafe { (self.nccl.functions.ncclCommDestroy)(raw) };
        self.nccl.check("ncclCommDestroy", code).map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it is nonblocking, and no other thread uses it.
            unsafe { (self.nccl.functions.ncclCommAbort)(self.raw) };
        }
    }
}
