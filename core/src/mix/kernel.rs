//! The loop, compiled once per instruction set and chosen at run time.
//!
//! It never uses fused multiply-add, whose rounding would make results depend on the CPU.

use std::num::Wrapping;

use half::{bf16, f16};

use super::lanes::Lanes;
use crate::DType;

/// An operand's address and weight.
pub(super) type Source = (*const u8, f64);

/// Elements per iteration. Their sums stay in vector registers while the operands stream by.
const BLOCK: usize = 32;

/// Writes `len` bytes of the scaled, weighted sum of `sources` to `target`.
///
/// # Safety
/// Every address must be valid for `len` bytes. A source is `target` or does not overlap it.
pub(super) unsafe fn run(
    dtype: DType,
    sources: &[Source],
    scale: f64,
    target: *mut u8,
    len: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: the CPU has the features; the rest is the caller's promise.
        return unsafe { run_avx2(dtype, sources, scale, target, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { by_dtype::<f16>(dtype, sources, scale, target, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn run_avx2(dtype: DType, sources: &[Source], scale: f64, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise, which includes F16C.
    unsafe { by_dtype::<super::lanes::F16c>(dtype, sources, scale, target, len) }
}

#[inline(always)]
unsafe fn by_dtype<Half: Lanes>(
    dtype: DType,
    sources: &[Source],
    scale: f64,
    target: *mut u8,
    len: usize,
) {
    use DType::*;
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            Float16 => pass::<Half>(sources, scale, target, len),
            BFloat16 => pass::<bf16>(sources, scale, target, len),
            Float32 | Complex64 => pass::<f32>(sources, scale, target, len),
            Float64 | Complex128 => pass::<f64>(sources, scale, target, len),
            Int8 | UInt8 => pass::<Wrapping<u8>>(sources, scale, target, len),
            Int16 | UInt16 => pass::<Wrapping<u16>>(sources, scale, target, len),
            Int32 | UInt32 => pass::<Wrapping<u32>>(sources, scale, target, len),
            Int64 | UInt64 => pass::<Wrapping<u64>>(sources, scale, target, len),
            Bool | Opaque { .. } => unreachable!("operations refuse to add {dtype}"),
        }
    }
}

#[inline(always)]
unsafe fn pass<T: Lanes>(sources: &[Source], scale: f64, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        // A known number of sources keeps their addresses and weights in registers.
        match *sources {
            [a, b] => blocks::<T>(&[a, b], scale, target, len),
            [a, b, c] => blocks::<T>(&[a, b, c], scale, target, len),
            _ => blocks::<T>(sources, scale, target, len),
        }
    }
}

#[inline(always)]
unsafe fn blocks<T: Lanes>(sources: &[Source], scale: f64, target: *mut u8, len: usize) {
    let size = size_of::<T>();
    let mut offset = 0;
    // SAFETY: each block ends within `len`.
    unsafe {
        while offset + BLOCK * size <= len {
            block::<T, BLOCK>(sources, scale, target, offset);
            offset += BLOCK * size;
        }
        while offset + size <= len {
            block::<T, 1>(sources, scale, target, offset);
            offset += size;
        }
    }
}

#[inline(always)]
unsafe fn block<T: Lanes, const N: usize>(
    sources: &[Source],
    scale: f64,
    target: *mut u8,
    offset: usize,
) {
    let (first, weight) = sources[0];
    // SAFETY: the caller keeps the block inside every operand. All reads precede the write.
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
        T::store(sums, target.add(offset));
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
    fn every_instruction_set_gives_the_same_bits() {
        // Finite in every float type.
        let bytes = |salt: u32| -> Vec<u8> {
            (0..4096u32)
                .map(|i| ((i + salt).wrapping_mul(2_654_435_761) >> 24) as u8 & 0xbf)
                .collect()
        };
        let (a, b) = (bytes(0), bytes(77));
        let sources = [(a.as_ptr(), 0.3), (b.as_ptr(), 0.6)];
        for dtype in [DType::Float16, DType::BFloat16, DType::Float32, DType::Float64] {
            let (mut chosen, mut portable) = (vec![0u8; 4096], vec![1u8; 4096]);
            // SAFETY: all four vectors have 4096 bytes.
            unsafe {
                run(dtype, &sources, 1.0, chosen.as_mut_ptr(), 4096);
                by_dtype::<f16>(dtype, &sources, 1.0, portable.as_mut_ptr(), 4096);
            }
            assert_eq!(chosen, portable, "{dtype}");
        }
    }
}
