//! How far a sequence of rounds is from taking the exact mean.

use std::f64::consts::TAU;

use nalgebra::{Complex, DMatrix};
use ndarray::Array2;

use crate::limits::MAX_SVD_SIZE;
use crate::{Error, Graph, Result};

/// `||P - J||₂`, where `P` applies `rounds` in order and every entry of `J` is `1 / size`.
pub(crate) fn distance_from_mean(size: usize, rounds: &[Graph]) -> Result<f64> {
    match rounds.iter().map(Graph::shifts).collect::<Option<Vec<_>>>() {
        Some(shifts) => by_fourier_transform(size, &shifts),
        None => by_singular_values(size, rounds),
    }
}

/// All circulant matrices, `J` among them, have the Fourier modes as orthogonal eigenvectors.
/// So the singular values of `P - J` are the moduli of its eigenvalues, one per frequency.
fn by_fourier_transform(size: usize, rounds: &[&[(usize, f64)]]) -> Result<f64> {
    let eigenvalue = |shifts: &[(usize, f64)], frequency: usize| -> Complex<f64> {
        let terms = shifts.iter().map(|&(shift, weight)| {
            // Whole turns are dropped in integers, which keeps large angles accurate.
            let steps = frequency as u64 * shift as u64 % size as u64;
            let (sin, cos) = (TAU * steps as f64 / size as f64).sin_cos();
            Complex::new(weight * cos, weight * sin)
        });
        terms.sum()
    };
    // The weights are real, so the upper half of the frequencies mirrors the lower.
    (0..=size / 2).try_fold(0.0_f64, |largest, frequency| {
        let product: Complex<f64> =
            rounds.iter().map(|shifts| eigenvalue(shifts, frequency)).product();
        let mean = if frequency == 0 { 1.0 } else { 0.0 };
        Ok(largest.max(finite((product.re - mean).hypot(product.im))?))
    })
}

fn by_singular_values(size: usize, rounds: &[Graph]) -> Result<f64> {
    if size > MAX_SVD_SIZE {
        return Err(Error::SpectrumTooLarge(size));
    }
    let mut product = Array2::<f64>::eye(size);
    for graph in rounds {
        let mut mixed = Array2::zeros((size, size));
        for (sender, receiver, weight) in graph.edges()? {
            mixed.row_mut(receiver).scaled_add(weight, &product.row(sender));
        }
        product = mixed;
    }
    // The decomposition would never converge on an infinite entry.
    product.iter().try_for_each(|&entry| finite(entry).map(drop))?;
    // nalgebra fills by columns, and the transpose has the same singular values.
    let entries = product.into_iter().map(|entry| entry - 1.0 / size as f64);
    let singular_values =
        DMatrix::from_iterator(size, size, entries).svd_unordered(false, false).singular_values;
    finite(singular_values.max())
}

fn finite(value: f64) -> Result<f64> {
    if value.is_finite() { Ok(value) } else { Err(Error::Overflow) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_closed_form_agrees_with_the_decomposition(
            size in 1..20_usize,
            rounds in vec(vec((0..20_usize, -1.0..1.0), 0..4), 1..4),
        ) {
            let graph = |shifts| Graph::from_shifts(size, shifts).unwrap();
            let rounds: Vec<_> = rounds.into_iter().map(graph).collect();
            let closed = distance_from_mean(size, &rounds)?;
            let dense = by_singular_values(size, &rounds)?;
            prop_assert!((closed - dense).abs() < 1e-9, "{closed} against {dense}");
        }
    }
}
