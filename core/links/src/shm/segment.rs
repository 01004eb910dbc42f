//! The memory that the ranks of one host share.
//!
//! It is one anonymous, sparse file: an inbox header for each rank, then a channel for each ordered
//! pair. Only pages in use take memory, a rank maps only its own channels, and nothing outlives the
//! last process.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions};
use rustix::fs::{MemfdFlags, memfd_create};

use super::channel::Channel;
use super::mapped::{InboxHeader, MAX_RANKS, Mapped, Shareable};

#[derive(Clone)]
pub(crate) struct Segment {
    pub file: Arc<File>,
    ranks: usize,
}

/// The room that a `T` takes in the file.
fn stride<T>() -> usize {
    size_of::<T>().next_multiple_of(rustix::param::page_size())
}

impl Segment {
    pub fn create(ranks: usize) -> io::Result<Self> {
        if ranks > MAX_RANKS {
            return Err(io::Error::other(format!("more than {MAX_RANKS} ranks on one host")));
        }
        let file = File::from(memfd_create("bluefog", MemfdFlags::CLOEXEC)?);
        file.set_len((ranks * (stride::<InboxHeader>() + ranks * stride::<Channel>())) as u64)?;
        Ok(Self { file: file.into(), ranks })
    }

    /// One that another process has created.
    pub fn from_file(file: File, ranks: usize) -> Self {
        Self { file: file.into(), ranks }
    }

    /// Marks this process as `rank`, with a lock on that byte of the file. The kernel lifts the
    /// lock when the process ends, and a forked child does not inherit it.
    pub fn hold(&self, rank: usize) -> io::Result<()> {
        self.lock(libc::F_SETLK, rank).map(drop)
    }

    /// Whether no other process holds `rank`.
    pub fn is_vacant(&self, rank: usize) -> bool {
        self.lock(libc::F_GETLK, rank).is_ok_and(|kind| kind == libc::F_UNLCK)
    }

    fn lock(&self, command: libc::c_int, byte: usize) -> io::Result<libc::c_int> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: byte as _, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and both commands take a pointer to this struct.
        let status = unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) };
        if status == 0 { Ok(lock.l_type.into()) } else { Err(io::Error::last_os_error()) }
    }

    /// A rank's [`InboxHeader`], or only its doorbells.
    pub fn inbox<T: Shareable>(&self, rank: usize) -> io::Result<Mapped<T>> {
        self.map(rank * stride::<InboxHeader>())
    }

    pub fn channel(&self, from: usize, to: usize) -> io::Result<Mapped<Channel>> {
        let inboxes = self.ranks * stride::<InboxHeader>();
        self.map(inboxes + (to * self.ranks + from) * stride::<Channel>())
    }

    fn map<T: Shareable>(&self, offset: usize) -> io::Result<Mapped<T>> {
        let map =
            MmapOptions::new().offset(offset as u64).len(stride::<T>()).map_raw(&*self.file)?;
        // A forked worker must not be able to touch the links.
        map.advise(Advice::DontFork)?;
        Ok(Mapped::new(map))
    }
}
