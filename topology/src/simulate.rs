//! All ranks' gossip in one process.

use ndarray::{ArrayView2, Axis};

use crate::{Error, Result, Schedule, Watch};

impl Schedule {
    /// The consensus curve of `x`, which has a row for each rank: the root mean square, over ranks,
    /// of the Euclidean distance from the initial mean, before the first round and after each.
    ///
    /// ```
    /// use bluefog_topology::{Watch, schedules};
    ///
    /// let x = ndarray::array![[0.0], [2.0]];
    /// let curve = schedules::ring(2)?.simulate(x.view(), 1, &mut Watch::default())?;
    /// assert_eq!(curve, [1.0, 0.0]);
    /// # Ok::<(), bluefog_topology::Error>(())
    /// ```
    pub fn simulate(
        &self,
        x: ArrayView2<f64>,
        rounds: usize,
        watch: &mut Watch,
    ) -> Result<Vec<f64>> {
        let (size, width) = (self.size(), x.ncols());
        if x.nrows() != size {
            return Err(Error::Rows { rows: x.nrows(), size });
        }
        if width == 0 {
            return Err(Error::Zero("the number of columns of x"));
        }
        let mut curve = Vec::new();
        curve.try_reserve_exact(rounds.saturating_add(1)).or(Err(Error::TooManyRounds(rounds)))?;
        let mean = (x.sum_axis(Axis(0)) / size as f64).to_vec();
        let distance = |values: &[f64]| {
            let offsets = values.chunks_exact(width).flat_map(|row| row.iter().zip(&mean));
            (offsets.map(|(value, mean)| (value - mean).powi(2)).sum::<f64>() / size as f64).sqrt()
        };
        let mut values: Vec<f64> = x.iter().copied().collect();
        let mut mixed = vec![0.0; values.len()];
        curve.push(distance(&values));
        for t in 0..rounds as u64 {
            mixed.fill(0.0);
            self.visit_edges(t, |(sender, receiver, weight)| {
                let sums = &mut mixed[receiver * width..][..width];
                let sent = &values[sender * width..][..width];
                sums.iter_mut().zip(sent).for_each(|(sum, value)| *sum += weight * value);
                watch.spend(width)
            })?;
            std::mem::swap(&mut values, &mut mixed);
            curve.push(distance(&values));
        }
        Ok(curve)
    }
}
