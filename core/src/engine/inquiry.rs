//! Finding out why a call waits, and whether it always will.
//!
//! A probe travels along claims that their receivers have yet to reach. Each such rank either
//! computes, which ends the trail, or is itself held up by a call, along whose claims the probe
//! goes on. One that comes back to its origin has found a deadlock (Chandy, Misra and Haas, 1983).

use std::collections::BTreeMap;

use super::{Engine, Handle};
use crate::link::Frame;
use crate::wire::{Body, Doing, Key, Message, Probe, Step, shortened};
use crate::{Fault, Rank};

/// The most ranks that a message names side by side, and the longest chain of waits.
const BREADTH: usize = 4;
const DEPTH: usize = 4;

/// The latest question about one call.
pub(super) struct Inquiry {
    serial: u64,
    /// Where the call stood. The findings hold only while it still does.
    step: Step,
    sightings: BTreeMap<Rank, Doing>,
    activity: u64,
    is_circular: bool,
}

/// The call in which the program waits.
#[derive(Clone, Copy)]
pub(super) struct Blocked {
    id: u64,
    /// Whether the program has no other thread, which could make another call meanwhile.
    is_alone: bool,
}

/// Why a call waits.
#[derive(Debug)]
pub struct Diagnosis {
    rank: Rank,
    /// The operation, with its name if it has one.
    pub call: String,
    /// As in "rank 2, which is computing".
    pub awaited: String,
    /// The rank at the end of the chain of waits.
    pub culprit: Option<Rank>,
    /// How many calls the ranks that have answered have ever made.
    pub activity: u64,
    /// Whether the wait can never end.
    pub is_deadlock: bool,
}

impl Diagnosis {
    /// The fault of giving up; `how` completes "rank 0 ... for".
    pub(crate) fn into_fault(self, how: &str) -> Fault {
        let reason = shortened(format!("rank {} {how} for {}", self.rank, self.awaited));
        Fault::Stall { rank: self.culprit, reason }
    }
}

fn ranks(ranks: &[Rank]) -> String {
    let names: Vec<_> = ranks.iter().map(Rank::to_string).collect();
    format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, names.join(", "))
}

/// Describes the chain of waits from `peer` on, and gives its last rank.
fn follow(sightings: &BTreeMap<Rank, Doing>, origin: Rank, mut peer: Rank) -> (String, Rank) {
    let mut text = format!("rank {peer}");
    for depth in 0..DEPTH {
        let awaited = match sightings.get(&peer) {
            None if depth == 0 => return (text + ", which does not answer", peer),
            None => break,
            Some(Doing::Computing) => return (text + ", which is computing", peer),
            Some(Doing::Taking(awaited)) if awaited.is_empty() => {
                return (text + ", which has made the call and waits for a mutex or its GPU", peer);
            }
            Some(Doing::Taking(awaited)) => {
                text += ", which waits in the same call";
                awaited
            }
            Some(Doing::Waiting(call, awaited)) => {
                text += &format!(", which waits in {call}");
                awaited
            }
        };
        if awaited.is_empty() {
            return (text, peer);
        }
        match awaited.iter().find(|rank| sightings.contains_key(rank)) {
            Some(&next) if !awaited.contains(&origin) => {
                (text, peer) = (format!("{text} for rank {next}"), next);
            }
            _ => {
                text += &format!(" for {}", ranks(awaited));
                peer = if awaited.contains(&origin) { peer } else { awaited[0] };
                break;
            }
        }
    }
    // Ranks further along the same call do not report.
    match sightings.iter().find(|(_, doing)| **doing == Doing::Computing) {
        Some((&rank, _)) => (format!("{text}, while rank {rank} is computing"), rank),
        None => (text, peer),
    }
}

impl Engine {
    /// Says that the program waits for this call, or for none.
    pub fn set_blocked(&mut self, blocked: Option<(&Handle, bool)>) {
        self.blocked = blocked.map(|(handle, is_alone)| Blocked { id: handle.id, is_alone });
    }

    /// Asks why the call waits. Give the ranks a moment, and then call `diagnose`.
    pub fn inquire(&mut self, handle: &Handle) {
        self.inquiries += 1;
        let probe = Probe { origin: self.desk.rank, serial: self.inquiries };
        if let Some(task) = self.tasks.get_mut(&handle.id) {
            let (step, (sightings, activity, is_circular)) =
                (task.transfer.step, Default::default());
            task.inquiry = Some(Box::new(Inquiry {
                serial: probe.serial,
                step,
                sightings,
                activity,
                is_circular,
            }));
            self.pass_on(handle.id, probe);
        }
    }

    fn pass_on(&mut self, id: u64, probe: Probe) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        if task.probes.insert(probe.origin, probe.serial) != Some(probe.serial) {
            for (peer, key) in task.transfer.awaited() {
                let message = Message { key, step: task.transfer.step, body: Body::Probe(probe) };
                self.desk.outbox.send(peer, message);
            }
        }
    }

    pub(super) fn hear_probe(&mut self, frame: &Frame, probe: Probe) {
        let (Message { key, step, .. }, rank) = (&frame.message, self.desk.rank);
        let mut early = self.desk.early.get(key).into_iter().flatten();
        let is_unreached = early.any(|it| (it.from, it.message.step) == (frame.from, *step));
        let holder = self.desk.holders.get(key).and_then(|id| self.tasks.get_key_value(id));
        let blocked = self.blocked.and_then(|blocked| self.tasks.get_key_value(&blocked.id));
        let awaited =
            |task: &super::Task| task.transfer.awaited().map(|it| it.0).take(BREADTH).collect();
        let (doing, obstacle) = match (holder, blocked) {
            (Some((&id, task)), _) => {
                // A claim from a later view waits only for news that is on its way.
                (
                    Doing::Taking(awaited(task)),
                    Some(id).filter(|_| step.snapshot == task.transfer.step.snapshot),
                )
            }
            (None, _) if !is_unreached => (Doing::Taking(Vec::new()), None),
            (None, Some((&id, task))) => {
                let is_alone = self.blocked.is_some_and(|blocked| blocked.is_alone);
                (Doing::Waiting(task.title(), awaited(task)), is_alone.then_some(id))
            }
            (None, None) => (Doing::Computing, None),
        };
        let is_telling = frame.from == probe.origin || !matches!(doing, Doing::Taking(_));
        if is_telling && probe.origin != rank && probe.origin < self.place.size {
            let sighting = Body::Sighting { serial: probe.serial, calls: self.calls, doing };
            self.desk.outbox.send(probe.origin, Message::about(Key::of_epoch(0), sighting));
        }
        let Some(id) = obstacle.filter(|_| is_unreached) else { return };
        let inquiry = self.tasks.get_mut(&id).and_then(|task| task.inquiry.as_mut());
        match inquiry.filter(|inquiry| (rank, inquiry.serial) == (probe.origin, probe.serial)) {
            Some(inquiry) => inquiry.is_circular = true,
            None => self.pass_on(id, probe),
        }
    }

    pub(super) fn hear_sighting(&mut self, rank: Rank, serial: u64, calls: u64, doing: Doing) {
        let mut inquiries = self.tasks.values_mut().filter_map(|task| task.inquiry.as_mut());
        if let Some(inquiry) = inquiries.find(|inquiry| inquiry.serial == serial) {
            let is_new = inquiry.sightings.insert(rank, doing).is_none();
            inquiry.activity = inquiry.activity.wrapping_add(calls * u64::from(is_new));
        }
    }

    /// What the last inquiry has found so far; `None` if the call has ended.
    pub fn diagnose(&self, handle: &Handle) -> Option<Diagnosis> {
        let task = self.tasks.get(&handle.id)?;
        let mut peers: Vec<_> = task.transfer.awaited().map(|(peer, _)| peer).collect();
        peers.dedup();
        let inquiry = task.inquiry.as_ref().filter(|inquiry| inquiry.step == task.transfer.step);
        let is_deadlock = !peers.is_empty() && inquiry.is_some_and(|inquiry| inquiry.is_circular);
        let chains = peers.iter().take(BREADTH).map(|&peer| match inquiry {
            Some(inquiry) => follow(&inquiry.sightings, self.desk.rank, peer),
            None => (format!("rank {peer}"), peer),
        });
        let (mut chains, culprits): (Vec<_>, Vec<_>) = chains.unzip();
        match peers.len() {
            0 => chains.push("a mutex, an earlier call on its window, or its GPU".into()),
            count if count > BREADTH => chains.push(format!("{} more", count - BREADTH)),
            _ => {}
        }
        let awaited = chains.join("; and for ");
        let is_waiting = |rank: &&Rank| {
            let doing = inquiry.and_then(|inquiry| inquiry.sightings.get(rank));
            doing.is_some_and(|doing| *doing != Doing::Computing)
        };
        let (rank, call, culprit) =
            (self.desk.rank, task.title(), culprits.iter().min_by_key(is_waiting).copied());
        let activity = inquiry.map_or(0, |inquiry| inquiry.activity);
        Some(Diagnosis { rank, call, awaited, culprit, activity, is_deadlock })
    }
}
