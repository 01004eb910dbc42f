//! One round of mixing: a weighted directed graph on the ranks.

use std::sync::Arc;

use either::Either;
use ndarray::Array2;
use petgraph::Direction::{self, Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use crate::error::{Error, Result, check_edges, check_rank, check_size};
use crate::limits::MAX_MATRIX_SIZE;

/// `(sender, receiver, weight)`: the receiver multiplies the sender's value by the weight.
pub type Edge = (usize, usize, f64);

/// One rank's part in one round. Both lists ascend by rank and leave out the rank itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    /// What the rank multiplies its own value by.
    pub self_weight: f64,
    /// The ranks that it receives from, and what it multiplies their values by.
    pub sources: Vec<(usize, f64)>,
    /// The ranks that it sends to, and what they multiply its value by.
    pub destinations: Vec<(usize, f64)>,
}

/// A directed graph on ranks `0..size` with finite weights and a self loop on every rank.
///
/// A circulant graph, in which every rank has the same weights at the same distances, is kept as
/// those distances however it was built, so its memory follows its degree. Clones are cheap.
/// An edge of weight 0 is still an edge.
#[derive(Clone, Debug)]
pub struct Graph {
    size: usize,
    storage: Storage,
}

/// Both forms are canonical (sorted, merged, circulant whenever possible), so equal graphs have
/// equal storage.
#[derive(Clone, Debug)]
enum Storage {
    Shifts(Arc<[(usize, f64)]>),
    Edges(Arc<DiGraph<(), f64>>),
}

impl Graph {
    /// The graph in which, for each `(shift, weight)`, every rank `i` sends to `i + shift`.
    ///
    /// Shifts wrap around, the weights of equal ones add up, and shift 0 is the self loop.
    ///
    /// ```
    /// # use bluefog_topology::Graph;
    /// let graph = Graph::from_shifts(4, [(0, 0.75), (1, 0.25)])?;
    /// assert_eq!(graph.weights(0)?.sources, [(3, 0.25)]);
    /// # Ok::<(), bluefog_topology::Error>(())
    /// ```
    pub fn from_shifts(
        size: usize,
        shifts: impl IntoIterator<Item = (usize, f64)>,
    ) -> Result<Self> {
        check_size(size)?;
        let from_rank_zero = shifts.into_iter().map(|(shift, weight)| (0, shift % size, weight));
        let edges = merge(from_rank_zero.chain([(0, 0, 0.0)]).collect())?;
        Ok(Self { size, storage: Storage::shifts(&edges) })
    }

    /// The graph with these edges, in any order.
    ///
    /// The weights of repeated edges add up, and a missing self loop has weight 0.
    pub fn from_edges(size: usize, edges: impl IntoIterator<Item = Edge>) -> Result<Self> {
        check_size(size)?;
        check_edges(size, size)?;
        let self_loops = (0..size).map(|rank| (rank, rank, 0.0));
        let edges = merge(edges.into_iter().chain(self_loops).collect())?;
        check_edges(size, edges.len())?;
        for &(sender, receiver, _) in &edges {
            check_rank(sender.max(receiver), size)?;
        }
        let storage = match circulant_row(size, &edges) {
            Some(row) => Storage::shifts(row),
            None => Storage::edges(&edges),
        };
        Ok(Self { size, storage })
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ascending `(shift, weight)` pairs of [`Graph::from_shifts`], if the graph is circulant.
    pub fn shifts(&self) -> Option<&[(usize, f64)]> {
        match &self.storage {
            Storage::Shifts(shifts) => Some(shifts),
            Storage::Edges(_) => None,
        }
    }

    /// One rank's neighbours and weights, at a cost that follows its degree.
    pub fn weights(&self, rank: usize) -> Result<Weights> {
        check_rank(rank, self.size)?;
        let mut sources = self.adjacent(rank, Incoming);
        let mut destinations = self.adjacent(rank, Outgoing);
        let own = sources.partition_point(|&(source, _)| source < rank);
        let (_, self_weight) = sources.remove(own);
        destinations.retain(|&(destination, _)| destination != rank);
        Ok(Weights { self_weight, sources, destinations })
    }

    /// Every edge, self loops included, ordered by sender and then by receiver.
    pub fn edges(&self) -> Result<impl Iterator<Item = Edge> + '_> {
        if let Some(shifts) = self.shifts() {
            check_edges(self.size, self.size * shifts.len())?;
        }
        Ok((0..self.size).flat_map(|sender| {
            let receivers = self.adjacent(sender, Outgoing).into_iter();
            receivers.map(move |(receiver, weight)| (sender, receiver, weight))
        }))
    }

    /// What equality compares, in a canonical order: rank 0's edges if circulant, or else all.
    pub(crate) fn stored_edges(&self) -> impl Iterator<Item = Edge> + '_ {
        match &self.storage {
            Storage::Shifts(shifts) => Either::Left(shifts.iter().map(|&(to, w)| (0, to, w))),
            Storage::Edges(graph) => Either::Right(graph.edge_references().map(facts)),
        }
    }

    /// Calls `visit` on each edge until it fails. Unlike `edges`, this neither sorts nor allocates.
    #[inline]
    pub(crate) fn visit_edges<E>(
        &self,
        mut visit: impl FnMut(Edge) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let size = self.size;
        match &self.storage {
            Storage::Shifts(shifts) => shifts.iter().try_for_each(|&(shift, weight)| {
                let wrap = |to| if to < size { to } else { to - size };
                (0..size).try_for_each(|from| visit((from, wrap(from + shift), weight)))
            }),
            Storage::Edges(graph) => graph.edge_references().map(facts).try_for_each(visit),
        }
    }

    /// The dense mixing matrix, in which the row is the receiver.
    pub fn matrix(&self) -> Result<Array2<f64>> {
        let size = self.size;
        let mut entries = Vec::new();
        if size > MAX_MATRIX_SIZE || entries.try_reserve_exact(size * size).is_err() {
            return Err(Error::MatrixTooLarge(size));
        }
        entries.resize(size * size, 0.0);
        for (receiver, row) in entries.chunks_mut(size).enumerate() {
            for (sender, weight) in self.adjacent(receiver, Incoming) {
                row[sender] = weight;
            }
        }
        Ok(Array2::from_shape_vec((size, size), entries).expect("there are size * size entries"))
    }

    /// The same edges, with each rank taking the plain mean of itself and its in-neighbours.
    ///
    /// ```
    /// # use bluefog_topology::graphs;
    /// let leaf = graphs::star(4, 0)?.with_uniform_weights()?.weights(3)?;
    /// assert_eq!((leaf.self_weight, leaf.sources), (0.5, vec![(0, 0.5)]));
    /// # Ok::<(), bluefog_topology::Error>(())
    /// ```
    pub fn with_uniform_weights(&self) -> Result<Self> {
        if let Some(shifts) = self.shifts() {
            return Self::uniform_shifts(self.size, shifts.iter().map(|&(shift, _)| shift));
        }
        let edges = (0..self.size).flat_map(|receiver| {
            let senders = self.adjacent(receiver, Incoming);
            let weight = 1.0 / senders.len() as f64;
            senders.into_iter().map(move |(sender, _)| (sender, receiver, weight))
        });
        Self::from_edges(self.size, edges)
    }

    /// Equal weights on the self loop and on each distinct shift.
    pub(crate) fn uniform_shifts(
        size: usize,
        shifts: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        let unweighted = Self::from_shifts(size, shifts.into_iter().map(|shift| (shift, 0.0)))?;
        let distinct = unweighted.adjacent(0, Outgoing);
        let weight = 1.0 / distinct.len() as f64;
        Self::from_shifts(size, distinct.into_iter().map(|(shift, _)| (shift, weight)))
    }

    /// The other end and the weight of each edge into or out of `rank`, ascending, self included.
    pub(crate) fn adjacent(&self, rank: usize, direction: Direction) -> Vec<(usize, f64)> {
        let size = self.size;
        let mut ends: Vec<_> = match &self.storage {
            Storage::Shifts(shifts) => shifts
                .iter()
                .map(|&(shift, weight)| match direction {
                    Outgoing => ((rank + shift) % size, weight),
                    Incoming => ((rank + size - shift) % size, weight),
                })
                .collect(),
            Storage::Edges(graph) => graph
                .edges_directed(NodeIndex::new(rank), direction)
                .map(|edge| match direction {
                    Outgoing => (edge.target().index(), *edge.weight()),
                    Incoming => (edge.source().index(), *edge.weight()),
                })
                .collect(),
        };
        ends.sort_by_key(|&(end, _)| end);
        ends
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        self.size == other.size && self.stored_edges().eq(other.stored_edges())
    }
}

#[inline]
fn facts(edge: petgraph::graph::EdgeReference<'_, f64>) -> Edge {
    (edge.source().index(), edge.target().index(), *edge.weight())
}

impl Storage {
    fn shifts(from_rank_zero: &[Edge]) -> Self {
        Self::Shifts(from_rank_zero.iter().map(|&(_, shift, weight)| (shift, weight)).collect())
    }

    fn edges(edges: &[Edge]) -> Self {
        let edges = edges.iter().map(|&(sender, receiver, weight)| {
            (NodeIndex::new(sender), NodeIndex::new(receiver), weight)
        });
        Self::Edges(Arc::new(DiGraph::from_edges(edges)))
    }
}

/// Sorts the edges, adds up repeated ones, and rejects weights that are not finite.
fn merge(mut edges: Vec<Edge>) -> Result<Vec<Edge>> {
    edges.sort_by_key(|&(sender, receiver, _)| (sender, receiver));
    edges.dedup_by(|next, kept| {
        let repeated = (next.0, next.1) == (kept.0, kept.1);
        if repeated {
            kept.2 += next.2;
        }
        repeated
    });
    match edges.iter().find(|(_, _, weight)| !weight.is_finite()) {
        Some(&(sender, receiver, weight)) => Err(Error::Weight { sender, receiver, weight }),
        None => Ok(edges),
    }
}

/// Rank 0's edges, if every rank's are a rotation of them. `edges` must be merged.
fn circulant_row(size: usize, edges: &[Edge]) -> Option<&[Edge]> {
    let row = &edges[..edges.partition_point(|&(sender, _, _)| sender == 0)];
    let is_rotated = |&(sender, receiver, weight): &Edge| {
        let shift = (receiver + size - sender) % size;
        let found = row.binary_search_by_key(&shift, |&(_, receiver, _)| receiver);
        found.is_ok_and(|index| row[index].2 == weight)
    };
    (edges.len() == size * row.len() && edges.iter().all(is_rotated)).then_some(row)
}
