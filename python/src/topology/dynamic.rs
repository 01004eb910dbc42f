//! One rank's peers, round after round.

use bluefog_topology::{self as topology, dynamic};
use pyo3::prelude::*;

use super::convert::{Argument, exception, natural};
use super::graph::Graph;

/// An endless iterator of `(send_ranks, recv_ranks)`.
#[pyclass(module = "bluefog._native")]
pub struct PeerRounds(dynamic::PeerRounds);

fn wrap(rounds: topology::Result<dynamic::PeerRounds>) -> PyResult<PeerRounds> {
    rounds.map(PeerRounds).map_err(exception)
}

fn layout(world_size: Argument, local_size: Argument, self_rank: Argument) -> PyResult<[usize; 3]> {
    Ok([
        natural("world_size", world_size)?,
        natural("local_size", local_size)?,
        natural("self_rank", self_rank)?,
    ])
}

#[pymethods]
impl PeerRounds {
    #[staticmethod]
    fn one_peer(graph: &Graph, self_rank: Argument) -> PyResult<Self> {
        wrap(dynamic::one_peer(&graph.0, natural("self_rank", self_rank)?))
    }

    #[staticmethod]
    fn exponential_machines(
        world_size: Argument,
        local_size: Argument,
        self_rank: Argument,
        local_rank: Argument,
    ) -> PyResult<Self> {
        let [world, local, rank] = layout(world_size, local_size, self_rank)?;
        wrap(dynamic::exponential_machines(world, local, rank, natural("local_rank", local_rank)?))
    }

    #[staticmethod]
    fn inner_outer_ring(
        world_size: Argument,
        local_size: Argument,
        self_rank: Argument,
    ) -> PyResult<Self> {
        let [world, local, rank] = layout(world_size, local_size, self_rank)?;
        wrap(dynamic::inner_outer_ring(world, local, rank))
    }

    #[staticmethod]
    fn inner_outer_exponential(
        world_size: Argument,
        local_size: Argument,
        self_rank: Argument,
    ) -> PyResult<Self> {
        let [world, local, rank] = layout(world_size, local_size, self_rank)?;
        wrap(dynamic::inner_outer_exponential(world, local, rank))
    }

    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self) -> Option<(Vec<usize>, Vec<usize>)> {
        self.0.next().map(|peers| (peers.send, peers.receive))
    }
}
