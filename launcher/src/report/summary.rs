//! Combines the ranks' records: who sent what, who waited for whom, and which rank was slowest.

use std::collections::{BTreeMap, HashMap};

use bluefog_trace::Rank;

use super::clocks::{Clock, align};
use super::error::ReportError;
use super::figures::{duration, size};
use super::files::{Found, Source};
use super::record::{Label, Record, Total};
use crate::words::{counted, listed};

/// A value for each directed pair of ranks that has one above zero.
pub type Edges = BTreeMap<(Rank, Rank), f64>;

/// A rank whose timeline was found.
pub struct Member {
    pub source: Source,
    pub record: Record,
    pub clock: Clock,
}

pub struct Summary {
    pub size: usize,
    pub members: BTreeMap<Rank, Member>,
    /// In microseconds since the Unix epoch, by the lowest rank's clock.
    pub start: f64,
    pub length: f64,
    /// From sender to receiver.
    pub bytes: Edges,
    /// From the rank that waited to the one that was late.
    pub waits: Edges,
    /// What is missing from it, and why.
    pub notices: Vec<String>,
}

impl Summary {
    pub fn read(Found { sources, mut notices }: Found) -> Result<Self, ReportError> {
        let (size, mut members) = (sources[0].header.size, BTreeMap::new());
        for file in sources {
            let record = Record::read(&file)
                .map_err(|source| ReportError::Unreadable { path: file.path.clone(), source })?;
            if record.damaged_lines > 0 {
                let lines = counted(record.damaged_lines, "damaged line");
                notices.push(format!("{} is read without {lines}", file.path.display()));
            }
            members
                .insert(file.header.rank, Member { source: file, record, clock: Clock::default() });
        }
        let missing: Vec<_> = (0..size).filter(|rank| !members.contains_key(rank)).collect();
        if !missing.is_empty() {
            let (s, ranks) = (if missing.len() > 1 { "s" } else { "" }, listed(&missing, ", "));
            let why = "each rank writes on its own host";
            notices.push(format!("there is no timeline of rank{s} {ranks}; {why}"));
        }
        let clocks =
            align(&members.iter().map(|(&rank, it)| (rank, &it.record.clock_samples)).collect());
        members.values_mut().zip(clocks.into_values()).for_each(|(it, clock)| it.clock = clock);
        let starts = members.values().map(|it| it.clock.correct(it.source.start));
        let ends = members.values().map(|it| it.clock.correct(it.record.end));
        let start = starts.fold(f64::MAX, f64::min);
        let length = ends.fold(start + 1.0, f64::max) - start;
        let (bytes, waits) = edges(&members);
        Ok(Self { size, members, start, length, bytes, waits, notices })
    }

    /// How far into the run a member's own time is.
    pub fn since_start(&self, member: &Member, time: f64) -> f64 {
        time - self.start + member.clock.offset(time)
    }

    pub fn overview(&self) -> String {
        let events = self.members.values().map(|it| it.record.events).sum();
        let (ranks, events) = (counted(self.size, "rank"), counted(events, "event"));
        let (length, bytes) = (duration(self.length), size(self.bytes.values().sum()));
        format!("{ranks}, {length}, {events}, {bytes} sent")
    }

    /// The rank that held the others up longest, beyond what it waited itself; the sum of their
    /// waits for it; and its own. A rank that only passes a delay on waits as long as it holds up.
    pub fn slowest(&self) -> Option<(Rank, f64, f64)> {
        let [mut caused, mut own, mut longest] = [(); 3].map(|()| vec![0.0; self.size]);
        for (&(waiter, late), time) in &self.waits {
            caused[late] += time;
            own[waiter] += time;
        }
        // Ranks that wait side by side lose one stretch of time, and not the sum of their waits.
        for &(waiter, late) in self.waits.keys() {
            longest[late] = f64::max(longest[late], own[waiter]);
        }
        let delays = (0..self.size).map(|it| (it, caused[it].min(longest[it]) - own[it]));
        let (rank, _) = delays.filter(|it| it.1 > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((rank, caused[rank], own[rank]))
    }

    pub fn verdict(&self) -> String {
        let Some((rank, caused, own)) = self.slowest() else {
            return "No rank kept the others waiting.".into();
        };
        let own = match self.members.contains_key(&rank) {
            true => format!(", and it waited {} for them", duration(own)),
            false => ". It has no timeline, and may only have passed a delay on".into(),
        };
        let caused = duration(caused);
        format!("The slowest is rank {rank}: the others waited {caused} for it in all{own}.")
    }

    /// For each lost rank, when the first other noted that, and the reason.
    pub fn losses(&self) -> BTreeMap<Rank, (f64, &str)> {
        let mut losses = BTreeMap::new();
        for member in self.members.values() {
            for (time, rank, reason) in &member.record.losses {
                let time = self.since_start(member, *time);
                let first = losses.entry(*rank).or_insert((time, reason.as_str()));
                first.0 = first.0.min(time);
            }
        }
        losses
    }

    /// All ranks get the same distances, so these are of the one that has the most.
    pub fn consensus(&self) -> Vec<(f64, Option<f64>)> {
        let fullest = self.members.values().rev().max_by_key(|it| it.record.consensus.len());
        let points = fullest.into_iter().flat_map(|member| {
            let own = member.record.consensus.iter();
            own.map(move |&(time, distance)| (self.since_start(member, time), distance))
        });
        points.collect()
    }

    /// Over all ranks, the longest in total first.
    pub fn activities(&self) -> Vec<(&Label, Total)> {
        let mut totals: HashMap<_, Total> = HashMap::new();
        for (label, total) in self.members.values().flat_map(|it| &it.record.activities) {
            totals.entry(label).or_default().add(*total);
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by(|a, b| b.1.time.total_cmp(&a.1.time).then(a.0.cmp(b.0)));
        totals
    }
}

/// Both ends count an edge's bytes. The larger count stands, since either file may be cut short.
fn edges(members: &BTreeMap<Rank, Member>) -> (Edges, Edges) {
    let (mut bytes, mut waits) = (Edges::new(), Edges::new());
    let raise = |edges: &mut Edges, edge: (Rank, Rank), value: f64| {
        if value > 0.0 && edge.0 != edge.1 {
            edges.entry(edge).and_modify(|it| *it = it.max(value)).or_insert(value);
        }
    };
    for (&rank, member) in members {
        for (&other, peer) in &member.record.peers {
            raise(&mut bytes, (rank, other), peer.sent as f64);
            raise(&mut bytes, (other, rank), peer.received as f64);
            raise(&mut waits, (rank, other), peer.waited);
        }
    }
    (bytes, waits)
}
