//! A link inside one process, whose messages arrive only when the test says so.
//!
//! The network joins *ends*. A founder's end has the number of its rank, and a newcomer's that of its
//! incarnation, so that a rank can pass from one process to another.

use std::collections::VecDeque;
use std::sync::Arc;

use bluefog_engine::wire::Message;
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_membership::Process;
use bluefog_tensor::Region;
use bytes::Bytes;
use parking_lot::Mutex;
use rand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};

/// The most messages that an edge holds, in flight or unread, unless the network is unbounded.
const CAPACITY: usize = 4;

type End = usize;

/// A message in flight.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// The sender's end.
    pub from: End,
    /// The receiver's end.
    pub to: End,
    /// Its bytes, with the header.
    pub len: usize,
}

#[derive(Default)]
struct Edge {
    in_flight: VecDeque<Vec<u8>>,
    unread: usize,
}

#[derive(Default)]
struct State {
    edges: FxHashMap<(End, End), Edge>,
    /// One entry for each message in flight, and for each that a partition holds up.
    travelling: Vec<Sent>,
    held: Vec<Sent>,
    /// One side of the partition.
    apart: FxHashSet<End>,
    ranks_of_newcomers: FxHashMap<End, Rank>,
    arrived: FxHashMap<End, VecDeque<(End, Vec<u8>)>>,
    /// Senders whose messages have been read, so that they have room again.
    unblocked: Vec<End>,
    traffic: Traffic,
    is_unbounded: bool,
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

impl State {
    fn deliver(&mut self, Sent { from, to, .. }: Sent) -> Option<End> {
        let edge = self.edges.get_mut(&(from, to))?;
        edge.unread += 1;
        self.arrived.entry(to).or_default().push_back((from, edge.in_flight.pop_front()?));
        Some(to)
    }
}

impl Network {
    /// One whose edges hold any number of messages, so that only credit holds a sender back.
    pub fn unbounded() -> Self {
        Self(Arc::new(State { is_unbounded: true, ..State::default() }.into()))
    }

    /// The messages sent since the last call of this. The caller now decides when each arrives.
    pub fn take_sent(&self) -> Vec<Sent> {
        let state = &mut *self.0.lock();
        state.unblocked.clear();
        std::mem::take(&mut state.travelling)
    }

    /// Lets the oldest message on the edge of `sent` arrive, unless it has been lost.
    pub fn deliver_sent(&self, sent: Sent) {
        self.0.lock().deliver(sent);
    }

    /// One rank's end of it.
    pub fn link(&self, rank: Rank, limits: Limits) -> SimulatedLink {
        let (network, (admitted, of_strangers)) = (self.clone(), Default::default());
        SimulatedLink { network, end: rank, limits, is_founder: true, admitted, of_strangers }
    }

    /// A newcomer's end, which reaches only the processes that it [admits](Link::admit). A founder's
    /// incarnation must be its rank.
    pub fn link_for(&self, newcomer: &Process, limits: Limits) -> SimulatedLink {
        let end = newcomer.incarnation as End;
        self.0.lock().ranks_of_newcomers.insert(end, newcomer.rank);
        SimulatedLink { is_founder: false, ..self.link(end, limits) }
    }

    /// From now on messages between these ends and the others are held up. None heals the network.
    pub fn partition(&self, apart: impl IntoIterator<Item = End>) {
        let state = &mut *self.0.lock();
        state.apart = apart.into_iter().collect();
        state.travelling.append(&mut state.held);
    }

    /// Lets the oldest message of a random edge arrive. Returns its receiver, if there is one.
    pub fn deliver(&self, rng: &mut impl Rng) -> Option<End> {
        let state = &mut *self.0.lock();
        loop {
            let count = Some(state.travelling.len()).filter(|&count| count > 0)?;
            let sent = state.travelling.swap_remove(rng.random_range(0..count));
            if state.apart.contains(&sent.from) == state.apart.contains(&sent.to) {
                return state.deliver(sent);
            }
            state.held.push(sent);
        }
    }

    /// Loses all that `sender` has in flight.
    pub fn lose_from(&self, sender: End) {
        let state = &mut *self.0.lock();
        state.travelling.retain(|it| it.from != sender);
        state.held.retain(|it| it.from != sender);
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
    pub fn take_unblocked(&self) -> Vec<End> {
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
    end: End,
    limits: Limits,
    is_founder: bool,
    admitted: FxHashMap<Rank, End>,
    /// Messages that wait for their senders to be admitted.
    of_strangers: Vec<(End, Vec<u8>)>,
}

impl SimulatedLink {
    fn end_of(&self, peer: Rank) -> Option<End> {
        self.admitted.get(&peer).copied().or(self.is_founder.then_some(peer))
    }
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
        let ends = (self.end, self.end_of(peer).expect("the engine sends only to members"));
        let edge = state.edges.entry(ends).or_default();
        if edge.in_flight.len() + edge.unread >= CAPACITY && !state.is_unbounded {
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
        state.travelling.push(Sent { from: ends.0, to: ends.1, len: bytes.len() });
        edge.in_flight.push_back(bytes);
        Ok(true)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        let state = &mut *self.network.0.lock();
        while let Some((end, bytes)) =
            state.arrived.get_mut(&self.end).and_then(VecDeque::pop_front)
        {
            let (from, known) = match state.ranks_of_newcomers.get(&end) {
                Some(&rank) => (rank, self.admitted.get(&rank).copied()),
                None => (end, self.end_of(end)),
            };
            if known != Some(end) {
                self.of_strangers.push((end, bytes));
                continue;
            }
            state.edges.entry((end, self.end)).and_modify(|edge| edge.unread -= 1);
            state.unblocked.push(end);
            let (message, payload) =
                Message::decode(&bytes).map_err(|reason| Broken { peer: from, reason })?;
            return Ok(Some(Frame { from, message, payload: Bytes::copy_from_slice(payload) }));
        }
        Ok(None)
    }

    fn admit(&mut self, _own: &Process, peer: &Process) {
        self.admitted.insert(peer.rank, peer.incarnation as End);
        let state = &mut *self.network.0.lock();
        let arrived = state.arrived.entry(self.end).or_default();
        self.of_strangers.drain(..).rev().for_each(|message| arrived.push_front(message));
    }

    fn rings_doorbell(&self) -> bool {
        false
    }
}
