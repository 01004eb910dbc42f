//! The neighbours' tensors one by one, for those who do more with them than sum.
//!
//! One round. A rank sends its tensor once to each destination, and talks to no one else.

use super::Weights;
use super::neighbor::Nodes;
use crate::engine::Exchange;
use crate::{Fault, Kind, Operation, Signature, Tensor};

/// Sends `tensor` along `edges`, whose weights play no part, and overwrites each of `outputs` with
/// the tensor of that source. An absent source, even one that dies midway, gives this rank's own.
pub fn neighbor_swap(tensor: Tensor, outputs: Vec<Tensor>, edges: Weights) -> Operation {
    let ends = edges.ends();
    Operation::new(Signature::new(Kind::NeighborSwap, Some(&tensor)), |call| async move {
        edges.checked_own(&call, &Nodes::ranks(&call))?;
        if outputs.len() != edges.sources.len() || !outputs.iter().all(|it| it.is_like(&tensor)) {
            return Err(call.refuse("each source needs an output like the input"));
        }
        let rank = call.rank();
        let sources = || edges.sources.iter().map(|edge| edge.0).zip(&outputs);
        let mut exchange = Exchange::default().forgiving();
        for &(peer, _) in edges.destinations.iter().filter(|edge| edge.0 != rank) {
            exchange.send(peer, tensor.region.share());
        }
        for (peer, output) in sources().filter(|source| source.0 != rank) {
            exchange.receive(peer, output.region.share());
        }
        edges
            .declined
            .iter()
            .filter(|&&peer| peer != rank)
            .for_each(|&peer| exchange.decline(peer));
        let dropped = match call.exchange(exchange).await {
            // The loss has ended NCCL's communicator, and with it all edges.
            Err(Fault::Absent { .. }) => sources().map(|source| source.0).collect(),
            dropped => dropped?,
        };
        for (peer, output) in sources() {
            if peer == rank || dropped.contains(&peer) {
                call.copy(&output.region, &tensor.region).await?;
            }
        }
        Ok(None)
    })
    .on_edges(ends)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::Simulation;

    #[test]
    fn each_output_is_one_whole_tensor_whenever_a_source_dies() {
        let mut outcomes = [0; 2];
        for seed in 0..400 {
            let mut sim = Simulation::new(3, seed);
            sim.set_survival(true);
            let calls = [0, 1, 2].map(|rank| {
                let peers = || [1, 2].map(|shift| ((rank + shift) % 3, 1.0)).into();
                let edges =
                    Weights { sources: peers(), destinations: peers(), ..Weights::default() };
                let outputs = [(); 2].map(|()| Tensor::from(vec![-1.0; 50]));
                let shared = outputs.iter().map(Tensor::share).collect();
                let swap = neighbor_swap(vec![rank as f64; 50].into(), shared, edges);
                (sim.start(rank, swap), outputs)
            });
            for _ in 0..seed {
                sim.step();
            }
            sim.kill(0);
            for (rank, (handle, outputs)) in calls.into_iter().enumerate().skip(1) {
                sim.wait(handle).expect("the job hangs").unwrap();
                let [living, dead] = [rank - 1, 2 - rank].map(|i| outputs[i].to_vec::<f64>());
                assert_eq!(living.unwrap(), [3.0 - rank as f64; 50], "seed {seed}");
                let has_come = dead.as_deref() == Some(&[0.0; 50]);
                assert!(has_come || dead.unwrap() == [rank as f64; 50], "seed {seed}");
                outcomes[usize::from(has_come)] += 1;
            }
        }
        assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
    }
}
