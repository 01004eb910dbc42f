//! Gossip between machines: the mean inside each, mixed with the means of its neighbours. One
//! tensor's bytes cross each edge between machines, whatever their sizes.
//!
//! Either a machine's lowest rank carries all those bytes, or each rank a *shard* of them.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bluefog_membership::{Machines, Rank, Scope};
use bluefog_tensor::{Alias, DType, Region};
use rustc_hash::FxBuildHasher;

use super::allreduce::reduce;
use super::broadcast::spread;
use super::collective::{collective, survives};
use super::group::shard;
use super::header_allgather::header_allgather;
use super::neighbor::{Nodes, Weights};
use super::operands::{FLOAT_HINT, Operands, check_float};
use crate::exchange::{Exchange, Next, Sum};
use crate::{Call, Fault, Group, Kind, Operation};

/// Mixes the machines' means. The weights name machines, and those of a machine's lowest rank count.
pub fn hierarchical_neighbor_allreduce(
    operands: Operands,
    weights: Weights,
    machines: Arc<Machines>,
) -> Operation {
    hierarchical(operands, weights, machines, false)
}

/// The same in shards, as many as the smallest machine has ranks. Each rank uses its own weights.
///
/// A larger machine takes from its neighbours in proportion less, so that weights which keep the
/// mean over machines keep the mean over ranks.
pub fn sharded_neighbor_allreduce(
    operands: Operands,
    weights: Weights,
    machines: Arc<Machines>,
) -> Operation {
    hierarchical(operands, weights, machines, true)
}

fn hierarchical(
    operands: Operands,
    weights: Weights,
    machines: Arc<Machines>,
    sharded: bool,
) -> Operation {
    let scope = Scope::Machine(machines.clone());
    let signature = operands.signature(Kind::HierarchicalNeighborAllreduce { sharded });
    Operation::new(signature, |call| async move {
        check_float(&call, &operands.input, FLOAT_HINT)?;
        let copy = operands.for_attempts(&call).await?;
        let (call, kept) = (&call, copy.as_deref().unwrap_or(&operands));
        let (weights, machines, has_gossiped) = (&weights, &*machines, &AtomicBool::new(false));
        let attempt = |group: Group| async move {
            let own = machines.machine_of(call.rank());
            let nodes = Nodes { noun: "machine", count: machines.count(), own };
            let own_weight = weights.checked_own(call, &nodes)?;
            let attempt = Attempt { call, group, machines, weights, own_weight, has_gossiped };
            match sharded {
                true => attempt.by_shards(kept).await,
                false => attempt.by_leader(kept).await,
            }
        };
        collective(call, attempt).await?;
        Ok(Some(operands.output))
    })
    .collective(scope)
}

struct Attempt<'a> {
    call: &'a Call,
    /// This machine's ranks.
    group: Group,
    machines: &'a Machines,
    weights: &'a Weights,
    /// With any edge to this machine itself.
    own_weight: f64,
    /// A machine that starts again after its gossip does without it.
    has_gossiped: &'a AtomicBool,
}

impl Attempt<'_> {
    async fn by_leader(&self, operands: &Operands) -> Result<(), Fault> {
        let (call, group, (dtype, _, mean)) = (self.call, &self.group, operands.parts());
        reduce(call, group, operands, true, false).await?;
        let carried = (group.index == 0).then(|| mean.share());
        call.exchange(self.across(dtype, carried, 1.0, ())).await?;
        spread(call, group, 0, mean, mean).await
    }

    /// A reduce-scatter, the gossip of each shard, and an allgather.
    async fn by_shards(&self, operands: &Operands) -> Result<(), Fault> {
        let (call, group, (dtype, input, output)) = (self.call, &self.group, operands.parts());
        let count = self.count_shards().await?;
        let part = |index| (index < count).then(|| shard(index, count, input.len()));
        let ours = part(group.index);
        let mean = || ours.clone().map(|range: Range<usize>| output.slice(range));
        // An attempt that may be followed by another must see the GPU's work end.
        let unless_surviving = |next| if survives(call) { Next::Anything } else { next };
        let (next, weight) = (unless_surviving(Next::Exchange), 1.0 / group.len as f64);

        let mut scatter = Exchange { next, ..Exchange::default() };
        if let Some((range, output)) = ours.clone().zip(mean()) {
            scatter.sum = Some(Sum { dtype, own: input.slice(range), own_weight: weight, output });
            group.others().for_each(|(_, peer)| scatter.add(peer, weight));
        }
        for (range, peer) in group.others().filter_map(|(at, peer)| Some((part(at)?, peer))) {
            scatter.send(peer, input.slice(range));
        }
        call.exchange(scatter).await?;

        let across = self.across(dtype, mean(), count as f64 * weight, count);
        call.exchange(Exchange { next, needs_same_stamp: true, ..across }).await?;

        let mut gather = Exchange { next: unless_surviving(Next::Nothing), ..Exchange::default() };
        for (index, peer) in group.others() {
            mean().into_iter().for_each(|mean| gather.send(peer, mean));
            if let Some(range) = part(index) {
                gather.receive(peer, output.slice(range.clone()));
                gather.substitutes.push((peer, input.slice(range)));
            }
        }
        call.exchange(gather).await.map(drop)
    }

    /// How many ranks the smallest machine has, as far as any rank of this one has heard.
    async fn count_shards(&self) -> Result<usize, Fault> {
        let (group, absent) = (&self.group, self.absent());
        let sizes = (0..self.machines.count()).map(|it| self.present(it, &absent).count());
        let least = sizes.filter(|&size| size > 0).fold(group.len, usize::min);
        let own = Region::from_vec(vec![least as u64]);
        let entries = header_allgather(self.call, group, &own, |_| own.len()).await?;
        let heard = (0..group.len).flat_map(|index| entries.entry(index).to_vec::<u64>());
        Ok(heard.fold(least, |least, other| least.min(other as usize)))
    }

    /// The gossip of `carried` in place, with the ranks that have this one's number in the
    /// neighbouring machines. `scale` multiplies their weights, and `layout` goes into the stamp.
    fn across(
        &self,
        dtype: DType,
        carried: Option<Region>,
        scale: f64,
        layout: impl Hash,
    ) -> Exchange {
        let (absent, own) = (self.absent(), self.machines.machine_of(self.call.rank()));
        let skips = self.has_gossiped.swap(true, Ordering::Relaxed);
        let mut exchange = Exchange::default().tolerating_absence();
        if let Some(output) = carried.filter(|_| !skips) {
            let (mut weights, mut own_weight) = (self.weights.clone(), self.own_weight);
            for (_, weight) in weights.sources.iter_mut().filter(|source| source.0 != own) {
                own_weight += *weight * (1.0 - scale);
                *weight *= scale;
            }
            let sum = Sum { dtype, own: output.share(), own_weight, output };
            exchange = weights.exchange(sum, |machine| {
                let peer = self.present(machine, &absent).nth(self.group.index);
                (machine != own).then(|| peer.unwrap_or(self.machines.members(machine)[0]))
            });
        }
        // Machines that have heard of different absences may differ about who carries what.
        let news = (!absent.is_empty()).then_some((&absent, skips, self.call.stamp()));
        let stamp = Some(FxBuildHasher.hash_one((layout, news)));
        Exchange { stamp, phase: 1, ..exchange }
    }

    fn present(&self, machine: usize, absent: &BTreeSet<Rank>) -> impl Iterator<Item = Rank> {
        self.machines.members(machine).iter().copied().filter(|rank| !absent.contains(rank))
    }

    /// Of this machine in this attempt, and of the others as far as is known.
    fn absent(&self) -> BTreeSet<Rank> {
        let Self { call, group, machines, .. } = self;
        let own = machines.machine_of(call.rank());
        let membership = call.context().membership();
        let draining = membership.draining().map(|(rank, _)| rank);
        let known = membership.view().lost().iter().copied().chain(draining);
        let known = known.filter_map(|rank| call.in_call(rank));
        let near = machines.members(own).iter().copied().filter(|&it| group.index_of(it).is_none());
        known.filter(|&rank| machines.machine_of(rank) != own).chain(near).collect()
    }
}
