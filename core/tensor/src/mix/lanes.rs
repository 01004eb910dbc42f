//! How each element type is widened for summing and narrowed again.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use half::{bf16, f16};

/// An element type of the kernel.
pub(super) trait Lanes: Copy {
    type Sum: Copy + Add<Output = Self::Sum> + Mul<Output = Self::Sum>;

    fn weight(weight: f64) -> Self::Sum;
    fn widen(self) -> Self::Sum;
    fn narrow(sum: Self::Sum) -> Self;

    /// # Safety
    /// `address` must be valid for `N` elements. It need not be aligned.
    #[inline(always)]
    unsafe fn load<const N: usize>(address: *const u8) -> [Self::Sum; N] {
        let mut sums = [Self::weight(0.0); N];
        for (lane, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *sum = unsafe { address.cast::<Self>().add(lane).read_unaligned() }.widen();
        }
        sums
    }

    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn store<const N: usize>(sums: [Self::Sum; N], address: *mut u8) {
        for (lane, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { address.cast::<Self>().add(lane).write_unaligned(Self::narrow(sum)) };
        }
    }
}

macro_rules! lanes {
    ($element:ty => $sum:ty, $weight:expr, $widen:expr, $narrow:expr $(, { $($rest:item)* })?) => {
        impl Lanes for $element {
            type Sum = $sum;
            #[inline(always)]
            fn weight(weight: f64) -> $sum {
                $weight(weight)
            }
            #[inline(always)]
            fn widen(self) -> $sum {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(sum: $sum) -> Self {
                $narrow(sum)
            }
            $($($rest)*)?
        }
    };
}

lanes!(f64 => f64, |w| w, |x| x, |x| x);
lanes!(f32 => f32, |w| w as f32, |x| x, |x| x);
lanes!(f16 => f32, |w| w as f32, f16::to_f32, f16::from_f32);
lanes!(bf16 => f32, |w| w as f32, widen_bf16, narrow_bf16);
lanes!(Wrapping<u8> => Self, |_| Wrapping(1), |x| x, |x| x);
lanes!(Wrapping<u16> => Self, |_| Wrapping(1), |x| x, |x| x);
lanes!(Wrapping<u32> => Self, |_| Wrapping(1), |x| x, |x| x);
lanes!(Wrapping<u64> => Self, |_| Wrapping(1), |x| x, |x| x);

// `half`'s bfloat16 conversions branch, which keeps the loop from being vectorised.
#[inline(always)]
pub(crate) fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
pub(crate) fn narrow_bf16(sum: f32) -> bf16 {
    let bits = sum.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if sum.is_nan() { 0x7fc0_0000 } else { nearest_even } >> 16) as u16)
}

/// A float16 that is converted eight at a time. Only for CPUs with F16C.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct F16c(f16);

#[cfg(target_arch = "x86_64")]
lanes!(F16c => f32, |w| w as f32, |x: F16c| x.0.to_f32(), |x| F16c(f16::from_f32(x)), {
    #[inline(always)]
    unsafe fn load<const N: usize>(address: *const u8) -> [f32; N] {
        use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps};
        // SAFETY: the caller's promise; each group of eight lies within `N`.
        unsafe {
            if !N.is_multiple_of(8) {
                return f16::load(address);
            }
            let mut sums = [0.0; N];
            for lane in (0..N).step_by(8) {
                let halves = _mm_loadu_si128(address.add(2 * lane).cast());
                _mm256_storeu_ps(sums.as_mut_ptr().add(lane), _mm256_cvtph_ps(halves));
            }
            sums
        }
    }

    #[inline(always)]
    unsafe fn store<const N: usize>(sums: [f32; N], address: *mut u8) {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm_storeu_si128};
        use std::arch::x86_64::{_mm256_cvtps_ph, _mm256_loadu_ps};
        // SAFETY: as in `load`.
        unsafe {
            if !N.is_multiple_of(8) {
                return f16::store(sums, address);
            }
            for lane in (0..N).step_by(8) {
                let singles = _mm256_loadu_ps(sums.as_ptr().add(lane));
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(singles);
                _mm_storeu_si128(address.add(2 * lane).cast(), halves);
            }
        }
    }
});
