//! Which calls this rank has made, and what to tell a peer that comes for one of them too late.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Among;
use super::edge::judge_stray;
use crate::wire::{Claim, Key, Step};
use crate::{Fault, Rank, Signature};
use bluefog_membership::Snapshot;

/// How many ended calls are remembered. A claim for an older one gets a less precise refusal.
const REMEMBERED: usize = 256;

/// A call that has ended.
pub(super) struct Record {
    pub key: Key,
    pub signature: Signature,
    pub among: Option<Among>,
    pub stamp: u64,
    /// The first step that it did not begin.
    pub next: Step,
    pub fault: Option<Fault>,
}

#[derive(Default)]
pub(super) struct Ledger {
    epoch: u64,
    counts: FxHashMap<u64, u64>,
    /// The sum of the digests of the calls that all ranks make, from the last unnamed one on.
    history: u64,
    /// How many such calls this epoch has had.
    pub calls: u64,
    requests: u64,
    records: VecDeque<Record>,
    /// Stands for the stamp of a call that is no longer remembered.
    pub forgotten_stamp: u64,
}

/// The lane of the calls under a name.
pub(super) fn lane(name: Option<&str>) -> u64 {
    name.map_or(0, |name| xxh3_64_with_seed(name.as_bytes(), 1))
}

/// The lane of `join`, which the ranks reach after different numbers of calls.
pub(super) const JOIN_LANE: u64 = 1;

/// The lane of those calls on one directed edge.
pub(super) fn edge_lane(lane: u64, sender: Rank, receiver: Rank) -> u64 {
    let ends = [sender as u64, receiver as u64].map(u64::to_le_bytes);
    xxh3_64_with_seed(ends.as_flattened(), lane)
}

impl Ledger {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn begin_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.counts.clear();
        (self.history, self.calls) = (0, 0);
    }

    pub fn take_key(&mut self, lane: u64) -> Key {
        let count = self.counts.entry(lane).or_default();
        *count += 1;
        Key { epoch: self.epoch, lane, count: *count - 1 }
    }

    /// Notes a call that all ranks make. Ranks get the same value for it only if they have started
    /// the same calls, and so as many, since the same unnamed call. Those have one order on all ranks,
    /// so starting afresh at each is safe, and forgives a named call that some rank has left out.
    pub fn add_to_history(&mut self, key: Key) -> u64 {
        if key.lane == lane(None) {
            self.history = 0;
        }
        self.calls += 1;
        let words = [key.lane, key.count].map(u64::to_le_bytes);
        self.history =
            self.history.wrapping_add(xxh3_64_with_seed(words.as_flattened(), key.epoch));
        self.history
    }

    pub fn take_request_key(&mut self, rank: Rank) -> Key {
        self.requests += 1;
        Key::of_request(rank, self.requests)
    }

    /// Whether this rank has yet to reach `key`. Nothing comes before its request.
    pub fn is_ahead(&self, key: Key) -> bool {
        !key.is_request()
            && (key.epoch, key.count)
                >= (self.epoch, self.counts.get(&key.lane).copied().unwrap_or(0))
    }

    pub fn record(&mut self, record: Record) {
        if record.key.is_request() && record.fault.is_none() {
            return;
        }
        if self.records.len() == REMEMBERED {
            self.records.pop_front();
        }
        self.records.push_back(record);
    }

    fn find(&self, key: Key) -> Option<&Record> {
        self.records.iter().rev().find(|record| record.key == key)
    }

    /// How an ended call failed, if it did and that is remembered.
    pub fn fault_of(&self, key: Key) -> Option<Fault> {
        self.find(key)?.fault.clone()
    }

    /// Why `peer`'s claim on a call that is not running here, and never will be, cannot be met.
    pub fn judge_late(
        &self,
        rank: Rank,
        peer: Rank,
        key: Key,
        step: Step,
        claim: &Claim,
    ) -> Result<(), Fault> {
        match self.find(key) {
            // This is how a fault spreads through a collective.
            Some(Record { fault: Some(fault), next, .. })
                if step.number >= next.number
                    || step.snapshot != next.snapshot
                    || matches!(
                        fault,
                        Fault::Abandoned { .. } | Fault::Aborted { .. } | Fault::Stall { .. }
                    ) =>
            {
                Err(fault.clone())
            }
            // The peer is in another attempt, or this rank has learnt that it need not make one.
            Some(Record { among: Some(among), signature, next, .. })
                if among.includes(rank, peer)
                    && signature.agrees_with(&claim.signature)
                    && (step.snapshot != next.snapshot || step.number >= next.number) =>
            {
                Err(Fault::Finished)
            }
            Some(record) => judge_stray(rank, (&record.signature, record.stamp), peer, claim),
            None if key.epoch < self.epoch && !key.is_request() => Err(Fault::Ended { rank }),
            None if step.snapshot != Snapshot::default() => Err(Fault::Finished),
            None => judge_stray(rank, (&claim.signature, self.forgotten_stamp), peer, claim),
        }
    }
}
