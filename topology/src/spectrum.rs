//! How fast a schedule brings the ranks to their mean.

use ndarray::Array1;
use num_complex::Complex;

use crate::eigenvalues::{eigenvalue, finite, largest_eigenvalue};
use crate::{Error, Graph, Result, Rounds, Schedule, Watch};

/// A smaller gap cannot be told from rounding.
const LEAST_GAP: f64 = 1e-14;

impl Schedule {
    /// `1 - ||P - J||₂`, where `P` is one period's product and `J` takes the exact mean.
    ///
    /// With doubly stochastic weights, a period removes at least this share of the distance from
    /// the mean. With others the gap can be negative. For a random schedule it is
    /// `1 - sqrt(||E[WᵀW] - J||₂)`: the share that one round removes, in root mean square over the
    /// draws.
    ///
    /// Random and circulant schedules have closed forms. Others take a number of passes over their
    /// edges that grows as the gap shrinks, up to [`MAX_STEPS`](crate::limits::MAX_STEPS).
    pub fn spectral_gap(&self) -> Result<f64> {
        self.spectral_gap_under(&mut Watch::default())
    }

    /// [`spectral_gap`](Self::spectral_gap), unless `watch` stops it.
    pub fn spectral_gap_under(&self, watch: &mut Watch) -> Result<f64> {
        let distance = match self.rounds() {
            Rounds::Periodic(graphs) => distance_from_mean(self.size(), graphs, watch)?,
            Rounds::Random(random) => random.shrink_factor(watch)?.sqrt(),
        };
        Ok(1.0 - distance)
    }

    /// The rounds, in whole periods, after which the spectral gap promises that at most `tolerance`
    /// of the distance from the mean is left, whatever the values.
    ///
    /// For a random schedule the promise is in root mean square. None if there is no promise: the
    /// gap is not positive, or the rows or columns do not sum to 1.
    pub fn rounds_to_consensus(&self, tolerance: f64, watch: &mut Watch) -> Result<Option<u64>> {
        if !(tolerance > 0.0 && tolerance < 1.0) {
            return Err(Error::Tolerance(tolerance));
        }
        if self.size() == 1 && self.is_row_stochastic() {
            return Ok(Some(0));
        }
        if !(self.is_row_stochastic() && self.is_column_stochastic() && self.is_connected()) {
            return Ok(None);
        }
        let gap = self.spectral_gap_under(watch)?;
        // Rounding must not add a period where the tolerance is met exactly.
        let periods = (tolerance.ln() / (-gap).ln_1p() - 1e-9).ceil().max(1.0) as u64;
        Ok((gap > LEAST_GAP).then(|| periods.saturating_mul(self.period().unwrap_or(1) as u64)))
    }
}

/// `||P - J||₂`, where `P` applies `rounds` in order and every entry of `J` is `1 / size`.
pub(crate) fn distance_from_mean(size: usize, rounds: &[Graph], watch: &mut Watch) -> Result<f64> {
    match rounds.iter().map(Graph::shifts).collect::<Option<Vec<_>>>() {
        Some(shifts) => by_fourier_transform(size, &shifts, watch),
        None => by_iteration(size, rounds, watch),
    }
}

/// All circulant matrices, `J` among them, have the Fourier modes as orthogonal eigenvectors.
/// So the singular values of `P - J` are the moduli of its eigenvalues, one per frequency.
fn by_fourier_transform(size: usize, rounds: &[&[(usize, f64)]], watch: &mut Watch) -> Result<f64> {
    let terms = rounds.iter().map(|shifts| shifts.len()).sum();
    // The weights are real, so the upper half of the frequencies mirrors the lower.
    (0..=size / 2).try_fold(0.0_f64, |largest, frequency| {
        watch.spend(terms)?;
        let product: Complex<f64> =
            rounds.iter().map(|shifts| eigenvalue(shifts, frequency, size)).product();
        let mean = if frequency == 0 { 1.0 } else { 0.0 };
        Ok(largest.max(finite((product - mean).norm())?))
    })
}

/// The root of the largest eigenvalue of `(P - J)ᵀ (P - J)`.
fn by_iteration(size: usize, rounds: &[Graph], watch: &mut Watch) -> Result<f64> {
    let squared = largest_eigenvalue(size, |x| {
        let mut forward = rounds.iter();
        let y = forward.try_fold(x.clone(), |x, graph| graph.times(&x, false, watch))? - mean(x);
        let mut backward = rounds.iter();
        Ok(backward.try_rfold(y.clone(), |y, graph| graph.times(&y, true, watch))? - mean(&y))
    })?;
    Ok(squared.sqrt())
}

pub(crate) fn mean(x: &Array1<f64>) -> f64 {
    x.sum() / x.len() as f64
}

impl Graph {
    /// The product of the matrix, or of its transpose, and `x`.
    pub(crate) fn times(
        &self,
        x: &Array1<f64>,
        transposed: bool,
        watch: &mut Watch,
    ) -> Result<Array1<f64>> {
        let mut product = Array1::zeros(x.len());
        self.visit_edges(|(sender, receiver, weight)| {
            let (from, to) = if transposed { (receiver, sender) } else { (sender, receiver) };
            product[to] += weight * x[from];
            watch.spend(1)
        })?;
        Ok(product)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_closed_form_agrees_with_the_iteration(
            size in 1..20_usize,
            rounds in vec(vec((0..20_usize, -1.0..1.0), 0..4), 1..4),
        ) {
            let graph = |shifts| Graph::from_shifts(size, shifts).unwrap();
            let rounds: Vec<_> = rounds.into_iter().map(graph).collect();
            let closed = distance_from_mean(size, &rounds, &mut Watch::default())?;
            let iterated = by_iteration(size, &rounds, &mut Watch::default())?;
            prop_assert!((closed - iterated).abs() < 1e-9, "{closed} against {iterated}");
        }
    }
}
