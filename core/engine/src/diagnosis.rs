//! Putting into words why a call waits, from the replies to a probe. See `deadlock.rs`.

use std::collections::BTreeMap;

use crate::wire::{Activity, Step, shortened};
use crate::{Fault, Rank};

/// The most ranks that a message names side by side.
pub(crate) const BREADTH: usize = 4;
/// The longest chain of waits that it follows.
const DEPTH: usize = 4;

/// What the latest probe of one call has found so far.
#[derive(Default)]
pub(crate) struct Findings {
    /// Identifies the probe.
    pub serial: u64,
    /// Where the call stood. The findings hold only while it still does.
    pub step: Step,
    pub replies: BTreeMap<Rank, Activity>,
    pub total_calls: u64,
    /// Whether the probe has come back to this call.
    pub is_circular: bool,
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
    pub total_calls: u64,
    /// Whether the wait can never end.
    pub is_deadlock: bool,
}

impl Diagnosis {
    /// For the `call` of `rank`, which waits for `peers`.
    pub(crate) fn new(
        rank: Rank,
        call: String,
        mut peers: Vec<Rank>,
        findings: Option<&Findings>,
    ) -> Self {
        peers.dedup();
        let is_deadlock =
            !peers.is_empty() && findings.is_some_and(|findings| findings.is_circular);
        let chains = peers.iter().take(BREADTH).map(|&peer| match findings {
            Some(findings) => follow(&findings.replies, rank, peer),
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
            let activity = findings.and_then(|findings| findings.replies.get(rank));
            activity.is_some_and(|activity| *activity != Activity::Computing)
        };
        let culprit = culprits.iter().min_by_key(is_waiting).copied();
        let total_calls = findings.map_or(0, |findings| findings.total_calls);
        Self { rank, call, awaited, culprit, total_calls, is_deadlock }
    }

    /// The fault of giving up; `how` completes "rank 0 ... for".
    pub fn into_fault(self, how: &str) -> Fault {
        let reason = shortened(format!("rank {} {how} for {}", self.rank, self.awaited));
        Fault::Stall { rank: self.culprit, reason }
    }
}

fn ranks(ranks: &[Rank]) -> String {
    let names: Vec<_> = ranks.iter().map(Rank::to_string).collect();
    format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, names.join(", "))
}

/// Describes the chain of waits from `peer` on, and gives its last rank.
fn follow(replies: &BTreeMap<Rank, Activity>, origin: Rank, mut peer: Rank) -> (String, Rank) {
    let mut text = format!("rank {peer}");
    for depth in 0..DEPTH {
        let awaited = match replies.get(&peer) {
            None if depth == 0 => return (text + ", which does not answer", peer),
            None => break,
            Some(Activity::Computing) => return (text + ", which is computing", peer),
            Some(Activity::InCall(awaited)) if awaited.is_empty() => {
                return (text + ", which has made the call and waits for a mutex or its GPU", peer);
            }
            Some(Activity::InCall(awaited)) => {
                text += ", which waits in the same call";
                awaited
            }
            Some(Activity::Waiting(call, awaited)) => {
                text += &format!(", which waits in {call}");
                awaited
            }
        };
        if awaited.is_empty() {
            return (text, peer);
        }
        match awaited.iter().find(|rank| replies.contains_key(rank)) {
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
    match replies.iter().find(|(_, activity)| **activity == Activity::Computing) {
        Some((&rank, _)) => (format!("{text}, while rank {rank} is computing"), rank),
        None => (text, peer),
    }
}
