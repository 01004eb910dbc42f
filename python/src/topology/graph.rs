//! One round's graph.

use bluefog_topology::graphs::{self, RingDirection};
use bluefog_topology::{self as topology, Edge, Rule};
use numpy::{IntoPyArray, PyArray2};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::convert::{Argument, RankWeights, choice, exception, natural, rank_weights, real};
use super::watched::watched;

const RULES: [(&str, Rule); 3] = [
    ("metropolis", Rule::Metropolis),
    ("max_degree", Rule::MaxDegree),
    ("best_constant", Rule::BestConstant),
];

/// A weighted directed graph on the ranks.
#[pyclass(module = "bluefog._native", frozen)]
pub struct Graph(pub topology::Graph);

fn wrap(graph: topology::Result<topology::Graph>) -> PyResult<Graph> {
    graph.map(Graph).map_err(exception)
}

fn edge(triple: Argument) -> PyResult<Edge> {
    let (sender, receiver, weight): (usize, usize, Bound<'_, PyAny>) = triple.extract()?;
    let weight = real(format_args!("the weight of edge ({sender}, {receiver})"), &weight)?;
    Ok((sender, receiver, weight))
}

fn grid_shape(shape: Argument) -> PyResult<(usize, usize)> {
    let [rows, columns]: [Bound<'_, PyAny>; 2] = shape.extract().map_err(|_: PyErr| {
        PyTypeError::new_err(format!("shape must be a pair (rows, columns), got {shape:?}"))
    })?;
    Ok((natural("shape[0]", &rows)?, natural("shape[1]", &columns)?))
}

#[pymethods]
impl Graph {
    #[staticmethod]
    fn from_edges(size: Argument, edges: Argument) -> PyResult<Self> {
        let edges: Vec<_> = edges.try_iter()?.map(|item| edge(&item?)).collect::<PyResult<_>>()?;
        wrap(topology::Graph::from_edges(natural("size", size)?, edges))
    }

    #[staticmethod]
    fn from_shifts(size: Argument, shifts: Vec<(usize, f64)>) -> PyResult<Self> {
        wrap(topology::Graph::from_shifts(natural("size", size)?, shifts))
    }

    #[staticmethod]
    fn ring(size: Argument, connect_style: Argument) -> PyResult<Self> {
        let direction = match natural("connect_style", connect_style)? {
            0 => RingDirection::Both,
            1 => RingDirection::Left,
            2 => RingDirection::Right,
            other => {
                return Err(PyValueError::new_err(format!(
                    "connect_style must be 0 (both ways), 1 (left) or 2 (right), got {other}"
                )));
            }
        };
        wrap(graphs::ring(natural("size", size)?, direction))
    }

    #[staticmethod]
    fn exponential(size: Argument, base: Argument) -> PyResult<Self> {
        wrap(graphs::exponential(natural("size", size)?, natural("base", base)?))
    }

    #[staticmethod]
    fn symmetric_exponential(size: Argument, base: Argument) -> PyResult<Self> {
        wrap(graphs::symmetric_exponential(natural("size", size)?, natural("base", base)?))
    }

    #[staticmethod]
    fn fully_connected(size: Argument) -> PyResult<Self> {
        wrap(graphs::fully_connected(natural("size", size)?))
    }

    #[staticmethod]
    fn star(size: Argument, center_rank: Argument) -> PyResult<Self> {
        wrap(graphs::star(natural("size", size)?, natural("center_rank", center_rank)?))
    }

    #[staticmethod]
    fn mesh_grid(size: Argument, shape: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        wrap(graphs::mesh_grid(natural("size", size)?, shape.map(grid_shape).transpose()?))
    }

    #[staticmethod]
    fn torus(rows: Argument, columns: Argument) -> PyResult<Self> {
        wrap(graphs::torus(natural("rows", rows)?, natural("columns", columns)?))
    }

    #[staticmethod]
    fn hypercube(size: Argument) -> PyResult<Self> {
        wrap(graphs::hypercube(natural("size", size)?))
    }

    #[staticmethod]
    fn equi_static(
        py: Python<'_>,
        size: Argument,
        shifts: Option<&Bound<'_, PyAny>>,
        seed: Argument,
        directed: bool,
    ) -> PyResult<Self> {
        let (size, seed) = (natural("size", size)?, natural("seed", seed)? as u64);
        let shifts = shifts.map(|shifts| natural("shifts", shifts)).transpose()?;
        let build = if directed { graphs::d_equi_static } else { graphs::u_equi_static };
        wrap(py.detach(|| build(size, shifts, seed)))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    fn with_uniform_weights(&self) -> PyResult<Self> {
        wrap(self.0.with_uniform_weights())
    }

    fn with_rule(&self, py: Python<'_>, rule: Argument) -> PyResult<Self> {
        let rule = choice("weights", rule, &RULES)?;
        watched(py, |watch| self.0.with_rule(rule, watch)).map(Self)
    }

    fn without(&self, lost: Vec<usize>) -> PyResult<Self> {
        wrap(self.0.without(&lost))
    }

    fn weights(&self, rank: Argument) -> PyResult<RankWeights> {
        rank_weights(self.0.weights(natural("rank", rank)?))
    }

    fn edges(&self) -> PyResult<Vec<Edge>> {
        Ok(self.0.edges().map_err(exception)?.collect())
    }

    fn matrix<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f64>>> {
        Ok(py.detach(|| self.0.matrix()).map_err(exception)?.into_pyarray(py))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (class, size) = (py.get_type::<Self>(), self.size());
        match self.0.shifts() {
            Some(shifts) => (class.getattr("from_shifts")?, (size, shifts)).into_pyobject(py),
            None => (class.getattr("from_edges")?, (size, self.edges()?)).into_pyobject(py),
        }
    }
}
