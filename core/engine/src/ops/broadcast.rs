//! Broadcast: all ranks get one rank's tensor.
//!
//! A small tensor rides with the header allgather. A large one is scattered in shards, which the ranks
//! then share, so that no rank sends more than twice its bytes.

use bluefog_membership::{Rank, Scope};
use bluefog_tensor::{Alias, Region};

use super::allreduce::share_shards;
use super::collective::collective;
use super::direct::{Opened, open};
use super::header_allgather::{SMALL, synchronize};
use super::operands::Operands;
use crate::exchange::Exchange;
use crate::{Call, Collective, Fault, Group, Kind, Operation};

/// The tensor of rank `root`, in any dtype.
pub fn broadcast(operands: Operands, root: Rank) -> Operation {
    Operation::new(operands.signature(Kind::Broadcast { root }), |call| async move {
        call.check_index("root_rank", root, call.size())?;
        let copy = operands.for_attempts(&call).await?;
        let (call, kept) = (&call, copy.as_deref().unwrap_or(&operands));
        let (input, output) = (kept.input.region(), kept.output.region());
        let attempt = |group: Group| async move {
            let Some(index) = group.index_of(root) else {
                synchronize(call, &group).await?;
                // An attempt in which the root died may have written a part.
                call.copy(output, input).await?;
                return Err(Fault::Needed { rank: call.in_job(root) });
            };
            spread(call, &group, index, input, output).await
        };
        collective(call, attempt).await?;
        Ok(Some(operands.output))
    })
    .collective(Scope::Working)
}

/// `root` is a member's number. The operation must exchange nothing afterwards.
pub(super) async fn spread(
    call: &Call,
    group: &Group,
    root: usize,
    input: &Region,
    output: &Region,
) -> Result<(), Fault> {
    let len = input.len();
    let entry_len = (len <= SMALL).then_some(|index| if index == root { len } else { 0 });
    let collective = Collective::Broadcast { root: call.in_job(group.rank(root)) };
    match open(call, group, [input, output], entry_len, collective, true).await? {
        Opened::Done => return Ok(()),
        Opened::Gathered(entries) => return call.copy(output, &entries.entry(root)).await,
        Opened::Checked => {}
    }
    let (mut scatter, is_root) = (Exchange::default(), group.index == root);
    if is_root {
        group.others().for_each(|(at, peer)| scatter.send(peer, input.slice(group.shard(at, len))));
    } else {
        scatter.receive(group.rank(root), output.slice(group.shard(group.index, len)));
    }
    call.exchange(scatter).await?;
    share_shards(call, group, if is_root { input } else { output }, Some(root)).await?;
    if is_root {
        call.copy(output, input).await?;
    }
    Ok(())
}
