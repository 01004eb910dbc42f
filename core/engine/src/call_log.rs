//! Which calls this rank has made, and what to tell a peer that comes for one of them too late.

use std::collections::VecDeque;

use bluefog_membership::{Rank, Scope, Snapshot, Subgroup};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::validate::validate_stray;
use crate::wire::{Header, Key, Step};
use crate::{Fault, Signature};

/// How many ended calls are remembered. A header for an older one gets a less precise rejection.
const REMEMBERED: usize = 256;

/// A call that has ended.
pub(crate) struct Record {
    pub key: Key,
    pub signature: Signature,
    pub scope: Option<Scope>,
    pub stamp: u64,
    /// The first step that it did not begin.
    pub next: Step,
    pub fault: Option<Fault>,
}

#[derive(Default)]
pub(crate) struct CallLog {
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

/// The tag of the calls under a name, in a subgroup or in the whole job.
pub(crate) fn tag(name: Option<&str>, subgroup: Option<&Subgroup>) -> u64 {
    let tag = name.map_or(0, |name| xxh3_64_with_seed(name.as_bytes(), 1));
    subgroup.map_or(tag, |group| xxh3_64_with_seed(&tag.to_le_bytes(), group.id()))
}

/// The tag of a drain, which the ranks reach after different numbers of calls.
pub(crate) const DRAIN_TAG: u64 = 1;

/// The tag of those calls on one directed edge.
pub(crate) fn edge_tag(tag: u64, sender: Rank, receiver: Rank) -> u64 {
    let ends = [sender as u64, receiver as u64].map(u64::to_le_bytes);
    xxh3_64_with_seed(ends.as_flattened(), tag)
}

impl CallLog {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn begin_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.counts.clear();
        (self.history, self.calls) = (0, 0);
    }

    pub fn take_key(&mut self, tag: u64) -> Key {
        let count = self.counts.entry(tag).or_default();
        *count += 1;
        Key { epoch: self.epoch, tag, count: *count - 1 }
    }

    /// Notes a call that all ranks make. Ranks get the same value for it only if they have started
    /// the same calls, and so as many, since the same unnamed call. Those have one order on all ranks,
    /// so starting afresh at each is safe, and forgives a named call that some rank has left out.
    ///
    /// All calls in subgroups count alike, since ranks in different ones never make the same calls.
    pub fn add_to_history(&mut self, key: Key, is_in_subgroup: bool) -> u64 {
        if key.tag == tag(None, None) {
            self.history = 0;
        }
        self.calls += 1;
        let words = if is_in_subgroup { [u64::MAX; 2] } else { [key.tag, key.count] };
        let words = words.map(u64::to_le_bytes);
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
                >= (self.epoch, self.counts.get(&key.tag).copied().unwrap_or(0))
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

    /// Why `peer`'s header on a call that is not running here, and never will be, cannot be met.
    pub fn validate_late(
        &self,
        rank: Rank,
        peer: Rank,
        key: Key,
        step: Step,
        header: &Header,
    ) -> Result<(), Fault> {
        match self.find(key) {
            // This is how a fault spreads through a collective.
            Some(Record { fault: Some(fault), next, .. })
                if step.number >= next.number
                    || step.snapshot != next.snapshot
                    || matches!(
                        fault,
                        Fault::Abandoned { .. }
                            | Fault::Aborted { .. }
                            | Fault::Stall { .. }
                            | Fault::Withdrawn { .. }
                    ) =>
            {
                Err(fault.clone())
            }
            // The peer is in another attempt, or this rank has learnt that it need not make one.
            Some(Record { scope: Some(scope), signature, next, .. })
                if scope.includes(rank, peer)
                    && signature.agrees_with(&header.signature)
                    && (step.snapshot != next.snapshot || step.number >= next.number) =>
            {
                Err(Fault::Finished)
            }
            Some(record) => validate_stray(rank, (&record.signature, record.stamp), peer, header),
            None if key.epoch < self.epoch && !key.is_request() => Err(Fault::Ended { rank }),
            None if step.snapshot != Snapshot::default() => Err(Fault::Finished),
            None => validate_stray(rank, (&header.signature, self.forgotten_stamp), peer, header),
        }
    }
}
