//! Gossip that keeps each source's tensor apart, for algorithms that do more than sum them.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use bluefog_tensor::{Alias, Tensor};

use super::neighbor::{Nodes, Weights};
use crate::{Kind, Operation, Signature};

/// Sends `tensor` along `edges`, whose weights play no part, and overwrites each of `outputs` with
/// the tensor of that source. An absent source, even one that dies midway, gives this rank's own.
pub fn neighbor_swap(tensor: Tensor, outputs: Vec<Tensor>, edges: Weights) -> Operation {
    let ends = edges.ends();
    Operation::new(Signature::new(Kind::NeighborSwap, Some(&tensor)), |call| async move {
        edges.checked_own(&call, &Nodes::ranks(&call))?;
        if outputs.len() != edges.sources.len() || !outputs.iter().all(|it| it.is_like(&tensor)) {
            return Err(call.reject("each source needs an output like the input"));
        }
        let target = |index: usize| Some(outputs[index].region().share());
        let dropped = edges.copy_round(&call, tensor.region(), target).await?;
        for (&(peer, _), output) in edges.sources.iter().zip(&outputs) {
            if peer == call.rank() || dropped.contains(&peer) {
                call.copy(output.region(), tensor.region()).await?;
            }
        }
        Ok(None)
    })
    .on_edges(ends)
}
