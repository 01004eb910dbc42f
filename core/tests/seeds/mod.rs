//! Plays the runs that SEEDS chooses, as in `SEEDS=0..100000` or `SEEDS=17`, on all cores.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::{iter, thread};

/// How often each kind of fault has fired.
pub type Tally = BTreeMap<String, usize>;

/// Without SEEDS it plays the first `usual` ones. Those must meet all that is `expected`, and so must
/// ten times as many others.
pub fn play(usual: usize, run: fn(u64) -> Tally, expected: impl IntoIterator<Item = String>) {
    let text = std::env::var("SEEDS").unwrap_or(format!("0..{usual}"));
    let bounds: Vec<u64> = text.split("..").map(|it| it.parse().expect("a seed")).collect();
    let seeds = bounds[0]..bounds.get(1).copied().unwrap_or(bounds[0] + 1);
    let (tally, cores) = (Mutex::new(Tally::new()), thread::available_parallelism().unwrap().get());
    let failures = Mutex::new(Vec::new());
    let play = |seed| {
        let Ok(fired) = catch_unwind(|| run(seed)) else {
            eprintln!("SEEDS={seed} fails");
            return failures.lock().unwrap().push(seed);
        };
        let mut tally = tally.lock().unwrap();
        fired.into_iter().for_each(|(fault, count)| *tally.entry(fault).or_default() += count);
    };
    let unplayed = Mutex::new(seeds.clone());
    let next = || unplayed.lock().unwrap().next().filter(|_| failures.lock().unwrap().len() < 20);
    thread::scope(|threads| {
        for _ in 0..cores {
            threads.spawn(|| iter::from_fn(next).for_each(play));
        }
    });
    assert_eq!(failures.into_inner().unwrap(), [0; 0], "these seeds fail");
    let tally = tally.into_inner().unwrap();
    println!("{tally:#?}");
    if seeds.clone().count() >= if seeds.start == 0 { usual } else { 10 * usual } {
        for fault in expected {
            assert!(tally.contains_key(&fault), "no run had {fault:?}");
        }
    }
}
