//! Telling a forked child from its parent, on every call, without a system call.
#![allow(unsafe_code)]

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many forks lie between this process and the first that counted them.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Remembers the process in which it was made.
pub(crate) struct ForkDetector(u64);

impl ForkDetector {
    pub fn new() -> io::Result<Self> {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            // SAFETY: a forked child neither uses nor drops the links, which own these sockets.
            bluefog_tcp::inherited::take_all(|socket| _ = unsafe { libc::close(socket) });
        }
        static REGISTERED: OnceLock<i32> = OnceLock::new();
        // SAFETY: the handler only touches atomics and closes files, which a forked child may do.
        let register = || unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        match *REGISTERED.get_or_init(register) {
            0 => Ok(Self(FORKS.load(Ordering::Relaxed))),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    pub fn is_forked(&self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }
}
