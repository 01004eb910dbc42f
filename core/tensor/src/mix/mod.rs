//! The weighted sum, in one pass over its operands.
//!
//! The result depends only on the operands and their order: not on the CPU, nor on how a tensor
//! was cut into chunks. When all weights are equal, the sum comes first and is scaled once.
//! 16-bit floats accumulate in float32. Integers are added, wrapping, and their weights ignored.
#![allow(unsafe_code)]

mod kernel;
mod lanes;

use smallvec::SmallVec;

use self::kernel::Target;
pub(crate) use self::lanes::{narrow_bf16, widen_bf16};
use crate::{Alias, DType, Region, Stores};

/// Where an operand's elements are.
pub enum Operand<'a> {
    /// In a buffer, such as a chunk that has just arrived.
    Bytes(&'a [u8]),
    /// In a tensor.
    Region(Region),
}

impl Operand<'_> {
    fn run_at(&self, offset: usize) -> (*mut u8, usize) {
        match self {
            Self::Bytes(bytes) => (bytes[offset..].as_ptr().cast_mut(), bytes.len() - offset),
            Self::Region(region) => region.run_at(offset),
        }
    }
}

/// Operands with their weights.
pub type Terms<'a> = SmallVec<[(Operand<'a>, f64); 4]>;

/// The factor of the whole sum, and that of each term.
pub fn factored(
    weights: impl Iterator<Item = f64> + Clone,
) -> (f64, impl Iterator<Item = f64> + Clone) {
    let first = weights.clone().next();
    let common = first.filter(|&first| weights.clone().all(|weight| weight == first));
    (common.unwrap_or(1.0), weights.map(move |weight| if common.is_some() { 1.0 } else { weight }))
}

/// Overwrites `output` with the weighted sum of the leading bytes of each term. One may be
/// `output` itself, and no terms give zero.
pub fn mix(dtype: DType, terms: &[(Operand<'_>, f64)], output: &Region, stores: Stores) {
    assert!(output.device().is_none(), "the host cannot touch a GPU's memory");
    if terms.is_empty() {
        return output.zero();
    }
    let (scale, weights) = factored(terms.iter().map(|term| term.1));
    let mut offset = 0;
    while offset < output.len() {
        let (address, mut len) = output.run_at(offset);
        let mut sources = SmallVec::<[kernel::Source; 8]>::new();
        for ((operand, _), weight) in terms.iter().zip(weights.clone()) {
            let (address, run) = operand.run_at(offset);
            len = len.min(run);
            sources.push((address.cast_const(), weight));
        }
        assert!(len > 0, "an operand is shorter than the output");
        // SAFETY: `len` bytes are valid at every address, as each was cut to its run.
        unsafe { kernel::run(dtype, &sources, scale, Target { address, len, stores }) };
        offset += len;
    }
    stores.fence();
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use proptest::prelude::*;

    use super::*;
    use crate::Element;

    fn mixed<T: Element>(inputs: &[Vec<T>], weights: &[f64]) -> Vec<T> {
        // In place on the first operand; the others are misaligned on purpose.
        let output = Region::from_vec(inputs[0].clone());
        let shifted: Vec<Vec<u8>> =
            inputs.iter().map(|input| [&[0], bytemuck::cast_slice(input)].concat()).collect();
        let mut terms: Terms =
            shifted.iter().zip(weights).map(|(x, &w)| (Operand::Bytes(&x[1..]), w)).collect();
        terms[0].0 = Operand::Region(output.share());
        mix(T::DTYPE, &terms, &output, Stores::Cached);
        output.to_vec()
    }

    fn check_in_f32<T: Element>(
        seeds: &[(Vec<u32>, f64)],
        make: fn(u32) -> T,
        widen: fn(T) -> f32,
        round: fn(f32) -> T,
    ) {
        let inputs: Vec<Vec<T>> =
            seeds.iter().map(|s| s.0.iter().map(|&bits| make(bits)).collect()).collect();
        let weights: Vec<f64> = seeds.iter().map(|s| s.1).collect();
        for (i, got) in mixed(&inputs, &weights).into_iter().enumerate() {
            let products = inputs.iter().zip(&weights).map(|(x, &w)| widen(x[i]) * w as f32);
            let (got, want) = (widen(got), widen(round(products.reduce(|a, b| a + b).unwrap())));
            assert!(
                got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                "{got} != {want}"
            );
        }
    }

    proptest! {
        #[test]
        fn any_bits_match_the_scalar_formula(seeds in (0..150usize).prop_flat_map(|len| {
            prop::collection::vec((prop::collection::vec(any::<u32>(), len), -2.0..2.0), 1..10)
        })) {
            check_in_f32(&seeds, f32::from_bits, |x| x, |x| x);
            check_in_f32(&seeds, |bits| f16::from_bits(bits as u16), f16::to_f32, f16::from_f32);
            check_in_f32(&seeds, |bits| bf16::from_bits(bits as u16), bf16::to_f32, bf16::from_f32);
        }
    }

    #[test]
    fn float64_keeps_its_weights() {
        let got = mixed(&[vec![1.0f64; 70], vec![3.0; 70]], &[0.1, 0.7]);
        assert_eq!(got, vec![0.1 + 3.0 * 0.7; 70]);
    }

    #[test]
    fn equal_weights_scale_once() {
        for count in [3, 6, 7, 10] {
            let got = mixed(&vec![vec![4.0f32; 40]; count], &vec![1.0 / count as f64; count]);
            assert_eq!(got, vec![4.0; 40]);
        }
    }

    #[test]
    fn half_precision_does_not_overflow_midway() {
        let big = vec![f16::from_f32(60_000.0); 40];
        assert_eq!(mixed(&[big.clone(), big.clone()], &[0.5, 0.5]), big);
    }

    #[test]
    fn integers_add_exactly_and_wrap() {
        let inputs = [vec![(1i64 << 60) + 1, i64::MAX, -5], vec![2, 1, 3]];
        assert_eq!(mixed(&inputs, &[1.0, 1.0]), [(1 << 60) + 3, i64::MIN, -2]);
    }
}
