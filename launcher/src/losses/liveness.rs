//! Tracks the heartbeats of the ranks that have called `bf.init()`, and how far each has come.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bluefog_control::Rank;

/// How often the heartbeats are checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A check that is later than this means that bfrun itself was suspended, and could hear nothing.
const SUSPENSION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Stage {
    /// It is connecting to the other ranks.
    Starting,
    Ready,
    /// It has waited for all others to end.
    Finished,
}

pub struct Member {
    pub stage: Stage,
    pub last_heartbeat: Instant,
    /// How long it may go without a heartbeat.
    pub timeout: Option<Duration>,
}

#[derive(Default)]
pub struct Liveness {
    /// Only the ranks that still run.
    pub members: BTreeMap<Rank, Member>,
    /// `None` until a rank has attached.
    pub next_check: Option<Instant>,
}

impl Liveness {
    pub fn attach(&mut self, now: Instant, rank: Rank) {
        let member = Member { stage: Stage::Starting, last_heartbeat: now, timeout: None };
        self.members.insert(rank, member);
        self.next_check.get_or_insert(now + CHECK_INTERVAL);
    }

    /// Returns false if it is too soon for another check.
    pub fn begin_check(&mut self, now: Instant) -> bool {
        let Some(due) = self.next_check.filter(|&due| now >= due) else { return false };
        if now > due + SUSPENSION {
            self.members.values_mut().for_each(|member| member.last_heartbeat = now);
        }
        self.next_check = Some(now + CHECK_INTERVAL);
        true
    }

    /// The ranks that have been silent for this share of their timeouts, each with that time.
    pub fn silent(&self, now: Instant, share: f64) -> Vec<(Rank, Duration)> {
        let if_silent = |(&rank, member): (&Rank, &Member)| {
            let (silence, timeout) = (now - member.last_heartbeat, member.timeout?);
            (silence.as_secs_f64() > timeout.as_secs_f64() * share).then_some((rank, silence))
        };
        self.members.iter().filter_map(if_silent).collect()
    }
}
