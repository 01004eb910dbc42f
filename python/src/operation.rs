//! Building operations.

use std::sync::Arc;

use bluefog_core::ops::{self, Operands};
use bluefog_core::{Rank, Tensor};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList};

use crate::device::following;
use crate::memory::View;

/// One rank's edges in one round.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Weights(pub ops::Weights);

/// A dict from `int` to `float`, or a list of `int`, whose ranks are all below `size`.
fn plain_side<C: FromIterator<(Rank, f64)>>(side: &Bound<'_, PyAny>, size: usize) -> Option<C> {
    let rank = |it: Bound<'_, PyAny>| {
        it.cast_exact::<PyInt>().ok()?.extract().ok().filter(|&rank: &Rank| rank < size)
    };
    match side.cast_exact::<PyDict>() {
        Ok(map) => map.iter().map(|(key, value)| rank(key).zip(plain_weight(&value))).collect(),
        _ => side.cast_exact::<PyList>().ok()?.iter().map(|it| Some((rank(it)?, 1.0))).collect(),
    }
}

fn plain_weight(weight: &Bound<'_, PyAny>) -> Option<f64> {
    Some(weight.cast::<PyFloat>().ok()?.value())
}

#[pymethods]
impl Weights {
    /// Those of a dynamic call, if they are made of Python's own types. It declines all else, bad
    /// input included.
    #[staticmethod]
    fn plain(
        own: &Bound<'_, PyAny>,
        sources: &Bound<'_, PyAny>,
        destinations: &Bound<'_, PyAny>,
        size: usize,
    ) -> Option<Self> {
        Some(Self(ops::Weights {
            own: plain_weight(own)?,
            sources: plain_side(sources.cast::<PyDict>().ok()?, size)?,
            destinations: plain_side(destinations, size)?,
            declined: Vec::new(),
        }))
    }

    #[new]
    fn new(
        own: f64,
        sources: Vec<(Rank, f64)>,
        destinations: Vec<(Rank, f64)>,
        declined: Vec<Rank>,
    ) -> Self {
        let (sources, destinations) = (sources.into(), destinations.into());
        Self(ops::Weights { own, sources, destinations, declined })
    }

    #[getter]
    fn own(&self) -> f64 {
        self.0.own
    }

    #[getter]
    fn sources(&self) -> Vec<(Rank, f64)> {
        self.0.sources.to_vec()
    }

    #[getter]
    fn destinations(&self) -> Vec<(Rank, f64)> {
        self.0.destinations.to_vec()
    }
}

/// Which ranks count as one machine: those with the same label.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Machines(Arc<bluefog_core::Machines>);

#[pymethods]
impl Machines {
    #[new]
    fn new(labels: Vec<usize>) -> Self {
        Self(Arc::new(bluefog_core::Machines::new(&labels)))
    }

    #[getter]
    fn count(&self) -> usize {
        self.0.count()
    }

    #[getter]
    fn is_homogeneous(&self) -> bool {
        self.0.is_homogeneous()
    }

    /// The ranks of each machine.
    #[getter]
    fn members(&self) -> Vec<Vec<Rank>> {
        (0..self.0.count()).map(|machine| self.0.members(machine).to_vec()).collect()
    }

    /// A rank's machine, and the ranks of that machine.
    fn locate(&self, rank: Rank) -> Option<(usize, Vec<Rank>)> {
        let machine = (rank < self.0.ranks()).then(|| self.0.machine_of(rank))?;
        Some((machine, self.0.members(machine).to_vec()))
    }
}

/// An input, and the view for the result or `None` to work in place.
type Views<'py> = (Bound<'py, View>, Option<Bound<'py, View>>);

fn counted(operation: bluefog_core::Operation, per_edge: bool) -> bluefog_core::Operation {
    if per_edge { operation.per_edge() } else { operation }
}

/// A call that has not been started. It can be started once.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Operation(Mutex<Option<bluefog_core::Operation>>);

impl From<bluefog_core::Operation> for Operation {
    fn from(operation: bluefog_core::Operation) -> Self {
        Self(Mutex::new(Some(operation)))
    }
}

impl Operation {
    pub fn take(&self, name: Option<&str>) -> PyResult<bluefog_core::Operation> {
        let operation = self.0.lock().take().map(|operation| operation.named(name));
        operation.ok_or_else(|| PyValueError::new_err("the operation has been started already"))
    }

    fn on_tensor(
        view: &Bound<'_, View>,
        build: impl FnOnce(Tensor) -> bluefog_core::Operation,
    ) -> PyResult<Self> {
        following(view.py(), build(View::tensor(view)?), &view.get().device).map(Self::from)
    }

    fn on_operands(
        (input, output): Views<'_>,
        build: impl FnOnce(Operands) -> bluefog_core::Operation,
    ) -> PyResult<Self> {
        let tensor = View::tensor(&input)?;
        let operands = match output {
            None => Operands::in_place(tensor),
            Some(output) => Operands::new(tensor, View::tensor(&output)?)
                .ok_or_else(|| PyValueError::new_err("the output does not fit the input"))?,
        };
        following(input.py(), build(operands), &input.get().device).map(Self::from)
    }
}

#[pymethods]
impl Operation {
    #[staticmethod]
    fn neighbor_allreduce(views: Views<'_>, weights: &Weights, per_edge: bool) -> PyResult<Self> {
        Self::on_operands(views, |x| {
            counted(ops::neighbor_allreduce(x, weights.0.clone()), per_edge)
        })
    }

    #[staticmethod]
    fn hierarchical_neighbor_allreduce(
        views: Views<'_>,
        weights: &Weights,
        machines: &Machines,
    ) -> PyResult<Self> {
        let (weights, machines) = (weights.0.clone(), machines.0.clone());
        Self::on_operands(views, |x| ops::hierarchical_neighbor_allreduce(x, weights, machines))
    }

    #[staticmethod]
    fn sharded_neighbor_allreduce(
        views: Views<'_>,
        weights: &Weights,
        machines: &Machines,
    ) -> PyResult<Self> {
        let (weights, machines) = (weights.0.clone(), machines.0.clone());
        Self::on_operands(views, |x| ops::sharded_neighbor_allreduce(x, weights, machines))
    }

    #[staticmethod]
    fn neighbor_allgather(
        view: &Bound<'_, View>,
        sources: Vec<Rank>,
        destinations: Vec<Rank>,
        per_edge: bool,
    ) -> PyResult<Self> {
        Self::on_tensor(view, |x| {
            counted(ops::neighbor_allgather(x, sources, destinations), per_edge)
        })
    }

    /// `draining` are the ranks in `join` that `edges` have been chosen without.
    #[staticmethod]
    #[pyo3(signature = (view, outputs, edges, per_edge, draining=Vec::new()))]
    fn neighbor_swap(
        view: &Bound<'_, View>,
        outputs: Vec<Bound<'_, View>>,
        edges: &Weights,
        per_edge: bool,
        draining: Vec<Rank>,
    ) -> PyResult<Self> {
        let outputs = outputs.iter().map(View::tensor).collect::<PyResult<_>>()?;
        Self::on_tensor(view, |x| {
            counted(
                ops::neighbor_swap(x, outputs, edges.0.clone()).leaving_out(&draining),
                per_edge,
            )
        })
    }

    #[staticmethod]
    fn pair_gossip(views: Views<'_>, peer: Rank, own: f64, weight: f64) -> PyResult<Self> {
        Self::on_operands(views, |x| ops::pair_gossip(x, peer, own, weight))
    }

    /// Over each machine if `machines` is given.
    #[staticmethod]
    fn allreduce(views: Views<'_>, average: bool, machines: Option<&Machines>) -> PyResult<Self> {
        Self::on_operands(views, |x| match machines {
            Some(machines) => ops::machine_allreduce(x, average, machines.0.clone()),
            None => ops::allreduce(x, average),
        })
    }

    #[staticmethod]
    fn allgather(view: &Bound<'_, View>) -> PyResult<Self> {
        Self::on_tensor(view, ops::allgather)
    }

    #[staticmethod]
    fn broadcast(views: Views<'_>, root: Rank) -> PyResult<Self> {
        Self::on_operands(views, |x| ops::broadcast(x, root))
    }

    #[staticmethod]
    fn copy(views: Views<'_>) -> PyResult<Self> {
        Self::on_operands(views, ops::copy)
    }

    #[staticmethod]
    fn mix(terms: Vec<(Bound<'_, View>, f64)>, output: &Bound<'_, View>) -> PyResult<Self> {
        let terms = View::weighted(&terms)?;
        Self::on_tensor(output, |output| ops::mix(terms, output))
    }

    #[staticmethod]
    fn echo_by_nccl(views: Views<'_>) -> PyResult<Self> {
        Self::on_operands(views, ops::echo_by_nccl)
    }

    #[staticmethod]
    fn drain() -> Self {
        ops::drain().into()
    }

    #[staticmethod]
    fn barrier() -> Self {
        ops::barrier().into()
    }
}
