//! Graphs and schedules from which some ranks have been lost.

use std::collections::BTreeMap;

use petgraph::Direction::{Incoming, Outgoing};

use crate::base_k::BaseK;
use crate::error::check_rank;
use crate::members::Members;
use crate::plan::Plan;
use crate::properties::parts;
use crate::{Edge, Graph, Result, Rounds, Schedule};

impl Graph {
    /// The graph in which each lost rank is alone, and its sources send straight to its
    /// destinations, sharing the weight that those gave it.
    ///
    /// This is the stochastic complement. It keeps every other edge, every path between survivors,
    /// and symmetry. Rows that sum to 1 still do, and so do columns.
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
        // What follows keeps the sums of the rows, so push-sum's weights go through it transposed.
        let transposed = self.sums_to_one(Outgoing) && !self.sums_to_one(Incoming);
        let turn = |(a, b, weight): Edge| if transposed { (b, a, weight) } else { (a, b, weight) };
        let mut rows = vec![BTreeMap::new(); self.size()];
        for (sender, receiver, weight) in self.edges()?.map(turn) {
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
        Self::from_edges(self.size(), rows.into_iter().enumerate().flat_map(edges_into).map(turn))
    }
}

impl Schedule {
    /// The schedule in which each lost rank is alone, and the survivors still reach their mean.
    ///
    /// A random schedule is built anew on the survivors. So is any of several rounds that equals a
    /// [`base_k`](crate::schedules::base_k), with its degree as `k`. Any other plays each round
    /// [`without`](Graph::without) the lost ranks. If that would split the survivors, as it can
    /// when ranks meet in pairs, it is the mean of all rounds without them, as a static graph.
    pub fn without(&self, lost: &[usize]) -> Result<Self> {
        let graphs = match self.rounds() {
            _ if lost.is_empty() => return Ok(self.clone()),
            Rounds::Periodic(graphs) => graphs,
            Rounds::Random(random) => {
                let lost = [random.lost(), lost].concat();
                return Self::random(random.family, self.size(), random.seed, &lost);
            }
        };
        let degree = self.degree();
        if let Some(members) = base_k_members(graphs, degree) {
            let survivors = members.without(lost)?;
            return BaseK::new(survivors.count().max(1), degree).schedule(&survivors);
        }
        let by_round =
            graphs.iter().map(|graph| graph.without(lost)).collect::<Result<Vec<_>>>()?;
        let at_once = vec![mean(graphs)?.without(lost)?];
        Self::new(if parts(&by_round) <= parts(&at_once) { by_round } else { at_once })
    }
}

/// The ranks on which these rounds are `base_k`, if they are. Going by the rounds, and not by how
/// they were built, keeps equal schedules equal after a loss.
fn base_k_members(graphs: &[Graph], k: usize) -> Option<Members> {
    let size = graphs[0].size();
    if graphs.len() == 1 || graphs.iter().all(|graph| graph.shifts().is_some()) {
        return None;
    }
    let is_alone = |&rank: &usize| graphs.iter().all(|g| g.adjacent(rank, Incoming).len() == 1);
    let members = Members::new(size, &(0..size).filter(is_alone).collect::<Vec<_>>()).ok()?;
    let plan = BaseK::new(members.count().max(1), k);
    let is_same = |(t, graph)| plan.round(&members, t).as_ref() == Ok(graph);
    (plan.length() == graphs.len() && graphs.iter().enumerate().all(is_same)).then_some(members)
}

fn mean(graphs: &[Graph]) -> Result<Graph> {
    let mut edges: Vec<Edge> = Vec::new();
    for graph in graphs {
        let share = |(from, to, weight): Edge| (from, to, weight / graphs.len() as f64);
        edges.extend(graph.edges()?.map(share));
    }
    Graph::from_edges(graphs[0].size(), edges)
}
