//! Looks for NaNs and infinities, whose exponents have all bits set.

use std::ops::{BitAnd, BitOr};

use bytemuck::Pod;

use crate::rows::{Rows, vectorized};
use crate::{DType, Region, Tensor};

const LANES: usize = 32;

fn has_full_exponent<T>(region: &Region, exponent: T) -> bool
where
    T: Pod + Eq + From<bool> + BitAnd<Output = T> + BitOr<Output = T>,
{
    Rows::<[T; LANES], 1>::of(region).any(|rows| {
        vectorized(
            #[inline(always)]
            || {
                let mut found = [T::zeroed(); LANES];
                for index in 0..=rows.whole.len() {
                    for (found, bits) in found.iter_mut().zip(rows.get(index)[0].get()) {
                        *found = *found | T::from(bits & exponent == exponent);
                    }
                }
                found != [T::zeroed(); LANES]
            },
        )
    })
}

impl Tensor {
    /// Whether all elements are finite. `None` unless they are floats in the host's memory.
    pub fn is_finite(&self) -> Option<bool> {
        let region = &self.region;
        Some(!match self.dtype {
            _ if self.device().is_some() => return None,
            DType::Float16 => has_full_exponent(region, half::f16::INFINITY.to_bits()),
            DType::BFloat16 => has_full_exponent(region, half::bf16::INFINITY.to_bits()),
            DType::Float32 | DType::Complex64 => has_full_exponent(region, f32::INFINITY.to_bits()),
            DType::Float64 | DType::Complex128 => {
                has_full_exponent(region, f64::INFINITY.to_bits())
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::Element;

    fn check<T: Element>(largest: T, bad: [T; 2]) {
        for len in [1, LANES, 3 * LANES + 5] {
            assert_eq!(Tensor::from(vec![largest; len]).is_finite(), Some(true));
            for (place, bad) in (0..len).flat_map(|place| bad.map(|bad| (place, bad))) {
                let mut values = vec![largest; len];
                values[place] = bad;
                assert_eq!(Tensor::from(values).is_finite(), Some(false));
            }
        }
    }

    #[test]
    fn one_bad_element_is_found_anywhere() {
        check(f16::MAX, [f16::NAN, f16::NEG_INFINITY]);
        check(bf16::MAX, [bf16::NAN, bf16::NEG_INFINITY]);
        check(f32::MAX, [f32::NAN, f32::NEG_INFINITY]);
        check(f64::MAX, [f64::NAN, f64::NEG_INFINITY]);
        assert_eq!(Tensor::from(vec![-1i32]).is_finite(), None);
    }
}
