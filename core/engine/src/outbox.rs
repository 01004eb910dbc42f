//! The engine's end of its link, with the queues of messages that wait for room on it.

use std::collections::{BTreeMap, VecDeque};

use bluefog_membership::Process;
use bluefog_tensor::Region;
use rustc_hash::FxHashMap;

use crate::wire::{Key, Message};
use crate::{Broken, Clock, Fault, Frame, Limits, Link, Meter, Rank};

#[derive(Default)]
struct Queue {
    /// Headers go first, in order.
    messages: VecDeque<Message>,
    /// Edges that have credit, by operation and key. The oldest streams until it has none.
    streams: VecDeque<(u64, Key)>,
}

pub(crate) struct Outbox {
    link: Box<dyn Link>,
    /// Only peers with something waiting have entries.
    queues: BTreeMap<Rank, Queue>,
    /// Peers whose link has failed, and those of them that the engine has yet to hear of.
    broken: FxHashMap<Rank, Fault>,
    unreported: Vec<Rank>,
    /// Whether a failed link goes unreported, since its peer is about to be declared lost.
    pub ignores_broken_links: bool,
    /// Whether all messages are dropped, since this rank has no more say in the job.
    pub is_silent: bool,
    pub meter: Meter,
}

impl Outbox {
    pub fn new(link: Box<dyn Link>, clock: Clock) -> Self {
        let (queues, broken, unreported, ignores_broken_links, is_silent) = Default::default();
        Self {
            link,
            queues,
            broken,
            unreported,
            ignores_broken_links,
            is_silent,
            meter: Meter::new(clock),
        }
    }

    pub fn link(&self) -> &dyn Link {
        &*self.link
    }

    pub fn link_mut(&mut self) -> &mut dyn Link {
        &mut *self.link
    }

    pub fn limits(&self, peer: Rank) -> Limits {
        self.link.limits(peer)
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.unreported.is_empty() && !self.link.is_sending()
    }

    pub fn receive(&mut self) -> Option<Frame> {
        loop {
            match self.link.receive() {
                // A rank that has been declared lost can never write here again.
                Ok(Some(frame))
                    if !self.broken.is_empty() && self.broken.contains_key(&frame.from) => {}
                Ok(Some(frame)) if !frame.payload.is_empty() => {
                    self.meter.peer(frame.from).received += frame.payload.len() as u64;
                    return Some(frame);
                }
                Ok(frame) => return frame,
                Err(broken) => self.note(broken),
            }
        }
    }

    /// Sends now or not at all.
    pub fn try_send(&mut self, peer: Rank, message: &Message, payload: Option<&Region>) -> bool {
        self.queues.get(&peer).is_none_or(|queue| queue.messages.is_empty())
            && self.put(peer, message, payload)
    }

    /// Sends now or later.
    pub fn send(&mut self, peer: Rank, message: Message) {
        if !self.try_send(peer, &message, None) {
            self.queues.entry(peer).or_default().messages.push_back(message);
        }
    }

    /// Messages to a broken peer count as sent; the engine hears of it from `pop_broken`.
    fn put(&mut self, peer: Rank, message: &Message, payload: Option<&Region>) -> bool {
        if self.is_silent {
            return true;
        } else if self.broken.contains_key(&peer) {
            self.unreported.push(peer);
            return true;
        }
        let result = self.link.try_send(peer, message, payload);
        if let (Ok(true), Some(payload)) = (&result, payload) {
            self.meter.peer(peer).sent += payload.len() as u64;
        }
        result.unwrap_or_else(|broken| {
            self.note(broken);
            true
        })
    }

    fn note(&mut self, Broken { peer, reason }: Broken) {
        if !self.broken.contains_key(&peer) {
            self.cut_off(peer, Fault::Link { rank: peer, reason });
        }
    }

    /// From now on every edge to `peer` meets this fault.
    pub fn cut_off(&mut self, peer: Rank, fault: Fault) {
        self.broken.insert(peer, fault);
        self.link.forget(peer);
        self.unreported.push(peer);
    }

    /// Undoes `cut_off`, for another process with that rank.
    pub fn admit(&mut self, own: &Process, peer: &Process) {
        self.broken.remove(&peer.rank);
        self.unreported.retain(|&rank| rank != peer.rank);
        self.queues.remove(&peer.rank);
        self.link.admit(own, peer);
    }

    pub fn pop_broken(&mut self) -> Option<(Rank, Fault)> {
        loop {
            let peer = self.unreported.pop()?;
            self.unreported.retain(|&other| other != peer);
            self.queues.remove(&peer);
            match &self.broken[&peer] {
                Fault::Link { .. } if self.ignores_broken_links => {}
                fault => return Some((peer, fault.clone())),
            }
        }
    }

    /// The first peer from `start` on that has something waiting.
    pub fn next_peer(&self, start: Rank) -> Option<Rank> {
        self.queues.range(start..).next().map(|(&peer, _)| peer)
    }

    /// Sends the headers that wait for `peer`. Returns whether any went.
    pub fn flush(&mut self, peer: Rank) -> bool {
        let mut moved = false;
        while let Some(message) =
            self.queues.get_mut(&peer).and_then(|queue| queue.messages.pop_front())
        {
            if !self.put(peer, &message, None) {
                self.queues.entry(peer).or_default().messages.push_front(message);
                break;
            }
            moved = true;
        }
        self.tidy(peer);
        moved
    }

    pub fn add_stream(&mut self, peer: Rank, id: u64, key: Key) {
        let streams = &mut self.queues.entry(peer).or_default().streams;
        streams.insert(streams.partition_point(|stream| stream.0 <= id), (id, key));
    }

    pub fn first_stream(&self, peer: Rank) -> Option<(u64, Key)> {
        self.queues.get(&peer)?.streams.front().copied()
    }

    pub fn end_stream(&mut self, peer: Rank) {
        self.queues.get_mut(&peer).map(|queue| queue.streams.pop_front());
        self.tidy(peer);
    }

    fn tidy(&mut self, peer: Rank) {
        if self.queues.get(&peer).is_some_and(|it| it.messages.is_empty() && it.streams.is_empty())
        {
            self.queues.remove(&peer);
        }
    }
}
