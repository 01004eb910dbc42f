//! When an engine may sleep through a transfer.

use bluefog_core::Operation;
use bluefog_core::ops::neighbor_allreduce;
use bluefog_engine::Limits;

use super::*;

const LIMITS: Limits = Limits { inline: 32, chunk: 64, window: 32 * 64 };

fn gossip(peer: Rank, name: &str) -> Operation {
    let edges = || [(peer, 0.5)].into_iter().collect();
    let weights =
        Weights { own: 0.5, sources: edges(), destinations: edges(), ..Weights::default() };
    neighbor_allreduce(Operands::in_place(Tensor::from(vec![1f32; 4096])), weights)
        .named(Some(name))
}

#[test]
fn it_never_sleeps_through_a_transfer_that_older_ones_leave_little_credit() {
    for (unanswered, may_sleep) in [(0, true), (5, false)] {
        let mut sim = Simulation::with_limits(2, 0, LIMITS);
        let _older: Vec<_> =
            (0..unanswered).map(|i| sim.start(0, gossip(1, &i.to_string()))).collect();
        let handles = [0, 1].map(|rank| sim.start(rank, gossip(1 - rank, "long")));
        let mut has_slept = false;
        while sim.step() {
            has_slept |= sim.engines[0].has_much_coming();
        }
        assert!(handles.iter().all(Handle::is_done));
        assert_eq!(has_slept, may_sleep);
    }
}
