//! A region as rows of cells, for loops that the compiler is to vectorize.
//!
//! A cell holds about a vector register's worth. Whole rows, passed by value, would be copied
//! through the stack, which takes longer than the arithmetic.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::slice;

use bytemuck::Pod;

use crate::Region;

/// A value at any address. Other views of its bytes may change it.
#[repr(transparent)]
pub(crate) struct Place<T>(Cell<Unaligned<T>>);

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

impl<T: Pod> Place<T> {
    pub fn new(value: T) -> Self {
        Self(Cell::new(Unaligned(value)))
    }

    #[inline(always)]
    pub fn get(&self) -> T {
        self.0.get().0
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        self.0.set(Unaligned(value));
    }
}

/// One run of the host's memory, as rows of `N` places.
pub(crate) struct Rows<'a, T, const N: usize> {
    pub whole: &'a [[Place<T>; N]],
    /// A copy of the bytes that are left, filled up with zeroes.
    pub last: [Place<T>; N],
}

impl<'a, T: Pod, const N: usize> Rows<'a, T, N> {
    pub fn empty() -> Self {
        Self { whole: &[], last: [T::zeroed(); N].map(Place::new) }
    }

    /// One for each of the region's runs.
    pub fn of(region: &'a Region) -> impl Iterator<Item = Self> {
        assert!(region.device().is_none(), "the host cannot touch a GPU's memory");
        region.runs().map(|(address, len)| {
            let (mut last, size) = ([T::zeroed(); N], size_of::<[T; N]>());
            // SAFETY: the run is valid while the region lives. Places have no alignment and may
            // alias, any bytes are a valid `T`, and `last` is longer than what is left.
            let whole = unsafe {
                last.as_mut_ptr().cast::<u8>().copy_from(address.add(len - len % size), len % size);
                slice::from_raw_parts(address.cast(), len / size)
            };
            Self { whole, last: last.map(Place::new) }
        })
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[Place<T>; N] {
        self.whole.get(index).unwrap_or(&self.last)
    }
}

/// Whether this CPU has AVX2 and fused multiply-add.
#[cfg(target_arch = "x86_64")]
pub(crate) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Runs an `#[inline(always)]` closure with the widest vectors that this CPU has.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU has the features.
        return unsafe { with_avx2(work) };
    }
    work()
}
