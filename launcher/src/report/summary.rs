//! Combines the ranks' records: who sent what, who waited for whom, and which rank was slowest.

use std::collections::{BTreeMap, HashMap};

use bluefog_trace::Rank;

use super::clocks::{Clock, align};
use super::error::ReportError;
use super::figures::{duration, size};
use super::files::{Found, Source};
use super::record::{Change, Label, Record, Total};
use crate::values::MAX_RANKS;
use crate::words::{counted, listed};

/// A value for each directed pair of ranks that has one above zero.
pub type Edges = BTreeMap<(Rank, Rank), f64>;

/// A process whose timeline was found. Several may have had one rank, one after another.
pub struct Member {
    pub rank: Rank,
    pub source: Source,
    pub record: Record,
    pub clock: Clock,
}

pub struct Summary {
    pub size: usize,
    /// In order of rank, and then of start.
    pub members: Vec<Member>,
    /// In order, and timed from the run's start.
    pub changes: Vec<Change>,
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
        let mut members = Vec::new();
        for file in sources {
            let record = Record::read(&file)
                .map_err(|source| ReportError::Unreadable { path: file.path.clone(), source })?;
            if record.damaged_lines > 0 {
                let lines = counted(record.damaged_lines, "damaged line");
                notices.push(format!("{} is read without {lines}", file.path.display()));
            }
            members.push(Member {
                rank: file.header.rank,
                source: file,
                record,
                clock: Clock::default(),
            });
        }
        let sizes = members.iter().flat_map(|it| {
            let changed =
                it.record.changes.iter().filter(|it| it.loss.is_none() && it.rank < MAX_RANKS);
            changed.map(|it| it.rank + 1).chain([it.source.header.size])
        });
        let size = sizes.max().unwrap_or(0);
        members.iter_mut().for_each(|it| it.record.peers.retain(|&peer, _| peer < size));
        let missing =
            Vec::from_iter((0..size).filter(|&rank| members.iter().all(|it| it.rank != rank)));
        if !missing.is_empty() {
            let (s, ranks) = (if missing.len() > 1 { "s" } else { "" }, listed(&missing, ", "));
            let why = "each rank writes on its own host";
            notices.push(format!("there is no timeline of rank{s} {ranks}; {why}"));
        }
        let clocks =
            align(&Vec::from_iter(members.iter().map(|it| (it.rank, &it.record.clock_samples))));
        members.iter_mut().zip(clocks).for_each(|(it, clock)| it.clock = clock);
        let starts = members.iter().map(|it| it.clock.correct(it.source.start));
        let ends = members.iter().map(|it| it.clock.correct(it.record.end));
        let start = starts.fold(f64::MAX, f64::min);
        let length = ends.fold(start + 1.0, f64::max) - start;
        let (bytes, waits) = edges(&members);
        let changes = changes(&members, start);
        Ok(Self { size, members, changes, start, length, bytes, waits, notices })
    }

    /// How far into the run a member's own time is.
    pub fn since_start(&self, member: &Member, time: f64) -> f64 {
        time - self.start + member.clock.offset(time)
    }

    pub fn overview(&self) -> String {
        let events = self.members.iter().map(|it| it.record.events).sum();
        let (ranks, events) = (counted(self.size, "rank"), counted(events, "event"));
        let (length, bytes) = (duration(self.length), size(self.bytes.values().sum()));
        let arrivals = self.changes.iter().filter(|it| it.loss.is_none()).count();
        let changes = match arrivals {
            0 => String::new(),
            _ => format!("; {arrivals} came and {} went", self.changes.len() - arrivals),
        };
        format!("{ranks}, {length}, {events}, {bytes} sent{changes}")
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
        let own = match self.members.iter().any(|it| it.rank == rank) {
            true => format!(", and it waited {} for them", duration(own)),
            false => ". It has no timeline, and may only have passed a delay on".into(),
        };
        let caused = duration(caused);
        format!("The slowest is rank {rank}: the others waited {caused} for it in all{own}.")
    }

    /// The process that a loss is about, if its timeline was found.
    pub fn member_lost_in(&self, loss: &Change) -> Option<&Member> {
        // Its successor may have started before the loss was noted, but was admitted only after.
        let entry = |member: &Member| {
            let first = member.record.changes.first();
            let own = first.filter(|it| it.loss.is_none() && member.source.is_of_newcomer());
            own.map(|it| self.since_start(member, it.time))
        };
        let was_member = |it: &&Member| {
            entry(it).map_or(!it.source.is_of_newcomer(), |entry| entry <= loss.time)
        };
        self.members.iter().filter(|it| it.rank == loss.rank).rfind(was_member)
    }

    /// Whether the last news of a rank is that it was lost.
    pub fn is_lost(&self, rank: Rank) -> bool {
        self.changes.iter().rfind(|it| it.rank == rank).is_some_and(|it| it.loss.is_some())
    }

    /// All ranks get the same distances, so these are of the one that has the most.
    pub fn consensus(&self) -> Vec<(f64, Option<f64>)> {
        let fullest = self.members.iter().rev().max_by_key(|it| it.record.consensus.len());
        let points = fullest.into_iter().flat_map(|member| {
            let own = member.record.consensus.iter();
            own.map(move |&(time, distance)| (self.since_start(member, time), distance))
        });
        points.collect()
    }

    /// Over all ranks, the longest in total first.
    pub fn activities(&self) -> Vec<(&Label, Total)> {
        let mut totals: HashMap<_, Total> = HashMap::new();
        for (label, total) in self.members.iter().flat_map(|it| &it.record.activities) {
            totals.entry(label).or_default().add(*total);
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by(|a, b| b.1.time.total_cmp(&a.1.time).then(a.0.cmp(b.0)));
        totals
    }
}

/// Each arrival and loss once, as of the first member that noted it. A rank's two kinds alternate.
fn changes(members: &[Member], start: f64) -> Vec<Change> {
    let noted = members.iter().flat_map(|member| {
        let own = member.record.changes.iter().cloned();
        own.map(|it| Change { time: member.clock.correct(it.time) - start, ..it })
    });
    let (mut changes, mut is_lost) = (Vec::from_iter(noted), HashMap::new());
    changes.sort_by(|a, b| a.time.total_cmp(&b.time));
    changes.retain(|it| is_lost.insert(it.rank, it.loss.is_some()) != Some(it.loss.is_some()));
    changes
}

/// Both ends count an edge's bytes. The larger count stands, since either file may be cut short.
fn edges(members: &[Member]) -> (Edges, Edges) {
    let [mut sent, mut received, mut waits] = [(); 3].map(|()| Edges::new());
    let add = |edges: &mut Edges, edge: (Rank, Rank), value: f64| {
        if value > 0.0 && edge.0 != edge.1 {
            *edges.entry(edge).or_default() += value;
        }
    };
    for &Member { rank, ref record, .. } in members {
        for (&other, peer) in &record.peers {
            add(&mut sent, (rank, other), peer.sent as f64);
            add(&mut received, (other, rank), peer.received as f64);
            add(&mut waits, (rank, other), peer.waited);
        }
    }
    for (edge, value) in received {
        sent.entry(edge).and_modify(|it| *it = it.max(value)).or_insert(value);
    }
    (sent, waits)
}
