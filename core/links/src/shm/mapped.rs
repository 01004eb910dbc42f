//! Typed access to shared memory, and the header of each rank's inbox there.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use memmap2::MmapRaw;

use crate::doorbell::Doorbells;

/// The most ranks of one host that can share memory.
pub(crate) const MAX_RANKS: usize = 4096;

/// Where a rank's peers announce themselves.
#[repr(C)]
pub(crate) struct InboxHeader {
    /// They come first, so that they can also be mapped alone.
    pub doorbells: Doorbells,
    /// Whether some process has had this inbox. None gets it again, since the first may only be
    /// frozen, and write to its channels when it wakes.
    pub is_taken: AtomicBool,
    /// How many peers have opened a channel to this rank.
    pub sender_count: CachePadded<AtomicU32>,
    /// A bit for each of them.
    pub opened: [AtomicU64; MAX_RANKS / 64],
}

/// A type that can live in shared memory.
///
/// # Safety
/// All zeroes must be a valid value, and all access must be safe through `&self`.
pub(crate) unsafe trait Shareable: Sync {}
// SAFETY: only atomics.
unsafe impl Shareable for InboxHeader {}
// SAFETY: only atomics.
unsafe impl Shareable for Doorbells {}

/// A value in the segment.
pub(crate) struct Mapped<T>(MmapRaw, PhantomData<T>);

impl<T: Shareable> Mapped<T> {
    /// `map` is page-aligned, and holds zeroes or a `T`.
    pub fn new(map: MmapRaw) -> Self {
        assert!(map.len() >= size_of::<T>());
        Self(map, PhantomData)
    }
}

impl<T: Shareable> Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, large enough, and began as zeroes.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
