//! The memory that the ranks of one host share.
//!
//! It is one anonymous, sparse file: an inbox header for each *slot*, then a channel for each
//! ordered pair. Each process that ever shares it has a slot of its own.
//! Only pages in use take memory, a rank maps only its own channels, and nothing outlives the
//! last process.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use memmap2::{Advice, MmapOptions};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use super::channel::Channel;
use super::mapped::{InboxHeader, MAX_RANKS, Mapped, Shareable};

#[derive(Clone)]
pub(crate) struct Segment {
    pub file: Arc<File>,
    pub slots: usize,
}

/// The room that a `T` takes in the file.
fn stride<T>() -> usize {
    size_of::<T>().next_multiple_of(rustix::param::page_size())
}

impl Segment {
    pub fn create(slots: usize) -> io::Result<Self> {
        if slots > MAX_RANKS {
            return Err(io::Error::other(format!("more than {MAX_RANKS} ranks on one host")));
        }
        let file = File::from(memfd_create("bluefog", MemfdFlags::CLOEXEC)?);
        file.set_len((slots * (stride::<InboxHeader>() + slots * stride::<Channel>())) as u64)?;
        Ok(Self { file: file.into(), slots })
    }

    /// One that another process has created.
    pub fn from_file(file: File, slots: usize) -> Self {
        Self { file: file.into(), slots }
    }

    /// The first slot that no process has had.
    pub fn free_slot(&self) -> io::Result<usize> {
        for slot in 0..self.slots {
            if !self.inbox::<InboxHeader>(slot)?.is_taken.swap(true, Ordering::SeqCst) {
                return Ok(slot);
            }
        }
        Err(io::Error::other(format!("{} ranks have had a slot on this host", self.slots)))
    }

    /// Frees the pages of all channels to the slot `gone`, and of the one from there to `own`.
    pub fn release(&self, gone: usize, own: usize) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for (start, channels) in [(self.offset(0, gone), self.slots), (self.offset(gone, own), 1)] {
            // If this fails, the pages stay until the job ends.
            let _ = fallocate(
                &*self.file,
                flags,
                start as u64,
                (channels * stride::<Channel>()) as u64,
            );
        }
    }

    /// Marks this process as the holder of `slot`, with a lock on that byte of the file. The kernel lifts the
    /// lock when the process ends, and a forked child does not inherit it.
    pub fn hold(&self, slot: usize) -> io::Result<()> {
        self.lock(libc::F_SETLK, slot).map(drop)
    }

    /// Whether no other process holds `slot`.
    pub fn is_vacant(&self, slot: usize) -> bool {
        self.lock(libc::F_GETLK, slot).is_ok_and(|kind| kind == libc::F_UNLCK)
    }

    fn lock(&self, command: libc::c_int, byte: usize) -> io::Result<libc::c_int> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: byte as _, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and both commands take a pointer to this struct.
        let status = unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) };
        if status == 0 { Ok(lock.l_type.into()) } else { Err(io::Error::last_os_error()) }
    }

    /// A slot's [`InboxHeader`], or only its doorbells.
    pub fn inbox<T: Shareable>(&self, slot: usize) -> io::Result<Mapped<T>> {
        self.map(slot * stride::<InboxHeader>())
    }

    pub fn channel(&self, from: usize, to: usize) -> io::Result<Mapped<Channel>> {
        self.map(self.offset(from, to))
    }

    fn offset(&self, from: usize, to: usize) -> usize {
        self.slots * stride::<InboxHeader>() + (to * self.slots + from) * stride::<Channel>()
    }

    fn map<T: Shareable>(&self, offset: usize) -> io::Result<Mapped<T>> {
        let map =
            MmapOptions::new().offset(offset as u64).len(stride::<T>()).map_raw(&*self.file)?;
        // A forked worker must not be able to touch the links.
        map.advise(Advice::DontFork)?;
        Ok(Mapped::new(map))
    }
}
