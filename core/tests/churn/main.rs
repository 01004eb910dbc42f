//! Whole open jobs on the simulated link and the simulated log, while processes join, leave, die,
//! freeze and are cut off. `Member`, `State` and the engines are the real ones.
//!
//! | File | Its job |
//! |---|---|
//! | `ledger.rs` | What must hold across all processes |
//! | `process.rs` | Ties a member to its engine and its end of the log, as `src/members` does |
//! | `program.rs` | What each process runs, as `bf.steps` does |
//! | `world.rs` | Starts and ends processes, and chooses what happens next |
//! | `plan.rs` | The job and the faults that a seed stands for |
//! | `run.rs` | Fires the faults, until every process has ended |
//!
//! SEEDS chooses the runs, as in `SEEDS=0..100000` or `SEEDS=17`.

mod ledger;
mod plan;
mod process;
mod program;
mod run;
#[path = "../seeds/mod.rs"]
mod seeds;
mod world;

/// What the runs must have met, apart from each fault in each activity.
const EVENTS: [&str; 27] = [
    "job of 17 to 64 ranks",
    "job of 256 ranks",
    "job that finished",
    "job that stopped",
    "job with too few members",
    "job without any founder",
    "admission",
    "admission of several",
    "admission under a rank that another had",
    "admission after an eviction",
    "newcomer sent back",
    "newcomer whose donor was lost",
    "newcomer whose donors were all lost",
    "departure: Left",
    "departure: Died",
    "departure: Evicted",
    "kill of several at once",
    "kill of most voters",
    "partition that healed",
    "waking as a member",
    "waking after an eviction",
    "call of an evicted process",
    "step that waited for a lease",
    "proposal lost",
    "proposal repeated or late",
    "mean kept",
    "mean kept after a join or a leave",
];

#[test]
fn every_job_keeps_its_views_and_its_mean_and_ends() {
    let during = |fault| process::Activity::ALL.map(|activity| format!("{fault} in {activity:?}"));
    let faults = ["kill", "freeze", "partition", "notice"].into_iter().flat_map(during);
    seeds::play(1000, run::run, faults.chain(EVENTS.map(String::from)));
}
