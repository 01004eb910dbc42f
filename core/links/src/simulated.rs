//! A link inside one process, whose messages arrive only when the test says so.

use std::collections::VecDeque;
use std::sync::Arc;

use bluefog_engine::wire::Message;
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_tensor::Region;
use bytes::Bytes;
use parking_lot::Mutex;
use rand::Rng;
use rustc_hash::FxHashMap;

/// The most messages that an edge holds, in flight or unread.
const CAPACITY: usize = 4;

#[derive(Default)]
struct Edge {
    in_flight: VecDeque<Vec<u8>>,
    unread: usize,
}

#[derive(Default)]
struct State {
    edges: FxHashMap<(Rank, Rank), Edge>,
    /// One entry for each message in flight.
    travelling: Vec<(Rank, Rank)>,
    arrived: FxHashMap<Rank, VecDeque<(Rank, Vec<u8>)>>,
    /// Senders whose messages have been read, so that they have room again.
    unblocked: Vec<Rank>,
    traffic: Traffic,
}

/// What has been sent on a simulated network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The number of messages.
    pub messages: usize,
    /// The bytes of their payloads.
    pub payload: usize,
}

/// The messages in flight between all ranks of a simulated job.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// One rank's end of it.
    pub fn link(&self, rank: Rank, limits: Limits) -> SimulatedLink {
        SimulatedLink { network: self.clone(), rank, limits }
    }

    /// Lets the oldest message of a random edge arrive. Returns its receiver, if there is one.
    pub fn deliver(&self, rng: &mut impl Rng) -> Option<Rank> {
        let state = &mut *self.0.lock();
        if state.travelling.is_empty() {
            return None;
        }
        let (from, to) = state.travelling.swap_remove(rng.random_range(0..state.travelling.len()));
        let edge = state.edges.get_mut(&(from, to))?;
        edge.unread += 1;
        state.arrived.entry(to).or_default().push_back((from, edge.in_flight.pop_front()?));
        Some(to)
    }

    /// Loses all that `sender` has in flight.
    pub fn lose_from(&self, sender: Rank) {
        let state = &mut *self.0.lock();
        state.travelling.retain(|edge| edge.0 != sender);
        let edges = state.edges.iter_mut().filter(|(ends, _)| ends.0 == sender);
        edges.for_each(|(_, edge)| edge.in_flight.clear());
    }

    /// Lets any bytes arrive as a message.
    pub fn forge(&self, from: Rank, to: Rank, bytes: Vec<u8>) {
        let state = &mut *self.0.lock();
        state.edges.entry((from, to)).or_default().unread += 1;
        state.arrived.entry(to).or_default().push_back((from, bytes));
    }

    /// The senders that have got room again since the last call of this.
    pub fn take_unblocked(&self) -> Vec<Rank> {
        std::mem::take(&mut self.0.lock().unblocked)
    }

    /// What has been sent so far.
    pub fn traffic(&self) -> Traffic {
        self.0.lock().traffic
    }
}

/// One rank's end of a [`Network`].
pub struct SimulatedLink {
    network: Network,
    rank: Rank,
    limits: Limits,
}

impl Link for SimulatedLink {
    fn limits(&self, _peer: Rank) -> Limits {
        self.limits
    }

    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        let state = &mut *self.network.0.lock();
        let edge = state.edges.entry((self.rank, peer)).or_default();
        if edge.in_flight.len() + edge.unread >= CAPACITY {
            return Ok(false);
        }
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        if let Some(payload) = payload {
            assert!(payload.len() <= self.limits.chunk);
            payload.append_to(&mut bytes);
            state.traffic.payload += payload.len();
        }
        state.traffic.messages += 1;
        edge.in_flight.push_back(bytes);
        state.travelling.push((self.rank, peer));
        Ok(true)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        let state = &mut *self.network.0.lock();
        let Some((from, bytes)) = state.arrived.get_mut(&self.rank).and_then(VecDeque::pop_front)
        else {
            return Ok(None);
        };
        state.edges.entry((from, self.rank)).and_modify(|edge| edge.unread -= 1);
        state.unblocked.push(from);
        let (message, payload) =
            Message::decode(&bytes).map_err(|reason| Broken { peer: from, reason })?;
        Ok(Some(Frame { from, message, payload: Bytes::copy_from_slice(payload) }))
    }

    fn rings_doorbell(&self) -> bool {
        false
    }
}
