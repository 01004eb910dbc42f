//! The descriptors of all open connections and listeners, for a forked child to close.
//!
//! A child such as a DataLoader worker can outlive its rank. While it held copies of the sockets,
//! the peers would see no sign of the rank's death. A fork handler may take no lock, so this is a
//! set of bits.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

/// Higher descriptors are left open.
static OPEN: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

pub(crate) fn set_open(socket: &impl AsRawFd, is_open: bool) {
    let descriptor = socket.as_raw_fd() as usize;
    let (Some(word), bit) = (OPEN.get(descriptor / 64), 1 << (descriptor % 64)) else { return };
    match is_open {
        true => word.fetch_or(bit, Ordering::SeqCst),
        false => word.fetch_and(!bit, Ordering::SeqCst),
    };
}

/// Empties the set into `close`. Only for a forked child, which must never drop the sockets' owners.
pub fn take_all(mut close: impl FnMut(RawFd)) {
    for (index, word) in OPEN.iter().enumerate().filter(|it| it.1.load(Ordering::SeqCst) != 0) {
        let bits = word.swap(0, Ordering::SeqCst);
        (0..64).filter(|bit| bits >> bit & 1 == 1).for_each(|bit| close(index as RawFd * 64 + bit));
    }
}
