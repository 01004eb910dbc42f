//! For a rank that has run out of work before the others.

use super::collective::collective;
use super::roll_call::roll_call;
use crate::engine::{Among, Call};
use crate::{Kind, Operation, Region, Signature, Tensor};

/// Leaves this rank out of all further calls until every rank has done the same, and then begins a
/// new epoch. Its calls in flight end first.
///
/// The result is one `u64`: the last rank to join. That is the one that has made the most calls,
/// and among equals the one that had heard of the most joins.
pub fn join() -> Operation {
    Operation::new(Signature::new(Kind::Join, None), |call| async move {
        let standing = call.until(Call::standing).await;
        let (call, own) = (&call, &Region::from_vec(standing.to_vec()));
        let last = collective(call, |group| async move {
            let roll = roll_call(call, &group, own, |_| own.len()).await?;
            let last = (0..group.len).max_by_key(|&index| roll.entry(index).to_vec::<u64>());
            Ok(group.rank(last.unwrap_or(0)))
        });
        Ok(Some(Tensor::from(vec![last.await? as u64])))
    })
    .among(Among::Members)
}
