//! A [`Part`] of `f32` in one register. The compiler's own vectors take twice as long.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{Code, LEAST_SCALE, PARTS, Part, TOP};

/// Only for CPUs of which [`has_avx2`](crate::rows::has_avx2) is true.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Avx2(__m256);

impl Avx2 {
    #[inline(always)]
    fn abs(self) -> __m256 {
        // SAFETY: the type's condition.
        unsafe { _mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0) }
    }
}

impl Part for Avx2 {
    #[inline(always)]
    fn splat(number: f64) -> Self {
        cast([number as f32; 8])
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: the type's condition.
        Self(unsafe { _mm256_add_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        // SAFETY: the type's condition.
        Self(unsafe { _mm256_sub_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        // SAFETY: the type's condition.
        Self(unsafe { _mm256_mul_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // SAFETY: the type's condition.
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, term.0) })
    }

    #[inline(always)]
    fn finite_or_zero(self) -> Self {
        let infinity = Self::splat(f64::INFINITY).0;
        // SAFETY: the type's condition.
        Self(unsafe { _mm256_and_ps(self.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.abs(), infinity)) })
    }

    #[inline(always)]
    fn encode(row: [Self; PARTS]) -> Code {
        // SAFETY: the type's condition.
        unsafe {
            let mut most = Self::splat(LEAST_SCALE).0;
            for part in row {
                most = _mm256_max_ps(most, part.abs());
            }
            let most = _mm_max_ps(_mm256_castps256_ps128(most), _mm256_extractf128_ps::<1>(most));
            let most = _mm_max_ps(most, _mm_movehl_ps(most, most));
            let scale = _mm_cvtss_f32(_mm_max_ss(most, _mm_movehdup_ps(most)));
            let factor = _mm256_set1_ps(f32::from(TOP * TOP) / scale);
            let mut bytes = [_mm256_set1_epi32((TOP | TOP << 4).into()); PARTS / 2];
            for (index, part) in row.into_iter().enumerate() {
                let root = _mm256_cvtps_epi32(_mm256_sqrt_ps(_mm256_mul_ps(part.abs(), factor)));
                let root = _mm256_sign_epi32(root, cast(part));
                let root = if index < PARTS / 2 { root } else { _mm256_slli_epi32::<4>(root) };
                bytes[index % (PARTS / 2)] = _mm256_add_epi32(bytes[index % (PARTS / 2)], root);
            }
            let [a, b, c, d] = bytes;
            // Packing works on each half of a register by itself.
            let packed = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            Code::new(cast(_mm256_permutevar8x32_epi32(packed, order)), scale)
        }
    }

    #[inline(always)]
    fn decode(code: &Code, index: usize) -> [Self; 2] {
        // SAFETY: the type's condition.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(cast(code.levels[index])));
            let levels =
                [_mm256_and_si256(bytes, _mm256_set1_epi32(15)), _mm256_srli_epi32::<4>(bytes)];
            let mut parts = [Self(_mm256_set1_ps(code.unit())); 2];
            for (part, level) in parts.iter_mut().zip(levels) {
                let root = Self(_mm256_cvtepi32_ps(_mm256_sub_epi32(
                    level,
                    _mm256_set1_epi32(TOP.into()),
                )));
                *part = root.mul(Self(root.abs())).mul(*part);
            }
            parts
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::num::f32::{NORMAL, SUBNORMAL, ZERO};
    use proptest::prelude::*;

    use super::super::{LANES, ROW};
    use super::*;

    fn coded<P: Part>(row: [f32; ROW]) -> (Vec<u8>, Vec<[u32; 2 * LANES]>) {
        let code = P::encode(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&row)));
        let parts = (0..PARTS / 2).map(|index| cast(P::decode(&code, index)));
        (bytemuck::bytes_of(&code).to_vec(), parts.collect())
    }

    proptest! {
        #[test]
        fn it_gives_the_bits_of_the_portable_code(
            scale in NORMAL | SUBNORMAL | ZERO,
            // Halves are ties.
            roots in prop::collection::vec(
                prop_oneof![-7.0..7f32, (-14i8..=14).prop_map(|it| f32::from(it) / 2.0)], ROW),
        ) {
            let row = std::array::from_fn(|at| roots[at] * roots[at].abs() / 49.0 * scale);
            if crate::rows::has_avx2() {
                assert_eq!(coded::<Avx2>(row), coded::<[f32; LANES]>(row));
            }
        }
    }
}
