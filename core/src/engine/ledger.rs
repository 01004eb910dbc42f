//! Which calls this rank has made, and what to tell a peer that comes for one of them too late.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::edge::judge_stray;
use crate::wire::{Claim, Key};
use crate::{Fault, Rank, Signature};

/// How many ended calls are remembered. A claim for an older one gets a less precise refusal.
const REMEMBERED: usize = 256;

/// A call that has ended.
pub(super) struct Record {
    pub key: Key,
    pub signature: Signature,
    /// The number of the first step that it did not begin.
    pub steps: u32,
    pub fault: Option<Fault>,
}

#[derive(Default)]
pub(super) struct Ledger {
    epoch: u64,
    counts: FxHashMap<u64, u64>,
    /// The sum of the digests of the calls that all ranks make, from the last unnamed one on.
    history: u64,
    requests: u64,
    records: VecDeque<Record>,
}

/// The lane of the calls under a name.
pub(super) fn lane(name: Option<&str>) -> u64 {
    name.map_or(0, |name| xxh3_64_with_seed(name.as_bytes(), 1))
}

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
        self.history = 0;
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

    /// Why `peer`'s claim on a call that is not running here, and never will be, cannot be met.
    pub fn judge_late(
        &self,
        rank: Rank,
        peer: Rank,
        key: Key,
        step: u32,
        claim: &Claim,
    ) -> Result<(), Fault> {
        match self.records.iter().rev().find(|record| record.key == key) {
            // This is how a fault spreads through a collective.
            Some(Record { fault: Some(fault), steps, .. })
                if step >= *steps
                    || matches!(fault, Fault::Abandoned { .. } | Fault::Aborted { .. }) =>
            {
                Err(fault.clone())
            }
            Some(record) => judge_stray(rank, Some(&record.signature), peer, claim),
            None if key.epoch < self.epoch && !key.is_request() => Err(Fault::Ended { rank }),
            None => judge_stray(rank, None, peer, claim),
        }
    }
}
