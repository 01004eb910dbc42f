//! The drain, which is `bf.join()`: a rank that has run out of work waits for the others.

use bluefog_membership::Scope;
use bluefog_tensor::{Region, Tensor};

use super::collective::collective;
use crate::{Kind, Operation, Signature, header_allgather};

/// Leaves this rank out of all further calls until every rank has done the same, and then begins a
/// new epoch. Its calls in flight end first.
///
/// The result is one `u64`: the last rank to drain. That is the one that has made the most calls,
/// and among equals the one that had heard of the most drains.
pub fn drain() -> Operation {
    Operation::new(Signature::new(Kind::Drain, None), |call| async move {
        let drain_order = call.until(|call| call.0.drain_order.get().copied()).await;
        let (call, own) = (&call, &Region::from_vec(drain_order.to_vec()));
        let last = collective(call, |group| async move {
            let entries = header_allgather(call, &group, own, |_| own.len()).await?;
            let last = (0..group.len).max_by_key(|&index| entries.entry(index).to_vec::<u64>());
            Ok(group.rank(last.unwrap_or(0)))
        });
        Ok(Some(Tensor::from(vec![last.await? as u64])))
    })
    .collective(Scope::Members)
}
