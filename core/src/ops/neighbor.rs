//! Gossip: the weighted sum of a rank's tensor and its in-neighbours'.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use smallvec::SmallVec;

use super::{Operands, check_float};
use crate::engine::{Call, Exchange, Sum};
use crate::{Fault, Kind, Operation, Rank};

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

fn check_weight(call: &Call, weight: f64, what: impl Fn() -> String) -> Result<(), Fault> {
    match weight.is_finite() {
        true => Ok(()),
        false => Err(call.refuse(format!("{} is {weight}; weights must be finite", what()))),
    }
}

/// Checks one side of a rank's edges. `role` is "source" or "destination".
pub(super) fn check_side(call: &Call, role: &str, side: &[(Rank, f64)]) -> Result<(), Fault> {
    let mut ranks: SmallVec<[Rank; 8]> = side.iter().map(|edge| edge.0).collect();
    ranks.sort_unstable();
    if let Some(pair) = ranks.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(call.refuse(format!("{role} {} is listed twice", pair[0])));
    }
    side.iter().try_for_each(|&(rank, weight)| {
        call.check_rank(role, rank)?;
        check_weight(call, weight, || format!("the weight of {role} {rank}"))
    })
}

impl Weights {
    /// Checks everything, and gives the own weight with any edge to oneself folded in.
    fn checked_own(&self, call: &Call) -> Result<f64, Fault> {
        check_weight(call, self.own, || "self_weight".into())?;
        check_side(call, "source rank", &self.sources)?;
        check_side(call, "destination rank", &self.destinations)?;
        self.declined.iter().try_for_each(|&rank| call.check_rank("declined rank", rank))?;
        let rank = call.rank();
        let to_self =
            |side: &[(Rank, f64)]| side.iter().find(|edge| edge.0 == rank).map(|edge| edge.1);
        match (to_self(&self.destinations), to_self(&self.sources)) {
            (None, None) => Ok(self.own),
            (Some(scale), Some(weight)) => Ok(self.own + scale * weight),
            (Some(_), None) => Err(Fault::NotReceived { sender: rank, receiver: rank }),
            (None, Some(_)) => Err(Fault::NotSent { sender: rank, receiver: rank }),
        }
    }
}

/// Mixes this rank's tensor with its neighbours'. After a mismatch, a tensor that was to be mixed
/// in place is unchanged.
pub fn neighbor_allreduce(operands: Operands, weights: Weights) -> Operation {
    Operation::new(operands.signature(Kind::NeighborAllreduce), |call| async move {
        let Operands { input, output } = operands;
        check_float(&call, &input, "convert it to a floating-point dtype")?;
        let (own_weight, rank) = (weights.checked_own(&call)?, call.rank());
        let sum = Sum {
            dtype: input.dtype,
            own: input.region.share(),
            own_weight,
            output: output.region.share(),
        };
        let mut exchange = Exchange::summing(sum);
        for &(peer, scale) in weights.destinations.iter().filter(|edge| edge.0 != rank) {
            exchange.send_scaled(peer, input.region.share(), scale);
        }
        for &(peer, weight) in weights.sources.iter().filter(|edge| edge.0 != rank) {
            exchange.add(peer, weight);
        }
        for &peer in weights.declined.iter().filter(|&&peer| peer != rank) {
            exchange.decline(peer);
        }
        call.exchange(exchange).await?;
        Ok(Some(output))
    })
}
