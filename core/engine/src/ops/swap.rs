//! Gossip that keeps each source's tensor apart, for algorithms that do more than sum them.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use bluefog_tensor::{Alias, Tensor};

use super::neighbor::{Nodes, Weights};
use crate::{Kind, Next, Operation, Signature};

/// Sends `tensor` along `edges`, whose weights play no part, and overwrites each of `outputs` with
/// the tensor of that source. An absent source, even one that dies midway, gives this rank's own.
pub fn neighbor_swap(tensor: Tensor, outputs: Vec<Tensor>, edges: Weights) -> Operation {
    let ends = edges.ends();
    Operation::new(Signature::new(Kind::NeighborSwap, Some(&tensor)), |call| async move {
        edges.checked_own(&call, &Nodes::ranks(&call))?;
        if outputs.len() != edges.sources.len() || !outputs.iter().all(|it| it.is_like(&tensor)) {
            return Err(call.reject("each source needs an output like the input"));
        }
        let outputs_of = |ranks: &[usize]| -> Vec<_> {
            let pairs = edges.sources.iter().zip(&outputs);
            pairs.filter(|it| ranks.contains(&it.0.0)).map(|it| it.1.region()).collect()
        };
        for output in outputs_of(&[call.rank()]) {
            call.copy(output, tensor.region()).await?;
        }
        let target = |index: usize| Some(outputs[index].region().share());
        let dropped = edges.copy_round(&call, tensor.region(), target, Next::Nothing).await?;
        for output in outputs_of(&dropped) {
            call.copy(output, tensor.region()).await?;
        }
        Ok(None)
    })
    .on_edges(ends)
}
