//! Whole programs on the simulated link, while ranks run out of work and are killed.
//!
//! Every run must end, each call in a right result or a named error. SEEDS chooses the runs, as in
//! `SEEDS=0..100000` or `SEEDS=17`.

mod calls;
mod run;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::{iter, thread};

/// How often each kind of fault has fired.
type Tally = BTreeMap<String, usize>;

#[test]
fn every_run_ends_in_right_results_or_named_errors() {
    let text = std::env::var("SEEDS").unwrap_or("0..600".into());
    let bounds: Vec<u64> = text.split("..").map(|it| it.parse().expect("a seed")).collect();
    let seeds = bounds[0]..bounds.get(1).copied().unwrap_or(bounds[0] + 1);
    let (tally, cores) = (Mutex::new(Tally::new()), thread::available_parallelism().unwrap().get());
    let play = |seed| {
        let fired =
            catch_unwind(|| run::run(seed)).unwrap_or_else(|_| panic!("SEEDS={seed} fails"));
        let mut tally = tally.lock().unwrap();
        fired.into_iter().for_each(|(fault, count)| *tally.entry(fault).or_default() += count);
    };
    let unplayed = Mutex::new(seeds.clone());
    thread::scope(|threads| {
        for _ in 0..cores {
            threads.spawn(|| iter::from_fn(|| unplayed.lock().unwrap().next()).for_each(play));
        }
    });
    let tally = tally.into_inner().unwrap();
    println!("{tally:#?}");
    if seeds.count() >= 600 {
        let kills = calls::Kind::ALL.map(|kind| format!("kill in {kind:?}"));
        let others = run::EVENTS.map(String::from);
        for fault in kills.iter().chain(&others) {
            assert!(tally.contains_key(fault), "no run had {fault:?}");
        }
    }
}
