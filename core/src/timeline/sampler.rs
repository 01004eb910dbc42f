//! The engine's counters in a timeline. Each sample holds what they have gained since the last, so
//! a file that is cut short loses only its end. `bfrun report` reads them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bluefog_engine::{PeerStats, Stats};
use bluefog_trace::Counters;

use crate::communicator::{Communicator, Driver};

const PERIOD: Duration = Duration::from_millis(100);
/// A rank that only computes is sampled after this fraction of the time for which it has done so.
const IDLE_FRACTION: u32 = 16;

/// Why a sample is asked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Tick,
    Flush,
    End,
}

pub(super) struct Sampler {
    /// It does not keep the communicator alive.
    driver: Weak<Driver>,
    /// As of the last sample.
    stats: Stats,
    last_look: Instant,
    last_news: Instant,
}

impl Sampler {
    pub fn new(communicator: &Communicator) -> Self {
        communicator.driver.inspect(|it| it.meter().clock_samples = Some(Default::default()));
        let (driver, now) = (Arc::downgrade(&communicator.driver), Instant::now());
        Self { driver, stats: communicator.stats(), last_look: now, last_news: now }
    }

    /// The time and the counters of a sample, if one is due.
    pub fn sample(&mut self, occasion: Occasion) -> Option<(Instant, Counters)> {
        let is_tick = occasion == Occasion::Tick;
        if is_tick && self.last_look.elapsed() < PERIOD {
            return None;
        }
        let (new, clock_samples) = self.driver.upgrade()?.inspect(|engine| {
            let (meter, next) =
                (engine.meter(), (occasion != Occasion::End).then(Default::default));
            (meter.read(), std::mem::replace(&mut meter.clock_samples, next).unwrap_or_default().0)
        });
        let (old, now) = (&self.stats, Instant::now());
        self.last_look = now;
        if new != (Stats { computing: new.computing, ..old.clone() }) || !clock_samples.is_empty() {
            self.last_news = now;
        } else if is_tick && new.computing - old.computing < (now - self.last_news) / IDLE_FRACTION
        {
            return None;
        }
        let peers = new.peers.iter().filter_map(|(rank, new)| {
            let old = old.peers.get(rank).copied().unwrap_or_default();
            let PeerStats { sent, received, waited } = *new;
            let gains = (sent - old.sent, received - old.received, micros(waited - old.waited));
            (*new != old).then_some((*rank, gains.0, gains.1, gains.2))
        });
        let clock_samples = clock_samples.iter().flat_map(|(rank, clock_samples)| {
            let ago = move |then: Instant| micros(now - then);
            clock_samples.iter().map(move |it| (*rank, it.id, ago(it.opened), ago(it.agreed)))
        });
        let counters = Counters {
            calls: new.calls - old.calls,
            computing: micros(new.computing - old.computing),
            transferring: micros(new.transferring - old.transferring),
            waiting: micros(new.waiting - old.waiting),
            peers: peers.collect(),
            clock_samples: clock_samples.collect(),
            arrivals: new.arrivals[old.arrivals.len()..].to_vec(),
            losses: new.losses[old.losses.len()..].to_vec(),
        };
        self.stats = new;
        Some((now, counters))
    }
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
