//! Reads and writes a region in short rows, for loops that the compiler is to vectorize.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::Region;

/// One run of the host's memory, as rows of `N` elements.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T, const N: usize> {
    address: *mut T,
    len: usize,
    region: PhantomData<&'a Region>,
}

impl<'a, T: Pod, const N: usize> Rows<'a, T, N> {
    pub const EMPTY: Self = Self { address: std::ptr::dangling_mut(), len: 0, region: PhantomData };

    /// One for each of the region's runs.
    pub fn of(region: &'a Region) -> impl Iterator<Item = Self> {
        assert!(region.device().is_none(), "the host cannot touch a GPU's memory");
        let rows = |(address, len): (*mut u8, usize)| Self {
            address: address.cast(),
            len: len / size_of::<T>(),
            region: PhantomData,
        };
        region.runs().map(rows)
    }

    /// How many there are. The last may be short.
    pub fn count(self) -> usize {
        self.len.div_ceil(N)
    }

    /// Beyond the end all elements are zero.
    #[inline(always)]
    pub fn get(self, index: usize) -> [T; N] {
        let (start, len) =
            (self.address.wrapping_add(index * N), self.len.saturating_sub(index * N));
        if len >= N {
            // SAFETY: the row lies within the run, and any bytes are a valid `T`.
            return unsafe { start.cast::<[T; N]>().read_unaligned() };
        }
        let mut row = [T::zeroed(); N];
        // SAFETY: as above, for the `len` elements that are left.
        unsafe { row.as_mut_ptr().cast::<u8>().copy_from(start.cast(), len * size_of::<T>()) };
        row
    }

    /// Overwrites a whole row.
    #[inline(always)]
    pub fn set(self, index: usize, row: [T; N]) {
        assert!(index < self.len / N, "a row outside the region");
        // SAFETY: the row lies within the run.
        unsafe { self.address.add(index * N).cast::<[T; N]>().write_unaligned(row) }
    }
}

/// Runs an `#[inline(always)]` closure with the widest vectors that this CPU has.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU has the features.
        return unsafe { with_avx2(work) };
    }
    work()
}
