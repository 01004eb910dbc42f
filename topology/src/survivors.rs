//! Graphs and schedules from which some ranks have been lost.

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use crate::limits::check_rank;
use crate::{Edge, Graph, Result, Schedule};

impl Graph {
    /// The graph in which each lost rank is alone, and its sources send straight to its
    /// destinations, sharing the weight that those gave it.
    ///
    /// This is the stochastic complement. It keeps every other edge, each receiver's total weight,
    /// every path between survivors, and the mean if the graph did.
    ///
    /// ```
    /// # use bluefog_topology::Graph;
    /// let ring = Graph::from_shifts(4, [(0, 0.5), (1, 0.5)])?;
    /// assert_eq!(ring.without(&[1])?.weights(2)?.sources, [(0, 0.5)]);
    /// # Ok::<(), bluefog_topology::Error>(())
    /// ```
    pub fn without(&self, lost: &[usize]) -> Result<Self> {
        if lost.is_empty() {
            return Ok(self.clone());
        }
        let mut rows = vec![BTreeMap::new(); self.size()];
        for (sender, receiver, weight) in self.edges()? {
            rows[receiver].insert(sender, weight);
        }
        for &gone in lost {
            check_rank(gone, self.size())?;
            let mut sources = std::mem::take(&mut rows[gone]);
            sources.remove(&gone);
            let total: f64 = sources.values().sum();
            for (receiver, row) in rows.iter_mut().enumerate() {
                let Some(weight) = row.remove(&gone) else { continue };
                if total > 0.0 {
                    for (&source, share) in &sources {
                        *row.entry(source).or_default() += weight * (share / total);
                    }
                } else {
                    *row.entry(receiver).or_default() += weight;
                }
            }
            rows[gone].insert(gone, 1.0);
        }
        let edges_into = |(receiver, row): (usize, BTreeMap<usize, f64>)| {
            row.into_iter().map(move |(sender, weight)| (sender, receiver, weight))
        };
        Self::from_edges(self.size(), rows.into_iter().enumerate().flat_map(edges_into))
    }
}

impl Schedule {
    /// Each round [`without`](Graph::without) the lost ranks. If that would split the survivors, as
    /// it can when ranks meet in pairs, it is the mean of all rounds without them, as a static graph.
    pub fn without(&self, lost: &[usize]) -> Result<Self> {
        if lost.is_empty() {
            return Ok(self.clone());
        }
        let rounds = (0..self.period() as u64).map(|t| self.round(t).without(lost));
        let by_round = Self::new(rounds.collect::<Result<_>>()?)?;
        let at_once = self.mean()?.without(lost)?;
        let is_as_connected = parts(&by_round.mean()?)? <= parts(&at_once)?;
        Ok(if is_as_connected { by_round } else { at_once.into() })
    }

    fn mean(&self) -> Result<Graph> {
        let mut edges: Vec<Edge> = Vec::new();
        for t in 0..self.period() as u64 {
            let share = |(from, to, weight): Edge| (from, to, weight / self.period() as f64);
            edges.extend(self.round(t).edges()?.map(share));
        }
        Graph::from_edges(self.size(), edges)
    }
}

/// The number of strongly connected components.
fn parts(graph: &Graph) -> Result<usize> {
    let used = graph.edges()?.filter(|&(from, to, weight)| weight != 0.0 || from == to);
    let ends = used.map(|(from, to, _)| (from as u32, to as u32));
    Ok(kosaraju_scc(&DiGraph::<(), ()>::from_edges(ends)).len())
}
