//! Gossip: the weighted sum of a rank's tensor and its in-neighbours'.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use bluefog_tensor::{Alias, Region};
use smallvec::{SmallVec, smallvec};

use super::operands::{FLOAT_HINT, Operands, check_float};
use crate::exchange::{Dropped, Exchange, Next, Sum};
use crate::{Call, Fault, Kind, Operation, Rank};

/// One rank's edges in one round. Its result is
/// `own * x + sum over j of sources[j] * (j's destinations)[this rank] * x_j`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    /// The weight of its own tensor.
    pub own: f64,
    /// The ranks that it receives from.
    pub sources: SmallVec<[(Rank, f64); 2]>,
    /// The ranks that it sends to.
    pub destinations: SmallVec<[(Rank, f64); 2]>,
    /// Ranks that may send to it, but whose tensors it leaves out.
    pub declined: Vec<Rank>,
}

pub(super) fn check_weight(
    call: &Call,
    weight: f64,
    what: impl Fn() -> String,
) -> Result<(), Fault> {
    match weight.is_finite() {
        true => Ok(()),
        false => Err(call.reject(format!("{} is {weight}; weights must be finite", what()))),
    }
}

/// What the numbers in [`Weights`] refer to.
pub(super) struct Nodes<'a> {
    /// "rank" or "machine".
    pub noun: &'a str,
    pub count: usize,
    pub own: usize,
}

impl Nodes<'_> {
    pub fn ranks(call: &Call) -> Self {
        Self { noun: "rank", count: call.size(), own: call.rank() }
    }

    /// Checks one side of a node's edges. `role` is "source" or "destination".
    pub fn check_side(&self, call: &Call, role: &str, side: &[(usize, f64)]) -> Result<(), Fault> {
        let mut nodes: SmallVec<[usize; 8]> = side.iter().map(|edge| edge.0).collect();
        nodes.sort_unstable();
        let noun = self.noun;
        if let Some(pair) = nodes.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(call.reject(format!("{role} {noun} {} is listed twice", pair[0])));
        }
        if let Some(&last) = nodes.last().filter(|&&last| last >= self.count) {
            call.check_index(&format!("{role} {noun}"), last, self.count)?;
        }
        side.iter().try_for_each(|&(node, weight)| {
            check_weight(call, weight, || format!("the weight of {role} {noun} {node}"))
        })
    }
}

impl Weights {
    /// The sources and the destinations.
    pub(super) fn ends(&self) -> [SmallVec<[Rank; 2]>; 2] {
        [&self.sources, &self.destinations].map(|side| side.iter().map(|edge| edge.0).collect())
    }

    /// Checks everything, and gives the own weight with any edge to oneself folded in.
    pub(super) fn checked_own(&self, call: &Call, nodes: &Nodes<'_>) -> Result<f64, Fault> {
        check_weight(call, self.own, || "self_weight".into())?;
        nodes.check_side(call, "source", &self.sources)?;
        nodes.check_side(call, "destination", &self.destinations)?;
        self.declined
            .iter()
            .try_for_each(|&node| call.check_index("declined neighbour", node, nodes.count))?;
        let to_self =
            |side: &[(Rank, f64)]| side.iter().find(|edge| edge.0 == nodes.own).map(|edge| edge.1);
        let (sender, receiver) = (call.context().rank, call.context().rank);
        match (to_self(&self.destinations), to_self(&self.sources)) {
            (None, None) => Ok(self.own),
            (Some(scale), Some(weight)) => Ok(self.own + scale * weight),
            (Some(_), None) => Err(Fault::NotReceived { sender, receiver }),
            (None, Some(_)) => Err(Fault::NotSent { sender, receiver }),
        }
    }

    /// The round as an exchange. `peer_of` gives the rank behind a node, or `None` for one's own.
    pub(super) fn exchange(&self, sum: Sum, peer_of: impl Fn(usize) -> Option<Rank>) -> Exchange {
        let input = sum.own.share();
        let mut exchange = Exchange::summing(sum).tolerating_absence();
        let peers = |&(node, weight): &(usize, f64)| Some((peer_of(node)?, weight));
        for (peer, scale) in self.destinations.iter().filter_map(peers) {
            exchange.send_scaled(peer, input.share(), scale);
        }
        for (peer, weight) in self.sources.iter().filter_map(peers) {
            exchange.add(peer, weight);
        }
        for peer in self.declined.iter().filter_map(|&node| peer_of(node)) {
            exchange.decline(peer);
        }
        exchange
    }

    /// Runs the round without summing: it sends `data`, and copies the source with each index to its
    /// `target`, or declines it if there is none. Gives the sources that have dropped out.
    ///
    /// Unless `next` is the default, a GPU's transfer that fails leaves `data` in the target.
    pub(super) async fn copy_round(
        &self,
        call: &Call,
        data: &Region,
        target: impl Fn(usize) -> Option<Region>,
        next: Next,
    ) -> Result<Dropped, Fault> {
        let ([sources, destinations], is_peer) = (self.ends(), |rank: &Rank| *rank != call.rank());
        let mut exchange = Exchange { next, ..Exchange::default() }.tolerating_absence();
        destinations.into_iter().filter(is_peer).for_each(|peer| exchange.send(peer, data.share()));
        self.declined.iter().copied().filter(is_peer).for_each(|peer| exchange.decline(peer));
        for (index, &peer) in sources.iter().enumerate().filter(|it| is_peer(it.1)) {
            match target(index) {
                Some(target) => exchange.receive(peer, target),
                None => exchange.decline(peer),
            }
            if next != Next::Anything && data.device().is_some() {
                exchange.substitutes.push((peer, data.share()));
            }
        }
        match call.exchange(exchange).await {
            Err(Fault::Absent { .. }) if call.is_queued() => Ok(Dropped::new()),
            // The loss has ended the GPUs' connection, and with it all edges.
            Err(Fault::Absent { .. }) => Ok(sources.into_iter().filter(is_peer).collect()),
            dropped => dropped,
        }
    }
}

/// Mixes this rank's tensor with its neighbours'. After a mismatch, a tensor that was to be mixed
/// in place is unchanged. The weight of an absent source goes to the own tensor.
pub fn neighbor_allreduce(operands: Operands, weights: Weights) -> Operation {
    gossip(Kind::NeighborAllreduce, operands, weights)
}

/// `own` times this rank's tensor plus `weight` times that of `peer`. Only the two ranks call it.
pub fn pair_gossip(operands: Operands, peer: Rank, own: f64, weight: f64) -> Operation {
    let (sources, destinations) = (smallvec![(peer, weight)], smallvec![(peer, 1.0)]);
    gossip(Kind::PairGossip, operands, Weights { own, sources, destinations, declined: Vec::new() })
        .per_edge()
}

fn gossip(kind: Kind, operands: Operands, weights: Weights) -> Operation {
    let edges = weights.ends();
    Operation::new(operands.signature(kind), |call| async move {
        let Operands { input, output } = operands;
        check_float(&call, &input, FLOAT_HINT)?;
        let (own_weight, rank) = (weights.checked_own(&call, &Nodes::ranks(&call))?, call.rank());
        let (dtype, own) = (input.dtype(), input.region().share());
        let sum = Sum { dtype, own, own_weight, output: output.region().share() };
        let exchange = weights.exchange(sum, |peer| (peer != rank).then_some(peer));
        match call.exchange(Exchange { next: Next::Nothing, ..exchange }).await {
            Err(Fault::Absent { .. }) if call.is_queued() => {}
            // The loss has ended the GPUs' connection, and with it all edges.
            Err(Fault::Absent { .. }) => call.copy(output.region(), input.region()).await?,
            result => drop(result?),
        }
        Ok(Some(output))
    })
    .on_edges(edges)
}
