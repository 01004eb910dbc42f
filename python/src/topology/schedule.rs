//! The graph of each round.

use bluefog_topology::{self as topology, schedules};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::convert::{Argument, exception, natural};
use super::graph::Graph;

/// Graphs on the same ranks, played in turn and over again.
#[pyclass(module = "bluefog._native", frozen, eq)]
#[derive(PartialEq)]
pub struct Schedule(topology::Schedule);

fn wrap(schedule: topology::Result<topology::Schedule>) -> PyResult<Schedule> {
    schedule.map(Schedule).map_err(exception)
}

#[pymethods]
impl Schedule {
    #[new]
    fn new(rounds: Vec<PyRef<'_, Graph>>) -> PyResult<Self> {
        wrap(topology::Schedule::new(rounds.iter().map(|graph| graph.0.clone()).collect()))
    }

    #[staticmethod]
    fn ring(size: Argument) -> PyResult<Self> {
        wrap(schedules::ring(natural("size", size)?))
    }

    #[staticmethod]
    fn exponential(size: Argument) -> PyResult<Self> {
        wrap(schedules::exponential(natural("size", size)?))
    }

    #[staticmethod]
    fn one_peer_exponential(size: Argument) -> PyResult<Self> {
        wrap(schedules::one_peer_exponential(natural("size", size)?))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn period(&self) -> usize {
        self.0.period()
    }

    fn round(&self, t: Argument) -> PyResult<Graph> {
        Ok(Graph(self.0.round(natural("the round t", t)? as u64)))
    }

    fn without(&self, lost: Vec<usize>) -> PyResult<Self> {
        wrap(self.0.without(&lost))
    }

    fn spectral_gap(&self, py: Python<'_>) -> PyResult<f64> {
        py.detach(|| self.0.spectral_gap()).map_err(exception)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let rounds: Vec<_> = (0..self.period() as u64).map(|t| Graph(self.0.round(t))).collect();
        (py.get_type::<Self>(), (rounds,)).into_pyobject(py)
    }
}
