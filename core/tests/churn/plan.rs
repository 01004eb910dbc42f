//! The job and the faults that a seed stands for.

use std::cell::Cell;

use bluefog_core::membership::Terms;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::process::Activity;
use crate::program::Script;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Join,
    /// SIGTERM.
    Notice,
    Kill,
    Freeze,
    Partition,
}

/// It fires `delay` moments after some process has begun `activity`, from the job's step `from` on.
pub struct Fault {
    pub kind: Kind,
    pub from: u64,
    pub activity: Activity,
    pub delay: u64,
    /// How many processes or hosts it is for.
    pub count: usize,
    /// How many moments a freeze or a partition lasts, at most.
    pub duration: u64,
}

pub struct Plan {
    pub founders: usize,
    pub hosts: usize,
    pub terms: Terms,
    pub script: Script,
    pub faults: Vec<Fault>,
    /// The log takes a step at one moment in so many.
    pub log_delay: u32,
}

/// Small numbers are as likely as large ones.
fn up_to(most: u64, rng: &mut SmallRng) -> u64 {
    let scale = rng.random_range(0..=most.ilog2());
    rng.random_range(0..=most >> scale)
}

impl Plan {
    pub fn new(seed: u64, rng: &mut SmallRng) -> Self {
        let founders = match seed % 2000 {
            999 => 254,
            rest if rest % 200 == 199 => rng.random_range(17..=64),
            rest if rest % 20 == 19 => rng.random_range(7..=12),
            _ => rng.random_range(1..=6),
        };
        let (is_large, is_largest) = (founders > 16, founders > 64);
        let script = Script {
            phases: if !is_large && rng.random_ratio(1, 4) { 2 } else { 1 },
            steps: rng.random_range(6..14),
            repeats: if is_large { 1 } else { *[1, 1, 2, 9].choose(rng).unwrap() },
            collective_every: rng.random_range(3..12),
            overlaps: rng.random(),
            has_sampler: rng.random_ratio(1, 3),
            briefing: Cell::new(None),
        };
        let min_ranks = if rng.random_ratio(1, 5) { rng.random_range(1..=founders) } else { 1 };
        let max_ranks =
            Some((founders + rng.random_range(1..5)).max(256 * usize::from(is_largest)));
        let max_ranks = max_ranks.min(Some(256));
        let terms = Terms { min_ranks, max_ranks, port: None, eviction_ms: Terms::EVICTION_MS };
        let (steps, moments) = (u64::from(script.phases) * script.steps, founders as u64 * 64);
        let mut faults = Vec::new();
        let mut add = |kind, from, activity, rng: &mut SmallRng| {
            let count = *[1, 1, 1, 2, 3].choose(rng).unwrap();
            let (delay, duration) = (up_to(moments, rng), up_to(256 * moments, rng));
            faults.push(Fault { kind, from, activity, delay, count, duration });
        };
        // A change of members comes first, so that the other faults can meet its transition.
        let start = if is_large { 0 } else { rng.random_range(0..steps * 3 / 4) };
        let first = if is_large || rng.random_ratio(3, 4) { Kind::Join } else { Kind::Notice };
        add(first, start, Activity::Gossip, rng);
        let kinds = [Kind::Join, Kind::Notice, Kind::Kill, Kind::Freeze, Kind::Partition];
        // Some jobs lose no rank, and so must keep their mean from start to end.
        let kinds = &kinds[..if rng.random_ratio(1, 6) { 2 } else { 5 }];
        for _ in 0..rng.random_range(1..if is_largest { 4 } else { 6 }) {
            let (kind, activity) =
                (*kinds.choose(rng).unwrap(), *Activity::ALL.choose(rng).unwrap());
            let is_any_time = matches!(activity, Activity::Gossip | Activity::Collective);
            let from = if is_any_time { rng.random_range(0..steps) } else { start };
            add(kind, from, activity, rng);
        }
        if is_largest {
            faults[0].count = 2;
        }
        let hosts = rng.random_range(1..=founders.min(32));
        let log_delay = *[2, 4, 16].choose(rng).unwrap();
        Self { founders, hosts, terms, script, faults, log_delay }
    }
}
