//! A run of bytes that may be scattered over several allocations.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use smallvec::SmallVec;

use crate::{Device, Stores};

/// One allocation, and the offset of the byte after it in the whole.
struct Span {
    address: *mut u8,
    len: usize,
    end: usize,
}

struct Memory<Owner: ?Sized> {
    spans: SmallVec<[Span; 1]>,
    device: Option<Device>,
    _owner: Owner,
}

// SAFETY: the spans are plain bytes that the owner keeps alive. Whoever hands a region to an
// operation gives up access until it ends, and the engine touches it under one lock.
unsafe impl<Owner: ?Sized + Send> Send for Memory<Owner> {}
// SAFETY: as above; the owner is never accessed, only dropped.
unsafe impl<Owner: ?Sized + Send> Sync for Memory<Owner> {}

/// Bytes that the engine reads or writes. A bucket of parameters is one region of many spans, so
/// it travels without being packed first.
pub struct Region {
    memory: Arc<Memory<dyn Send>>,
    start: usize,
    len: usize,
}

impl Region {
    /// The concatenation of `spans`, each an address and a length in bytes.
    ///
    /// # Safety
    /// The spans must stay valid until `owner` is dropped, which may happen on any thread, and
    /// each must hold whole elements. Nothing else may write them while an operation has the
    /// region, nor read them if they are its output.
    pub unsafe fn from_raw(
        spans: impl IntoIterator<Item = (*mut u8, usize)>,
        owner: impl Send + 'static,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw_on(None, spans, owner) }
    }

    /// The same in the memory of a GPU, or with `None` in the host's. An operation on such a
    /// region must be told which stream it follows, by `Operation::after`.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw). On a GPU, elements must be aligned.
    pub unsafe fn from_raw_on(
        device: Option<Device>,
        spans: impl IntoIterator<Item = (*mut u8, usize)>,
        owner: impl Send + 'static,
    ) -> Self {
        let mut end = 0;
        let spans = spans.into_iter().filter(|span| span.1 > 0);
        let spans = spans.map(|(address, len)| {
            end += len;
            Span { address, len, end }
        });
        let memory = Arc::new(Memory { spans: spans.collect(), device, _owner: owner });
        Self { memory, start: 0, len: end }
    }

    /// A region that owns `values`.
    pub fn from_vec<T: bytemuck::Pod + Send>(mut values: Vec<T>) -> Self {
        let span = (values.as_mut_ptr().cast(), size_of_val(&values[..]));
        // SAFETY: the vector is the owner, and moving it does not move its elements.
        unsafe { Self::from_raw([span], values) }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds the bytes, unless the host does.
    pub fn device(&self) -> Option<Device> {
        self.memory.device
    }

    /// The bytes of `parts`, one after another. They must all be in the same place.
    pub fn concat(parts: Vec<Self>) -> Self {
        let device = parts.first().and_then(Self::device);
        assert!(parts.iter().all(|part| part.device() == device), "the parts are in two places");
        let spans: Vec<_> = parts.iter().flat_map(Self::runs).collect();
        // SAFETY: the spans lie within the parts, which become their owner.
        unsafe { Self::from_raw_on(device, spans, parts) }
    }

    /// Whether its bytes lie in more than one run.
    pub fn is_scattered(&self) -> bool {
        self.runs().nth(1).is_some()
    }

    /// Whether both are views of one region, so that writing one may change the other.
    pub fn aliases(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
            && self.start < other.start + other.len
            && other.start < self.start + self.len
    }

    /// Whether both view the same bytes of one region.
    pub fn coincides(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
            && (self.start, self.len) == (other.start, other.len)
    }

    /// The address of the byte at `offset`, and how many bytes of the region adjoin from there.
    pub fn run_at(&self, offset: usize) -> (*mut u8, usize) {
        assert!(offset < self.len, "offset outside the region");
        let (spans, position) = (&self.memory.spans, self.start + offset);
        let span = &spans[spans.partition_point(|span| span.end <= position)];
        let left = span.end - position;
        (span.address.wrapping_add(span.len - left), left.min(self.len - offset))
    }

    /// The address and length of each run of adjoining bytes.
    pub fn runs(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            (offset < self.len).then(|| self.run_at(offset)).inspect(|run| offset += run.1)
        })
    }

    /// Calls `visit` with the offset, address and length of each run. It may touch the bytes.
    fn for_each_run(&self, mut visit: impl FnMut(usize, *mut u8, usize)) {
        assert!(self.device().is_none() || self.is_empty(), "the host cannot touch a GPU's memory");
        let mut offset = 0;
        for (address, len) in self.runs() {
            visit(offset, address, len);
            offset += len;
        }
    }

    /// Copies the bytes to `target`.
    ///
    /// # Safety
    /// `target` must have room for the region, and not overlap it.
    pub unsafe fn copy_to(&self, target: *mut u8, stores: Stores) {
        self.for_each_run(|offset, address, len| {
            // SAFETY: the run is valid by `from_raw`, and the target by the caller.
            unsafe { stores.copy(address, target.add(offset), len) }
        });
        stores.fence();
    }

    /// Appends a copy of the region to `bytes`.
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: there is room for the region, and the copy initialises what is then counted.
        unsafe {
            self.copy_to(bytes.spare_capacity_mut().as_mut_ptr().cast(), Stores::Cached);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// A copy of the bytes, as elements.
    pub fn to_vec<T: bytemuck::Pod>(&self) -> Vec<T> {
        let mut values = Vec::new();
        self.read_into(&mut values);
        values
    }

    /// Replaces the contents of `values`.
    pub(crate) fn read_into<T: bytemuck::Pod>(&self, values: &mut Vec<T>) {
        values.resize(self.len.div_ceil(size_of::<T>()), T::zeroed());
        // SAFETY: the vector is ours alone and at least as long, and any bytes are a valid `T`.
        unsafe { self.copy_to(values.as_mut_ptr().cast(), Stores::Cached) };
    }
}

/// Further views of a region's bytes, and writes through them.
///
/// These could race with an operation that has the region. They are a trait so that only the
/// library's own crates get them: `bluefog-core` does not export it.
pub trait Alias {
    /// Another view of the same bytes.
    fn share(&self) -> Self;
    /// A view of some of the bytes.
    fn slice(&self, range: Range<usize>) -> Self;
    /// Overwrites the whole region.
    fn write(&self, bytes: &[u8]);
    /// Fills the region with zeroes.
    fn zero(&self);
    /// Overwrites the whole region with `source`, which is the same bytes or does not overlap.
    fn copy_from(&self, source: &Self);
}

impl Alias for Region {
    fn share(&self) -> Self {
        self.slice(0..self.len)
    }

    fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "slice outside the region");
        Self { memory: self.memory.clone(), start: self.start + range.start, len: range.len() }
    }

    fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        self.for_each_run(|offset, address, len| {
            // SAFETY: the run is valid by `from_raw`, and no slice of a region is ever made.
            unsafe { ptr::copy_nonoverlapping(bytes[offset..].as_ptr(), address, len) }
        });
    }

    fn zero(&self) {
        // SAFETY: the run is valid for `len` bytes by `from_raw`.
        self.for_each_run(|_, address, len| unsafe { address.write_bytes(0, len) });
    }

    fn copy_from(&self, source: &Self) {
        assert_eq!(source.len, self.len);
        if !self.aliases(source) {
            self.for_each_run(|offset, address, len| {
                // SAFETY: the run is valid for `len` bytes by `from_raw`.
                unsafe { source.slice(offset..offset + len).copy_to(address, Stores::Cached) }
            });
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bytes 0..10 in three spans that lie in reverse order.
    fn scattered() -> Region {
        let mut bytes = vec![7u8, 8, 9, 2, 3, 4, 5, 6, 0, 1];
        let base = bytes.as_mut_ptr();
        let spans = [(8, 2), (0, 0), (3, 5), (0, 3)].map(|(at, len)| (base.wrapping_add(at), len));
        // SAFETY: the vector owns all the spans.
        unsafe { Region::from_raw(spans, bytes) }
    }

    #[test]
    fn reads_and_writes_cross_spans() {
        let region = scattered();
        assert_eq!(region.slice(1..9).to_vec::<u8>(), [1, 2, 3, 4, 5, 6, 7, 8]);
        region.slice(1..4).write(&[11, 12, 13]);
        region.slice(6..10).copy_from(&scattered().slice(0..4));
        assert_eq!(region.to_vec::<u8>(), [0, 11, 12, 13, 4, 5, 0, 1, 2, 3]);
    }

    #[test]
    fn parts_can_be_joined() {
        let (first, second) = (scattered().slice(7..9), scattered().slice(1..4));
        assert!(!first.is_scattered() && second.is_scattered());
        assert_eq!(Region::concat(vec![first, second]).to_vec::<u8>(), [7, 8, 1, 2, 3]);
    }

    #[test]
    fn only_overlapping_views_alias() {
        let region = scattered();
        assert!(region.slice(0..5).aliases(&region.slice(4..6)));
        assert!(!region.slice(0..5).aliases(&region.slice(5..6)));
        assert!(!region.aliases(&scattered()));
    }
}
