//! The graph of each round.

use bluefog_topology::{self as topology, RandomFamily, Rounds, schedules};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::convert::{Argument, RankWeights, choice, exception, natural, rank_weights, real};
use super::graph::Graph;
use super::watched::watched;

const FAMILIES: [(&str, RandomFamily); 3] = [
    ("random_matching", RandomFamily::Matching),
    ("od_equi_dyn", RandomFamily::OdEquiDyn),
    ("ou_equi_dyn", RandomFamily::OuEquiDyn),
];

/// Graphs on the same ranks: played in turn and over again, or drawn for each round.
#[pyclass(module = "bluefog._native", frozen, eq)]
#[derive(PartialEq)]
pub struct Schedule(topology::Schedule);

fn wrap(schedule: topology::Result<topology::Schedule>) -> PyResult<Schedule> {
    schedule.map(Schedule).map_err(exception)
}

fn round_number(t: Argument) -> PyResult<u64> {
    Ok(natural("the round t", t)? as u64)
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

    #[staticmethod]
    fn base_k(py: Python<'_>, size: Argument, k: Argument) -> PyResult<Self> {
        let (size, k) = (natural("size", size)?, natural("k", k)?);
        wrap(py.detach(|| schedules::base_k(size, k)))
    }

    #[staticmethod]
    fn one_peer_hypercube(size: Argument) -> PyResult<Self> {
        wrap(schedules::one_peer_hypercube(natural("size", size)?))
    }

    #[staticmethod]
    fn hyper_cuboid(radices: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let radices = radices.iter().map(|radix| natural("each radix", radix));
        wrap(schedules::hyper_cuboid(&radices.collect::<PyResult<Vec<_>>>()?))
    }

    #[staticmethod]
    fn prime_hyper_cuboid(size: Argument) -> PyResult<Self> {
        wrap(schedules::prime_hyper_cuboid(natural("size", size)?))
    }

    #[staticmethod]
    fn random(
        family: Argument,
        size: Argument,
        seed: Argument,
        lost: Vec<usize>,
    ) -> PyResult<Self> {
        let family = choice("family", family, &FAMILIES)?;
        let (size, seed) = (natural("size", size)?, natural("seed", seed)? as u64);
        wrap(topology::Schedule::random(family, size, seed, &lost))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn period(&self) -> Option<usize> {
        self.0.period()
    }

    #[getter]
    fn degree(&self) -> usize {
        self.0.degree()
    }

    #[getter]
    fn is_static(&self) -> bool {
        self.0.is_static()
    }

    #[getter]
    fn is_symmetric(&self) -> bool {
        self.0.is_symmetric()
    }

    #[getter]
    fn is_row_stochastic(&self) -> bool {
        self.0.is_row_stochastic()
    }

    #[getter]
    fn is_column_stochastic(&self) -> bool {
        self.0.is_column_stochastic()
    }

    #[getter]
    fn is_doubly_stochastic(&self) -> bool {
        self.0.is_doubly_stochastic()
    }

    #[getter]
    fn is_connected(&self) -> bool {
        self.0.is_connected()
    }

    fn digest(&self) -> String {
        format!("{:032x}", self.0.digest())
    }

    fn round(&self, t: Argument) -> PyResult<Graph> {
        self.0.round(round_number(t)?).map(Graph).map_err(exception)
    }

    fn weights(&self, rank: Argument, t: Argument) -> PyResult<RankWeights> {
        rank_weights(self.0.weights(natural("rank", rank)?, round_number(t)?))
    }

    fn without(&self, lost: Vec<usize>) -> PyResult<Self> {
        wrap(self.0.without(&lost))
    }

    fn spectral_gap(&self, py: Python<'_>) -> PyResult<f64> {
        watched(py, |watch| self.0.spectral_gap_under(watch))
    }

    fn rounds_to_consensus(&self, py: Python<'_>, tolerance: Argument) -> PyResult<Option<u64>> {
        let tolerance = real("tolerance", tolerance)?;
        watched(py, |watch| self.0.rounds_to_consensus(tolerance, watch))
    }

    fn simulate<'py>(
        &self,
        py: Python<'py>,
        x: PyReadonlyArray2<'py, f64>,
        rounds: Argument,
    ) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let (x, rounds) = (x.as_array(), natural("rounds", rounds)?);
        Ok(watched(py, |watch| self.0.simulate(x, rounds, watch))?.into_pyarray(py))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let class = py.get_type::<Self>();
        match self.0.rounds() {
            Rounds::Periodic(graphs) => {
                (class, (graphs.iter().cloned().map(Graph).collect::<Vec<_>>(),)).into_pyobject(py)
            }
            Rounds::Random(random) => {
                let named = FAMILIES.iter().find(|(_, family)| *family == random.family());
                let name = named.map(|(name, _)| name);
                let arguments = (name, self.size(), random.seed(), random.lost());
                (class.getattr("random")?, arguments).into_pyobject(py)
            }
        }
    }
}
