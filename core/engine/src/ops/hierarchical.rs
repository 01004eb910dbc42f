//! Gossip between machines: the mean inside each, one exchange between their lowest ranks, and a
//! broadcast inside each. One tensor crosses each edge between machines, whatever their sizes.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bluefog_membership::{Machines, Rank, Scope};
use bluefog_tensor::Alias;
use rustc_hash::FxBuildHasher;

use super::allreduce::reduce;
use super::broadcast::spread;
use super::collective::collective;
use super::neighbor::{Nodes, Weights};
use super::operands::{FLOAT_HINT, Operands, check_float};
use crate::exchange::{Exchange, Sum};
use crate::{Call, Group, Kind, Operation};

/// Mixes the machines' means. The weights name machines, and those of a machine's lowest rank count.
pub fn hierarchical_neighbor_allreduce(
    operands: Operands,
    weights: Weights,
    machines: Arc<Machines>,
) -> Operation {
    let scope = Scope::Machine(machines.clone());
    Operation::new(operands.signature(Kind::HierarchicalNeighborAllreduce), |call| async move {
        check_float(&call, &operands.input, FLOAT_HINT)?;
        let copy = operands.for_attempts(&call).await?;
        let (call, kept) = (&call, copy.as_deref().unwrap_or(&operands));
        let (weights, machines, has_gossiped) = (&weights, &*machines, &AtomicBool::new(false));
        let attempt = |group: Group| async move {
            let own = machines.machine_of(call.rank());
            let nodes = Nodes { noun: "machine", count: machines.count(), own };
            let own_weight = weights.checked_own(call, &nodes)?;
            reduce(call, &group, kept, true).await?;
            let (dtype, mean) = (kept.output.dtype(), kept.output.region());
            let (absent, mut exchange) =
                (all_absent(call, machines, &group), Exchange::default().tolerating_absence());
            // A machine that starts again after its gossip does without it.
            let skips = has_gossiped.swap(true, Ordering::Relaxed);
            if group.index == 0 && !skips {
                let sum = Sum { dtype, own: mean.share(), own_weight, output: mean.share() };
                exchange = weights.exchange(sum, |machine| {
                    let members = machines.members(machine);
                    let leader = members.iter().find(|rank| !absent.contains(rank));
                    (machine != own).then(|| *leader.unwrap_or(&members[0]))
                });
            }
            // Machines that have heard of different absences may differ about who leads.
            let news = (&absent, skips, call.stamp());
            let stamp = if absent.is_empty() { 0 } else { FxBuildHasher.hash_one(news) };
            call.exchange(Exchange { stamp: Some(stamp), phase: 1, ..exchange }).await?;
            spread(call, &group, 0, mean, mean).await
        };
        collective(call, attempt).await?;
        Ok(Some(operands.output))
    })
    .collective(scope)
}

/// Of this machine in this attempt, and of the others as far as is known.
fn all_absent(call: &Call, machines: &Machines, group: &Group) -> BTreeSet<Rank> {
    let own = machines.machine_of(call.rank());
    let membership = call.context().membership();
    let known =
        membership.view().lost().iter().copied().chain(membership.draining().map(|(rank, _)| rank));
    let near = machines.members(own).iter().copied().filter(|&rank| group.index_of(rank).is_none());
    let known = known.filter_map(|rank| call.in_call(rank));
    known.filter(|&rank| machines.machine_of(rank) != own).chain(near).collect()
}
