//! The operations. Each is written once, as exchanges over edges, and knows nothing of links.

mod allreduce;
mod broadcast;
mod collective;
mod direct;
mod drain;
mod gather;
pub(crate) mod group;
pub(crate) mod header_allgather;
mod hierarchical;
mod neighbor;
pub(crate) mod operands;
mod swap;
mod window;

pub use allreduce::{allreduce, machine_allreduce};
pub use broadcast::broadcast;
pub use collective::barrier;
pub use drain::drain;
pub use gather::{allgather, neighbor_allgather};
pub use hierarchical::{hierarchical_neighbor_allreduce, sharded_neighbor_allreduce};
pub use neighbor::{Weights, neighbor_allreduce, pair_gossip};
pub use operands::Operands;
pub use swap::neighbor_swap;
pub use window::{PushSum, SlotFacts, Update, Window, Write};

use bluefog_tensor::{Alias, Tensor};

use crate::{Fault, Kind, Operation, Rank, Signature};

/// Copies the input to the output, on this rank alone.
pub fn copy(operands: Operands) -> Operation {
    Operation::new(operands.signature(Kind::Copy), |call| async move {
        call.copy(operands.output.region(), operands.input.region()).await?;
        Ok(Some(operands.output))
    })
    .one_sided()
}

/// Overwrites `output` with the weighted sum of `terms`, on this rank alone.
pub fn mix(terms: Vec<(Tensor, f64)>, output: Tensor) -> Operation {
    Operation::new(Signature::new(Kind::Copy, Some(&output)), |call| async move {
        operands::check_float(&call, &output, operands::FLOAT_HINT)?;
        if terms.is_empty() || !terms.iter().all(|term| term.0.is_like(&output)) {
            return Err(call.reject("a sum needs terms, each like the output"));
        }
        let terms: Vec<_> = terms.iter().map(|term| (term.0.region().share(), term.1)).collect();
        call.mix(output.dtype(), terms.into_iter(), output.region()).await?;
        Ok(Some(output))
    })
    .one_sided()
}

/// Stands for a call whose arguments were rejected before they reached this crate. It takes that
/// call's key, so that the peers get an error and the next call matches.
pub fn rejected(reason: String) -> Operation {
    Operation::new(Signature::new(Kind::ANY, None), |call| async move { Err(call.reject(reason)) })
}

/// Stands for gossip that this rank leaves out. To its peers in that call it is absent.
pub fn skipped() -> Operation {
    Operation::new(Signature::new(Kind::ANY, None), |call| async move {
        Err(Fault::Withdrawn { rank: call.context().rank })
    })
}

/// As [`rejected`], for a call that counts on its edges, as far as they are known.
pub fn rejected_on_edges(reason: String, sources: &[Rank], destinations: &[Rank]) -> Operation {
    rejected(reason).on_edges([sources.into(), destinations.into()]).per_edge()
}
