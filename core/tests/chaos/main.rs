//! Whole programs on the simulated link, while ranks run out of work and are killed.
//!
//! Every run must end, each call in a right result or a named error. SEEDS chooses the runs, as in
//! `SEEDS=0..100000` or `SEEDS=17`.

mod calls;
mod run;
#[path = "../seeds/mod.rs"]
mod seeds;

#[test]
fn every_run_ends_in_right_results_or_named_errors() {
    let kills = calls::Kind::ALL.map(|kind| format!("kill in {kind:?}"));
    seeds::play(2000, run::run, kills.into_iter().chain(run::EVENTS.map(String::from)));
}
