//! The sum or mean over all ranks, with the same bits on all. Unless the GPUs do it by themselves,
//! the terms are added in order of rank.
//!
//! A small tensor rides with the header allgather. For a large one each rank serves a shard: it sums
//! everyone's copy of that shard and sends the result back, 2 (n - 1) / n of the bytes in all.

use std::sync::Arc;

use bluefog_membership::{Machines, Scope};
use bluefog_tensor::{Alias, Region};

use super::collective::collective;
use super::direct::{Opened, open};
use super::header_allgather::SMALL;
use super::operands::{Operands, check_float};
use crate::exchange::{Exchange, Sum};
use crate::{Call, Collective, Fault, Group, Kind, Operation};

/// The mean over all ranks that are not absent, or with `average` false the sum. Integers can only
/// be summed.
pub fn allreduce(operands: Operands, average: bool) -> Operation {
    reduction(operands, average, Scope::Working)
}

/// The same over the ranks of each machine.
pub fn machine_allreduce(operands: Operands, average: bool, machines: Arc<Machines>) -> Operation {
    reduction(operands, average, Scope::Machine(machines))
}

fn reduction(operands: Operands, average: bool, scope: Scope) -> Operation {
    let local = matches!(scope, Scope::Machine(_));
    Operation::new(operands.signature(Kind::Allreduce { average, local }), |call| async move {
        let copy = operands.for_attempts(&call).await?;
        let (call, kept) = (&call, copy.as_deref().unwrap_or(&operands));
        let attempt = |group| async move { reduce(call, &group, kept, average, true).await };
        collective(call, attempt).await?;
        Ok(Some(operands.output))
    })
    .collective(scope)
}

/// `is_last` says that the operation exchanges nothing afterwards.
pub(super) async fn reduce(
    call: &Call,
    group: &Group,
    operands: &Operands,
    average: bool,
    is_last: bool,
) -> Result<(), Fault> {
    if !operands.input.dtype().is_number() {
        return Err(call.reject(format!("cannot add tensors of {}", operands.input.dtype())));
    } else if average {
        check_float(call, &operands.input, "pass average=False for the sum")?;
    }
    let weight = if average { 1.0 / group.len as f64 } else { 1.0 };
    let (dtype, input, output) = operands.parts();
    let len = input.len();
    let entry_len = (len.saturating_mul(group.len) <= SMALL).then_some(|_| len);
    let collective = Collective::Allreduce { dtype, average };
    match open(call, group, [input, output], entry_len, collective, is_last).await? {
        Opened::Done => Ok(()),
        Opened::Gathered(entries) => {
            let terms = (0..group.len).map(|index| (entries.entry(index), weight));
            call.mix(dtype, terms, output).await
        }
        Opened::Checked => Box::pin(reduce_by_shards(call, group, operands, weight)).await,
    }
}

async fn reduce_by_shards(
    call: &Call,
    group: &Group,
    operands: &Operands,
    weight: f64,
) -> Result<(), Fault> {
    let (dtype, input, output) = operands.parts();
    let len = input.len();
    let ours = group.shard(group.index, len);
    let (own, shard) = (input.slice(ours.clone()), output.slice(ours));
    let mut exchange = Exchange::summing(Sum { dtype, own, own_weight: weight, output: shard });
    for (index, peer) in group.others() {
        exchange.send(peer, input.slice(group.shard(index, len)));
        exchange.add(peer, weight);
    }
    call.exchange(exchange).await?;
    share_shards(call, group, output, None).await
}

/// Each member gives the others its shard of `data`. The member `complete` has them all already.
pub(super) async fn share_shards(
    call: &Call,
    group: &Group,
    data: &Region,
    complete: Option<usize>,
) -> Result<(), Fault> {
    let shard = |index| data.slice(group.shard(index, data.len()));
    let mut exchange = Exchange::default();
    for (index, peer) in group.others() {
        if complete != Some(index) {
            exchange.send(peer, shard(group.index));
        }
        if complete != Some(group.index) {
            exchange.receive(peer, shard(index));
        }
    }
    call.exchange(exchange).await.map(drop)
}
