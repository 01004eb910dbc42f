//! When each message of a timed simulation arrives.

use std::time::Duration;

use bluefog_links::Sent;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustc_hash::FxHashMap;

use crate::Rank;

/// The network between the ranks of a [`TimedJob`](super::TimedJob).
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The seconds that every message takes, once it has left.
    pub latency: f64,
    /// The mean of a further delay, which is exponentially distributed.
    pub jitter: f64,
    /// The bytes a second that each rank can send, to all its peers together.
    pub bandwidth: f64,
    /// The chance that a message is lost, below 1. As on TCP, it is sent again after a round trip.
    pub loss: f64,
}

pub(super) struct Delays {
    conditions: Conditions,
    rng: SmallRng,
    /// By rank: when it will have sent all that it has queued.
    busy_until: Vec<Duration>,
    /// By edge. A message never overtakes an earlier one.
    last_arrival: FxHashMap<(Rank, Rank), Duration>,
    /// How many messages have been lost.
    pub lost: u64,
}

/// Longer times are cut to a century, so that their sums fit.
pub(super) fn duration(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.clamp(0.0, 3.2e9))
}

impl Delays {
    pub fn new(size: usize, conditions: Conditions, seed: u64) -> Self {
        let (rng, busy_until) = (SmallRng::seed_from_u64(seed), vec![Duration::ZERO; size]);
        Self { conditions, rng, busy_until, last_arrival: FxHashMap::default(), lost: 0 }
    }

    pub fn arrival(&mut self, Sent { from, to, len }: Sent, now: Duration) -> Duration {
        let Conditions { latency, jitter, bandwidth, loss } = self.conditions;
        let losses = std::iter::repeat_with(|| self.rng.random_bool(loss));
        let losses = losses.take_while(|&is_lost| is_lost).count() as f64;
        self.lost += losses as u64;
        let sending = duration((losses + 1.0) * len as f64 / bandwidth);
        self.busy_until[from] = self.busy_until[from].max(now) + sending;
        let jitter = -jitter * (1.0 - self.rng.random::<f64>()).ln();
        let arrival = self.busy_until[from] + duration((2.0 * losses + 1.0) * latency + jitter);
        let last = self.last_arrival.entry((from, to)).or_default();
        *last = arrival.max(*last);
        *last
    }
}
