//! Gossip between machines: the mean inside each, one exchange between their lowest ranks, and a
//! broadcast inside each. One tensor crosses each edge between machines, whatever their sizes.

use std::sync::Arc;

use super::allreduce::reduce;
use super::broadcast::spread;
use super::group::Group;
use super::neighbor::Nodes;
use super::{FLOAT_HINT, Operands, Weights, check_float};
use crate::engine::{Exchange, Sum};
use crate::{Kind, Machines, Operation};

/// Mixes the machines' means. The weights name machines, and those of a machine's lowest rank count.
pub fn hierarchical_neighbor_allreduce(
    operands: Operands,
    weights: Weights,
    machines: Arc<Machines>,
) -> Operation {
    Operation::new(operands.signature(Kind::HierarchicalNeighborAllreduce), |call| async move {
        check_float(&call, &operands.input, FLOAT_HINT)?;
        let (group, own) = (Group::machine(&call, &machines)?, machines.machine_of(call.rank()));
        let own_weight =
            weights.checked_own(&call, &Nodes { noun: "machine", count: machines.count(), own })?;
        reduce(&call, &group, &operands, true).await?;
        let (dtype, mean) = (operands.output.dtype, &operands.output.region);
        let mut exchange = Exchange::default();
        if group.index == 0 {
            let sum = Sum { dtype, own: mean.share(), own_weight, output: mean.share() };
            exchange = weights
                .exchange(sum, |machine| (machine != own).then(|| machines.members(machine)[0]));
        }
        call.exchange(exchange.beginning_phase(1)).await?;
        spread(&call, &group, 0, mean, mean).await?;
        Ok(Some(operands.output))
    })
}
