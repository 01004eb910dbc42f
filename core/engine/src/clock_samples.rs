//! Moments that two ranks share, from which `bfrun report` tells how their clocks differ.
//!
//! Both ends of an edge come to hold both headers at nearly the same moment, one latency apart.
//! Each keeps, for each peer, the few samples with the lowest hash. The ends thus pick many of the
//! same ones without a message.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use bluefog_membership::Rank;
use rustc_hash::FxBuildHasher;
use xxhash_rust::xxh3::xxh3_64;

use crate::wire::{Key, Step};

/// For each peer, between two readings.
const KEPT: usize = 4;

/// The runtime's clock. It only dates things for statistics; no decision depends on it.
pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

/// When one edge's two headers crossed, by this rank's clock.
pub struct ClockSample {
    /// The same at both ends. It has 48 bits, which any reader of JSON keeps.
    pub id: u64,
    /// Before this rank sent its header.
    pub opened: Instant,
    /// After it got the peer's.
    pub agreed: Instant,
}

/// The samples that have been kept, by peer.
#[derive(Default)]
pub struct ClockSamples(pub BTreeMap<Rank, Vec<ClockSample>>);

impl ClockSamples {
    pub(crate) fn add(&mut self, peer: Rank, key: Key, step: Step, opened: Instant, clock: &Clock) {
        let id = xxh3_64(&FxBuildHasher.hash_one((key, step)).to_le_bytes()) >> 16;
        let kept = self.0.entry(peer).or_default();
        let position = kept.partition_point(|sample| sample.id < id);
        if position < KEPT {
            kept.truncate(KEPT - 1);
            kept.insert(position, ClockSample { id, opened, agreed: clock() });
        }
    }
}
