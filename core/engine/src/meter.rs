//! What a rank has sent and received, and where its time has gone.
//!
//! Nothing that the engine does depends on this. Reading the clock would slow a small call, so a
//! wait is timed only from the first time that its driver reads the clock anyway.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::{Clock, ClockSamples, Rank, Signature};

/// Sending and summing this many bytes takes about a microsecond.
const SMALL: usize = 4 << 10;

/// What has passed between a rank and one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerStats {
    /// Bytes of data on any link or between GPUs, without headers.
    pub sent: u64,
    /// The same, from the peer.
    pub received: u64,
    /// The peer's share of [`Stats::waiting`]. Peers that are late together get equal shares.
    pub waited: Duration,
}

/// A rank's counters. The three times add up to the communicator's age.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The operations that the program has started.
    pub calls: u64,
    /// No thread was held up by a call, though data may have moved in the background.
    pub computing: Duration,
    /// A thread was held up by a call whose peers had all made it too.
    pub transferring: Duration,
    /// A thread was held up by a peer that had yet to make the call, or by a window's lock.
    pub waiting: Duration,
    /// Only those with which this rank has had to do.
    pub peers: BTreeMap<Rank, PeerStats>,
    /// The ranks that have been lost, oldest first, each with the reason.
    pub losses: Vec<(Rank, String)>,
    /// The ranks that have been admitted since this one started, oldest first.
    pub arrivals: Vec<Rank>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Computing,
    Transferring,
    Waiting,
}

/// Keeps a rank's [`Stats`].
pub struct Meter {
    pub(crate) clock: Clock,
    pub(crate) stats: Stats,
    phase: Phase,
    /// The peers that share the blame for this phase.
    late: Vec<Rank>,
    /// Up to when time has been counted.
    counted: Instant,
    /// Samples are kept only while this is `Some`, as it is for a timeline.
    pub clock_samples: Option<ClockSamples>,
}

impl Meter {
    pub(crate) fn new(clock: Clock) -> Self {
        let (stats, phase, late, clock_samples) = Default::default();
        Self { counted: clock(), clock, stats, phase, late, clock_samples }
    }

    pub(crate) fn peer(&mut self, peer: Rank) -> &mut PeerStats {
        self.stats.peers.entry(peer).or_default()
    }

    /// A thread is about to wait for a call with this signature, so the program stops computing.
    pub fn hold_for(&mut self, signature: &Signature) {
        if signature.form.as_ref().is_some_and(|form| form.bytes() > SMALL) {
            self.enter(Phase::Transferring, (self.clock)());
        }
    }

    /// The last thread has gone back to the program.
    pub fn release(&mut self) {
        if self.phase != Phase::Computing {
            self.enter(Phase::Computing, (self.clock)());
        }
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        self.count_until(now);
        self.phase = phase;
        self.late.clear();
    }

    fn count_until(&mut self, now: Instant) {
        let since = std::mem::replace(&mut self.counted, now);
        let (stats, time) = (&mut self.stats, now - since);
        *match self.phase {
            Phase::Computing => &mut stats.computing,
            Phase::Transferring => &mut stats.transferring,
            Phase::Waiting => &mut stats.waiting,
        } += time;
        for &peer in &self.late {
            stats.peers.entry(peer).or_default().waited += time / self.late.len() as u32;
        }
    }

    /// Notes what holds up the call that the program waits for: the `late` peers, or with
    /// `is_waiting` false only the transfer of its data.
    pub(crate) fn note_hold_up<Late: Iterator<Item = Rank>>(
        &mut self,
        is_waiting: bool,
        late: impl Fn() -> Late,
        now: Instant,
    ) {
        let phase = if is_waiting { Phase::Waiting } else { Phase::Transferring };
        if phase != self.phase || !late().eq(self.late.iter().copied()) {
            self.enter(phase, now);
            self.late.extend(late());
        }
    }

    /// The counters as of now.
    pub fn read(&mut self) -> Stats {
        self.count_until((self.clock)());
        self.stats.clone()
    }
}
