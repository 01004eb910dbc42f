//! The operations. Each is written once, as exchanges over edges, and knows nothing of links.

mod allreduce;
mod broadcast;
mod collective;
mod connect;
mod gather;
mod group;
mod hierarchical;
mod join;
mod neighbor;
mod roll_call;
mod swap;
mod window;

pub use allreduce::{allreduce, machine_allreduce};
pub use broadcast::broadcast;
pub use collective::barrier;
pub(crate) use connect::connect;
pub use connect::echo_by_nccl;
pub use gather::{allgather, neighbor_allgather};
pub use hierarchical::hierarchical_neighbor_allreduce;
pub use join::join;
pub use neighbor::{Weights, neighbor_allreduce, pair_gossip};
pub use swap::neighbor_swap;
pub use window::{PushSum, SlotFacts, Update, Window, Write};

use crate::engine::Call;
use crate::{Fault, Kind, Operation, Rank, Signature, Tensor};

/// An operation's input, and the tensor that receives its result.
pub struct Operands {
    input: Tensor,
    output: Tensor,
}

impl Operands {
    /// The result overwrites the input.
    pub fn in_place(tensor: Tensor) -> Self {
        Self { input: tensor.share(), output: tensor }
    }

    /// The input is only read. `None` unless the output has the same dtype, length and device.
    pub fn new(input: Tensor, output: Tensor) -> Option<Self> {
        output.is_like(&input).then_some(Self { input, output })
    }

    fn signature(&self, kind: Kind) -> Signature {
        Signature::new(kind, Some(&self.input))
    }
}

/// Copies the input to the output, on this rank alone.
pub fn copy(operands: Operands) -> Operation {
    Operation::new(operands.signature(Kind::Copy), |call| async move {
        call.copy(&operands.output.region, &operands.input.region).await?;
        Ok(Some(operands.output))
    })
    .one_sided()
}

/// Stands for a call whose arguments were refused before they reached this crate. It takes that
/// call's key, so that the peers get an error and the next call matches.
pub fn refused(reason: String) -> Operation {
    Operation::new(Signature::new(Kind::ANY, None), |call| async move { Err(call.refuse(reason)) })
}

/// The same for a call that counts on its edges, as far as they are known.
pub fn refused_on_edges(reason: String, sources: &[Rank], destinations: &[Rank]) -> Operation {
    refused(reason).on_edges([sources.into(), destinations.into()]).per_edge()
}

const FLOAT_HINT: &str = "convert it to a floating-point dtype";

fn check_float(call: &Call, tensor: &Tensor, hint: &str) -> Result<(), Fault> {
    match tensor.dtype {
        dtype if dtype.is_float() => Ok(()),
        dtype => Err(call.refuse(format!("cannot average a tensor of {dtype}; {hint}"))),
    }
}
