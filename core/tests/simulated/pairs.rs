use bluefog_core::Cause;
use bluefog_core::ops::{allreduce, pair_gossip};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const SIZE: usize = 5;

/// Two ranks, the first's weights for itself and its peer, and a length.
fn meeting() -> impl Strategy<Value = (Rank, Rank, f64, f64, usize)> {
    (0..SIZE, 1..SIZE, -1.0..1.0, -1.0..1.0, 0..60usize)
        .prop_map(|(a, shift, own, weight, len)| (a, (a + shift) % SIZE, own, weight, len))
}

proptest! {
    #[test]
    fn pairs_match_in_order_however_far_apart_the_ranks_run(meetings in vec(meeting(), 0..12), in_place: bool, seed: u64) {
        let (mut sim, mut calls) = (Simulation::new(SIZE, seed), Vec::new());
        // Each rank starts all its calls before the next starts any.
        for rank in 0..SIZE {
            for (salt, &(a, b, own, weight, len)) in meetings.iter().enumerate().filter(|(_, meeting)| [meeting.0, meeting.1].contains(&rank)) {
                let (peer, own, weight) = if rank == a { (b, own, weight) } else { (a, 0.5, 0.5) };
                let (ours, theirs) = (sample(rank, len, salt), sample(peer, len, salt));
                let want: Vec<f64> = ours.iter().zip(theirs).map(|(x, y)| own * x + weight * y).collect();
                calls.push((sim.start(rank, pair_gossip(operands(ours, in_place), peer, own, weight)), want));
            }
            // The ranks have made different numbers of calls, and a collective still matches.
            calls.push((sim.start(rank, allreduce(operands(vec![1f64], true), false)), vec![SIZE as f64]));
        }
        for (handle, want) in calls {
            assert_close(&values(&mut sim, handle), &want);
        }
        assert_nothing_is_left(&mut sim);
    }
}

/// Rank 1's call is `odd`. Both ends must fail, and their next calls match.
fn assert_both_ends_fail(odd: impl Fn() -> bluefog_core::Operation, cause: Cause) {
    let usual = |rank: Rank| pair_gossip(operands(vec![rank as f64; 9], true), 1 - rank, 0.5, 0.5);
    for seed in 0..20 {
        let mut sim = Simulation::new(2, seed);
        let (first, second) = (sim.start(0, usual(0)), sim.start(1, odd()));
        assert_eq!(error(&mut sim, second).cause(), cause);
        assert_eq!(error(&mut sim, first).cause(), Cause::Mismatch);
        for handle in [0, 1].map(|rank| sim.start(rank, usual(rank))) {
            assert_eq!(values::<f64>(&mut sim, handle), [0.5; 9]);
        }
        assert_nothing_is_left(&mut sim);
    }
}

#[test]
fn a_wrong_shape_fails_both_ends_of_a_pair() {
    let longer = || pair_gossip(operands(vec![1f64; 10], true), 0, 0.5, 0.5);
    assert_both_ends_fail(longer, Cause::Mismatch);
}

#[test]
fn rejected_arguments_fail_both_ends_of_a_pair() {
    let integers = || pair_gossip(operands(vec![1i64; 9], true), 0, 0.5, 0.5);
    assert_both_ends_fail(integers, Cause::Arguments);
    let nan = || pair_gossip(operands(vec![1f64; 9], true), 0, 0.5, f64::NAN);
    assert_both_ends_fail(nan, Cause::Arguments);
}
