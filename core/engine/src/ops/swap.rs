//! Gossip that keeps each source's tensor apart, for algorithms that do more than sum them.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use bluefog_tensor::{Alias, Tensor};

use super::neighbor::{Nodes, Weights};
use crate::error::Fault;
use crate::exchange::Exchange;
use crate::operation::Operation;
use crate::signature::{Kind, Signature};

/// Sends `tensor` along `edges`, whose weights play no part, and overwrites each of `outputs` with
/// the tensor of that source. An absent source, even one that dies midway, gives this rank's own.
pub fn neighbor_swap(tensor: Tensor, outputs: Vec<Tensor>, edges: Weights) -> Operation {
    let ends = edges.ends();
    Operation::new(Signature::new(Kind::NeighborSwap, Some(&tensor)), |call| async move {
        edges.checked_own(&call, &Nodes::ranks(&call))?;
        if outputs.len() != edges.sources.len() || !outputs.iter().all(|it| it.is_like(&tensor)) {
            return Err(call.reject("each source needs an output like the input"));
        }
        let rank = call.rank();
        let sources = || edges.sources.iter().map(|edge| edge.0).zip(&outputs);
        let mut exchange = Exchange::default().tolerating_absence();
        for &(peer, _) in edges.destinations.iter().filter(|edge| edge.0 != rank) {
            exchange.send(peer, tensor.region().share());
        }
        for (peer, output) in sources().filter(|source| source.0 != rank) {
            exchange.receive(peer, output.region().share());
        }
        edges
            .declined
            .iter()
            .filter(|&&peer| peer != rank)
            .for_each(|&peer| exchange.decline(peer));
        let dropped = match call.exchange(exchange).await {
            // The loss has ended the GPUs' connection, and with it all edges.
            Err(Fault::Absent { .. }) => sources().map(|source| source.0).collect(),
            dropped => dropped?,
        };
        for (peer, output) in sources() {
            if peer == rank || dropped.contains(&peer) {
                call.copy(output.region(), tensor.region()).await?;
            }
        }
        Ok(None)
    })
    .on_edges(ends)
}
