//! The inner loop of the weighted sum, compiled once per instruction set and chosen at run time.
//!
//! It never uses fused multiply-add, whose rounding would make results depend on the CPU.

use std::mem::MaybeUninit;
use std::num::Wrapping;

use half::{bf16, f16};

use super::lanes::Lanes;
use crate::dtype::DType;
use crate::stores::{Stores, WORD, stream_words};

/// An operand's address and weight.
pub(super) type Source = (*const u8, f64);

/// Elements per iteration. Their sums stay in vector registers while the operands stream by.
const BLOCK: usize = 32;

/// Where a sum goes.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub address: *mut u8,
    pub len: usize,
    pub stores: Stores,
}

/// Writes the scaled, weighted sum of `sources` to `target`. The caller fences its stores.
///
/// # Safety
/// Every address must be valid for `target.len` bytes. A source is the target or does not overlap
/// it.
pub(super) unsafe fn run(dtype: DType, sources: &[Source], scale: f64, target: Target) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: the CPU has the features; the rest is the caller's promise.
        return unsafe { run_avx2(dtype, sources, scale, target) };
    }
    // SAFETY: the caller's promise.
    unsafe { by_dtype::<f16>(dtype, sources, scale, target) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn run_avx2(dtype: DType, sources: &[Source], scale: f64, target: Target) {
    // SAFETY: the caller's promise, which includes F16C.
    unsafe { by_dtype::<super::lanes::F16c>(dtype, sources, scale, target) }
}

#[inline(always)]
unsafe fn by_dtype<Half: Lanes>(dtype: DType, sources: &[Source], scale: f64, target: Target) {
    use DType::*;
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            Float16 => pass::<Half>(sources, scale, target),
            BFloat16 => pass::<bf16>(sources, scale, target),
            Float32 | Complex64 => pass::<f32>(sources, scale, target),
            Float64 | Complex128 => pass::<f64>(sources, scale, target),
            Int8 | UInt8 => pass::<Wrapping<u8>>(sources, scale, target),
            Int16 | UInt16 => pass::<Wrapping<u16>>(sources, scale, target),
            Int32 | UInt32 => pass::<Wrapping<u32>>(sources, scale, target),
            Int64 | UInt64 => pass::<Wrapping<u64>>(sources, scale, target),
            Bool | Opaque { .. } => unreachable!("operations reject sums of {dtype}"),
        }
    }
}

#[inline(always)]
unsafe fn pass<T: Lanes>(sources: &[Source], scale: f64, target: Target) {
    // SAFETY: the caller's promise.
    unsafe {
        // A known number of sources keeps their addresses and weights in registers.
        match *sources {
            [a, b] => blocks::<T>(&[a, b], scale, target),
            [a, b, c] => blocks::<T>(&[a, b, c], scale, target),
            _ => blocks::<T>(sources, scale, target),
        }
    }
}

#[inline(always)]
unsafe fn blocks<T: Lanes>(sources: &[Source], scale: f64, target: Target) {
    let (Target { address, len, stores }, size) = (target, size_of::<T>());
    let mut offset = 0;
    // SAFETY: each block ends within `len`, and a streamed one is whole words at an aligned address.
    unsafe {
        if stores == Stores::Streamed && address.addr().is_multiple_of(WORD) {
            while offset + BLOCK * size <= len {
                let mut narrowed = MaybeUninit::<[T; BLOCK]>::uninit();
                T::store(sum::<T, BLOCK>(sources, scale, offset), narrowed.as_mut_ptr().cast());
                stream_words(narrowed.as_ptr().cast(), address.add(offset), BLOCK * size);
                offset += BLOCK * size;
            }
        }
        while offset + BLOCK * size <= len {
            T::store(sum::<T, BLOCK>(sources, scale, offset), address.add(offset));
            offset += BLOCK * size;
        }
        while offset + size <= len {
            T::store(sum::<T, 1>(sources, scale, offset), address.add(offset));
            offset += size;
        }
    }
}

#[inline(always)]
unsafe fn sum<T: Lanes, const N: usize>(
    sources: &[Source],
    scale: f64,
    offset: usize,
) -> [T::Sum; N] {
    let (first, weight) = sources[0];
    // SAFETY: the caller keeps the block inside every operand.
    unsafe {
        let mut sums = T::load::<N>(first.add(offset));
        scale_by::<T, N>(&mut sums, weight);
        for &(address, weight) in &sources[1..] {
            let (values, weight) = (T::load::<N>(address.add(offset)), T::weight(weight));
            for lane in 0..N {
                sums[lane] = sums[lane] + values[lane] * weight;
            }
        }
        scale_by::<T, N>(&mut sums, scale);
        sums
    }
}

#[inline(always)]
fn scale_by<T: Lanes, const N: usize>(sums: &mut [T::Sum; N], weight: f64) {
    let weight = T::weight(weight);
    for sum in sums {
        *sum = *sum * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_and_kind_of_store_gives_the_same_bits() {
        // Finite in every float type.
        let bytes = |salt: u32| -> Vec<u8> {
            (0..4096u32)
                .map(|i| ((i + salt).wrapping_mul(2_654_435_761) >> 24) as u8 & 0xbf)
                .collect()
        };
        let (a, b) = (bytes(0), bytes(77));
        let sources = [(a.as_ptr(), 0.3), (b.as_ptr(), 0.6)];
        for dtype in [DType::Float16, DType::BFloat16, DType::Float32, DType::Float64] {
            let result = |kernel: unsafe fn(DType, &[Source], f64, Target), stores: Stores, at| {
                let (mut bytes, len) = (vec![0u8; 4096], 4008);
                let target = Target { address: bytes[at..].as_mut_ptr(), len, stores };
                // SAFETY: all three vectors have room for `len` bytes.
                unsafe { kernel(dtype, &sources, 1.0, target) };
                stores.fence();
                bytes.rotate_left(at);
                bytes
            };
            let portable = result(by_dtype::<f16>, Stores::Cached, 0);
            for at in 0..=WORD {
                assert_eq!(result(run, Stores::Cached, at), portable, "{dtype}");
                assert_eq!(result(run, Stores::Streamed, at), portable, "{dtype}");
            }
        }
    }
}
