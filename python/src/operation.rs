//! Building operations.

use std::sync::Arc;

use bluefog_core::Rank;
use bluefog_core::ops::{self, Operands};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::memory::View;

/// One rank's edges in one round.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Weights(pub ops::Weights);

#[pymethods]
impl Weights {
    #[new]
    fn new(
        own: f64,
        sources: Vec<(Rank, f64)>,
        destinations: Vec<(Rank, f64)>,
        declined: Vec<Rank>,
    ) -> Self {
        Self(ops::Weights {
            own,
            sources: sources.into(),
            destinations: destinations.into(),
            declined,
        })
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

    /// A rank's machine, and the ranks of that machine.
    fn locate(&self, rank: Rank) -> Option<(usize, Vec<Rank>)> {
        let machine = (rank < self.0.ranks()).then(|| self.0.machine_of(rank))?;
        Some((machine, self.0.members(machine).to_vec()))
    }
}

/// An input, and the view for the result or `None` to work in place.
type Views<'py> = (Bound<'py, View>, Option<Bound<'py, View>>);

fn operands((input, output): Views<'_>) -> PyResult<Operands> {
    let input = View::tensor(&input)?;
    let Some(output) = output else { return Ok(Operands::in_place(input)) };
    Operands::new(input, View::tensor(&output)?)
        .ok_or_else(|| PyValueError::new_err("the output does not fit the input"))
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

    fn counted(operation: bluefog_core::Operation, per_edge: bool) -> Self {
        if per_edge { operation.per_edge() } else { operation }.into()
    }
}

#[pymethods]
impl Operation {
    #[staticmethod]
    fn neighbor_allreduce(views: Views<'_>, weights: &Weights, per_edge: bool) -> PyResult<Self> {
        Ok(Self::counted(ops::neighbor_allreduce(operands(views)?, weights.0.clone()), per_edge))
    }

    #[staticmethod]
    fn hierarchical_neighbor_allreduce(
        views: Views<'_>,
        weights: &Weights,
        machines: &Machines,
    ) -> PyResult<Self> {
        Ok(ops::hierarchical_neighbor_allreduce(
            operands(views)?,
            weights.0.clone(),
            machines.0.clone(),
        )
        .into())
    }

    #[staticmethod]
    fn neighbor_allgather(
        view: &Bound<'_, View>,
        sources: Vec<Rank>,
        destinations: Vec<Rank>,
        per_edge: bool,
    ) -> PyResult<Self> {
        Ok(Self::counted(
            ops::neighbor_allgather(View::tensor(view)?, sources, destinations),
            per_edge,
        ))
    }

    #[staticmethod]
    fn pair_gossip(views: Views<'_>, peer: Rank, own: f64, weight: f64) -> PyResult<Self> {
        Ok(ops::pair_gossip(operands(views)?, peer, own, weight).into())
    }

    /// Over each machine if `machines` is given.
    #[staticmethod]
    fn allreduce(views: Views<'_>, average: bool, machines: Option<&Machines>) -> PyResult<Self> {
        Ok(match machines {
            Some(machines) => ops::machine_allreduce(operands(views)?, average, machines.0.clone()),
            None => ops::allreduce(operands(views)?, average),
        }
        .into())
    }

    #[staticmethod]
    fn allgather(view: &Bound<'_, View>) -> PyResult<Self> {
        Ok(ops::allgather(View::tensor(view)?).into())
    }

    #[staticmethod]
    fn broadcast(views: Views<'_>, root: Rank) -> PyResult<Self> {
        Ok(ops::broadcast(operands(views)?, root).into())
    }

    #[staticmethod]
    fn barrier() -> Self {
        ops::barrier().into()
    }
}
