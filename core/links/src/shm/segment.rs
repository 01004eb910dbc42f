//! The memory that the ranks of one host share.
//!
//! It is one anonymous, sparse file: an inbox header for each rank, then a channel for each ordered
//! pair. Only pages in use take memory, a rank maps only its own channels, and nothing outlives the
//! last process.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions};
use rustix::fs::{MemfdFlags, memfd_create};

use super::channel::Channel;
use super::mapped::{InboxHeader, MAX_RANKS, Mapped, Shareable};

/// How other processes find a segment: its creator's process id, descriptor and inode.
pub(crate) type Address = [u64; 3];

#[derive(Clone)]
pub(crate) struct Segment {
    file: Arc<File>,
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
        Ok(Self { file: OpenOptions::new().read(true).write(true).open(path)?.into(), ranks })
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
