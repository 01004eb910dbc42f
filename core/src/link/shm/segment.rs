//! The memory that the ranks of one host share.
//!
//! It is one anonymous, sparse file: a porch for each rank, then a channel for each ordered pair.
//! Only pages in use take memory, a rank maps only its own channels, and nothing outlives the last
//! process.

use std::fs::{File, OpenOptions};
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};

use super::channel::Channel;
use crate::link::Bells;

/// The most ranks of one host that can share memory.
pub(crate) const MAX_RANKS: usize = 4096;

/// Where a rank's peers announce themselves.
#[repr(C)]
pub(crate) struct Porch {
    pub bells: Bells,
    /// How many peers have opened a channel to this rank.
    pub visitors: CachePadded<AtomicU32>,
    /// A bit for each of them.
    pub opened: [AtomicU64; MAX_RANKS / 64],
}

/// A type that can live in shared memory.
///
/// # Safety
/// All zeroes must be a valid value, and all access must be safe through `&self`.
pub(crate) unsafe trait Shareable: Sync {}
// SAFETY: only atomics.
unsafe impl Shareable for Porch {}
// SAFETY: atomics, and cells that those atomics hand from one end to the other.
unsafe impl Shareable for Channel {}

/// A value in the segment.
pub(crate) struct Mapped<T>(MmapRaw, PhantomData<T>);

impl<T: Shareable> Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, large enough, and began as zeroes.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl AsRef<Bells> for Mapped<Porch> {
    fn as_ref(&self) -> &Bells {
        &self.bells
    }
}

/// How other processes find a segment: its creator's process id, descriptor and inode.
pub(crate) type Address = [u64; 3];

pub(crate) struct Segment {
    file: File,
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
        file.set_len((ranks * stride::<Porch>() + ranks * ranks * stride::<Channel>()) as u64)?;
        Ok(Self { file, ranks })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, ranks: self.ranks })
    }

    pub fn address(&self) -> io::Result<Address> {
        Ok([std::process::id().into(), self.file.as_raw_fd() as u64, self.file.metadata()?.ino()])
    }

    pub fn open([pid, descriptor, inode]: Address, ranks: usize) -> io::Result<Self> {
        let path = format!("/proc/{pid}/fd/{descriptor}");
        // In another process-id namespace that path may be some other file.
        let is_ours = std::fs::read_link(&path)?.to_string_lossy().starts_with("/memfd:bluefog");
        if !is_ours || std::fs::metadata(&path)?.ino() != inode {
            return Err(io::Error::other("the ranks of this host do not see the same /proc"));
        }
        Ok(Self { file: OpenOptions::new().read(true).write(true).open(path)?, ranks })
    }

    pub fn porch(&self, rank: usize) -> io::Result<Mapped<Porch>> {
        self.map(rank * stride::<Porch>())
    }

    pub fn channel(&self, from: usize, to: usize) -> io::Result<Mapped<Channel>> {
        self.map(self.ranks * stride::<Porch>() + (to * self.ranks + from) * stride::<Channel>())
    }

    fn map<T: Shareable>(&self, offset: usize) -> io::Result<Mapped<T>> {
        let map =
            MmapOptions::new().offset(offset as u64).len(stride::<T>()).map_raw(&self.file)?;
        // A forked worker must not be able to touch the links.
        map.advise(Advice::DontFork)?;
        Ok(Mapped(map, PhantomData))
    }
}
