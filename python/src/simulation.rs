//! A job in simulated time. `bluefog.torch._simulation` runs its ranks' programs.

use bluefog_core::Rank;
use bluefog_core::simulation::{Conditions, TimedJob, Turn};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::job::Job;
use crate::rendezvous::setup_exception;

/// See [`TimedJob`]. Times are in seconds.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Simulation(Mutex<TimedJob>);

#[pymethods]
impl Simulation {
    /// `network` is the latency, the jitter, the bytes a second and the chance of a loss.
    #[new]
    fn new(
        py: Python<'_>,
        size: usize,
        network: (f64, f64, f64, f64),
        deaths: Vec<(Rank, f64)>,
        seed: u64,
    ) -> PyResult<Self> {
        let (latency, jitter, bandwidth, loss) = network;
        let job =
            TimedJob::new(size, Conditions { latency, jitter, bandwidth, loss }, &deaths, seed);
        Ok(Self(job.map_err(|error| setup_exception(py, error))?.into()))
    }

    fn jobs(&self) -> Vec<Job> {
        self.0.lock().jobs().iter().cloned().map(Job::from).collect()
    }

    #[getter]
    fn now(&self) -> f64 {
        self.0.lock().now().as_secs_f64()
    }

    #[getter]
    fn messages_lost(&self) -> u64 {
        self.0.lock().messages_lost()
    }

    fn pause(&self, py: Python<'_>, rank: Rank, seconds: f64) {
        py.detach(|| self.0.lock().pause(rank, seconds));
    }

    fn end(&self, py: Python<'_>, rank: Rank) {
        py.detach(|| self.0.lock().end(rank));
    }

    /// The rank, whether it has stalled, and whether it has been killed.
    fn next_turn(&self, py: Python<'_>) -> Option<(Rank, bool, bool)> {
        let (rank, turn) = py.detach(|| self.0.lock().next_turn())?;
        Some((rank, turn == Turn::Stalled, turn == Turn::Killed))
    }
}
