//! What one rank's timeline adds up to. Its times are by that rank's own clock.

use std::collections::{BTreeMap, HashMap};
use std::io;

use bluefog_trace::{Counters, Ending, Event, Mark, Rank};

use super::clocks::{ClockSample, ClockSamples};
use super::files::Source;

/// A value for each of [`PHASES`].
pub type Phases = [f64; 3];
/// What a rank can be doing.
pub const PHASES: [&str; 3] = ["computing", "transferring", "waiting"];

pub fn phases(counters: &Counters) -> Phases {
    [counters.computing, counters.transferring, counters.waiting]
}

/// An activity's name, and that of its tensor.
pub type Label = (String, String);

/// A rank has come or gone.
#[derive(Clone)]
pub struct Change {
    pub time: f64,
    pub rank: Rank,
    /// Why it was lost. `None` for an arrival.
    pub loss: Option<String>,
}

#[derive(Default)]
pub struct Peer {
    pub sent: u64,
    pub received: u64,
    pub waited: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub count: u64,
    pub time: f64,
    pub longest: f64,
}

impl Total {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.time += other.time;
        self.longest = self.longest.max(other.longest);
    }
}

#[derive(Default)]
pub struct Record {
    /// The time of its last event.
    pub end: f64,
    /// `None` if the file just stops.
    pub ending: Option<Ending>,
    pub events: usize,
    pub damaged_lines: usize,
    pub calls: u64,
    pub phases: Phases,
    /// The time of each sample, and how the stretch before it was spent.
    pub stretches: Vec<(f64, Phases)>,
    pub peers: BTreeMap<Rank, Peer>,
    pub clock_samples: ClockSamples,
    /// The arrivals and losses, each with the time at which it heard of that.
    pub changes: Vec<Change>,
    pub consensus: Vec<(f64, Option<f64>)>,
    pub activities: HashMap<Label, Total>,
    /// The activities that have not ended, in the order in which they began, and when they did.
    pub unfinished: BTreeMap<u64, (f64, Label)>,
}

impl Record {
    pub fn read(source: &Source) -> io::Result<Self> {
        let mut record = Self { end: source.start, ..Self::default() };
        record.clock_samples.host.clone_from(&source.header.host);
        record.damaged_lines = source.read(|time, event| {
            record.end = record.end.max(time);
            match event {
                Event::Mark(mark) => record.add_mark(time, mark),
                Event::Counters(sample) => record.add_sample(time, sample),
                Event::Consensus(it) => record.consensus.push((time, it.distance)),
                Event::Ending(ending) => record.ending = Some(ending),
                Event::Header(_) => {}
            }
            Ok(())
        })?;
        Ok(record)
    }

    fn add_mark(&mut self, time: f64, mark: Mark) {
        self.events += 1;
        if matches!(mark.phase, 'B' | 'b') {
            self.unfinished.insert(mark.id, (time, (mark.name.into(), mark.tensor.into())));
        } else if let Some((start, label)) = self.unfinished.remove(&mark.id) {
            let total = Total { count: 1, time: time - start, longest: time - start };
            self.activities.entry(label).or_default().add(total);
        }
    }

    fn add_sample(&mut self, time: f64, sample: Counters) {
        self.calls = self.calls.saturating_add(sample.calls);
        // The program may call `init` again after `shutdown`.
        self.ending = None;
        self.phases.iter_mut().zip(phases(&sample)).for_each(|(total, gain)| *total += gain);
        self.stretches.push((time, phases(&sample)));
        for (rank, sent, received, waited) in sample.peers {
            let peer = self.peers.entry(rank).or_default();
            peer.sent = peer.sent.saturating_add(sent);
            peer.received = peer.received.saturating_add(received);
            peer.waited += waited;
        }
        for (rank, id, opened, agreed) in sample.clock_samples {
            let sample = ClockSample { opened: time - opened, agreed: time - agreed };
            self.clock_samples.by_peer.entry(rank).or_default().insert(id, sample);
        }
        let arrivals = sample.arrivals.into_iter().map(|rank| (rank, None));
        let changes = arrivals.chain(sample.losses.into_iter().map(|it| (it.0, Some(it.1))));
        self.changes.extend(changes.map(|(rank, loss)| Change { time, rank, loss }));
    }
}
