//! Eigenvalues: all those of a circulant matrix in closed form, and the largest of any other
//! symmetric matrix by iteration.

use std::f64::consts::TAU;

use ndarray::Array1;
use num_complex::Complex;

use crate::draws::Draws;
use crate::limits::MAX_STEPS;
use crate::{Error, Result};

/// The largest eigenvalue of a symmetric matrix that has no negative one, by Lanczos' iteration.
///
/// It keeps three vectors. Rounding makes them lose their orthogonality, which repeats eigenvalues
/// but does not move the largest. It ends when twice the steps no longer change the answer.
pub(crate) fn largest_eigenvalue(
    size: usize,
    mut multiply: impl FnMut(&Array1<f64>) -> Result<Array1<f64>>,
) -> Result<f64> {
    let mut draws = Draws::new(0, 0);
    let mut current = Array1::from_shape_simple_fn(size, || draws.below(1 << 30) as f64 - 5e8);
    current /= current.dot(&current).sqrt();
    let mut previous = Array1::zeros(size);
    let mut tridiagonal = Vec::new();
    let (mut link, mut scale, mut estimate) = (0.0, 0.0_f64, f64::INFINITY);
    for step in 1..=MAX_STEPS {
        let mut next = multiply(&current)?;
        next.scaled_add(-link, &previous);
        let diagonal = next.dot(&current);
        next.scaled_add(-diagonal, &current);
        tridiagonal.push((link, diagonal));
        link = finite(next.dot(&next).sqrt())?;
        scale = scale.max(diagonal);
        // The second term is the rounding left of a matrix that should be 0.
        if link <= 1e-14 * scale + 1e-28 {
            return Ok(bisect(&tridiagonal));
        }
        if step >= 16 && step.is_power_of_two() {
            let earlier = std::mem::replace(&mut estimate, bisect(&tridiagonal));
            if (estimate - earlier).abs() <= 1e-12 * (estimate + estimate.sqrt()) {
                return Ok(estimate);
            }
        }
        previous = std::mem::replace(&mut current, next / link);
    }
    Err(Error::SlowSpectrum(size))
}

/// The largest eigenvalue of the tridiagonal matrix with these `(left of diagonal, diagonal)` rows:
/// the least number whose subtraction from the diagonal leaves every pivot negative.
fn bisect(rows: &[(f64, f64)]) -> f64 {
    let is_above = |bound: f64| {
        let pivots = rows.iter().try_fold(-1.0, |pivot: f64, &(link, diagonal)| {
            Some(diagonal - bound - link * link / pivot).filter(|&pivot| pivot < 0.0)
        });
        pivots.is_some()
    };
    let largest_entry = rows.iter().map(|row| row.0.max(row.1)).fold(0.0, f64::max);
    let (mut low, mut high) = (0.0, 3.0 * largest_entry);
    for _ in 0..64 {
        let middle = f64::midpoint(low, high);
        *(if is_above(middle) { &mut high } else { &mut low }) = middle;
    }
    low
}

pub(crate) fn finite(value: f64) -> Result<f64> {
    if value.is_finite() { Ok(value) } else { Err(Error::Overflow) }
}

/// The phase of a Fourier mode, `shift` places round a circle of `size`.
pub(crate) fn angle(frequency: usize, shift: usize, size: usize) -> f64 {
    // Whole turns are dropped in integers, which keeps large angles accurate.
    TAU * (frequency as u64 * shift as u64 % size as u64) as f64 / size as f64
}

/// A circulant matrix's eigenvalue at one frequency.
pub(crate) fn eigenvalue(shifts: &[(usize, f64)], frequency: usize, size: usize) -> Complex<f64> {
    shifts.iter().map(|&(shift, weight)| Complex::cis(angle(frequency, shift, size)) * weight).sum()
}
