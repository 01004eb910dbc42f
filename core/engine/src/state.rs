//! What the tasks of one engine share, and what becomes of a message that none of them takes.

use bytes::Bytes;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::call_log::CallLog;
use crate::credit::Inflows;
use crate::outbox::Outbox;
use crate::wire::{Body, Key, Message, Via};
use crate::{Clock, Fault, Frame, Link, Rank};

/// This rank's own drain, while it lasts.
#[derive(Clone, Copy)]
pub(crate) struct Drain {
    /// The task that carries it out.
    pub id: u64,
    pub epoch: u64,
    pub order: [u64; 2],
}

pub(crate) struct EngineState {
    pub rank: Rank,
    pub outbox: Outbox,
    pub inflows: Inflows,
    pub log: CallLog,
    /// The task that holds each key in use.
    pub holders: FxHashMap<Key, u64>,
    /// Messages for calls, or steps of calls, that this rank has not reached.
    pub early: FxHashMap<Key, SmallVec<[Frame; 1]>>,
    pub drain: Option<Drain>,
}

impl EngineState {
    pub fn new(rank: Rank, link: Box<dyn Link>, clock: Clock) -> Self {
        let (inflows, log, holders, early, drain) = Default::default();
        Self { rank, outbox: Outbox::new(link, clock), inflows, log, holders, early, drain }
    }

    pub fn is_draining(&self) -> bool {
        self.drain.is_some_and(|drain| drain.epoch == self.log.epoch())
    }

    /// Whether this rank is draining, and so will never make the call with this key.
    fn drains_before(&self, key: Key) -> bool {
        self.is_draining() && key.epoch == self.log.epoch() && self.log.is_ahead(key)
    }

    /// A peer asks whether this rank made a call before it began to drain. Silence means that it
    /// did, and that the call has not failed.
    pub fn answer_call_query(&mut self, peer: Rank, key: Key) {
        let fault = match self.drains_before(key) {
            true => Some(Fault::Draining { rank: self.rank }),
            false => self.log.fault_of(key),
        };
        if let Some(fault) = fault {
            self.outbox.send(peer, Message::about(key, Body::CallQueryReply(fault)));
        }
    }

    /// Removes the offer of a direct route from a header that this rank has yet to reach. If it has
    /// reached it, our own header or a rejection is on its way to the peer, and is the answer.
    pub fn revoke_offer(&mut self, request: &Frame) {
        let Message { key, step, .. } = request.message;
        for frame in self.early.get_mut(&key).into_iter().flatten() {
            if let Body::Header(header) = &mut frame.message.body
                && (frame.from, frame.message.step) == (request.from, step)
            {
                header.via = Via::Staging;
                self.outbox.send(request.from, Message { key, step, body: Body::Revoked });
            }
        }
    }

    pub fn keep_for_later(&mut self, mut frame: Frame) {
        // A few may point into the link's buffers; many would slow its streams down.
        if self.early.len() > 1 {
            frame.payload = Bytes::copy_from_slice(&frame.payload);
        }
        self.early.entry(frame.message.key).or_default().push(frame);
    }

    pub fn reject(&mut self, frame: &Frame, fault: Fault) {
        let Message { key, step, .. } = frame.message;
        self.outbox.send(frame.from, Message { key, step, body: Body::Reject(fault) });
    }

    /// Handles a message whose key no task holds.
    pub fn handle_unheld(&mut self, frame: Frame) {
        let Message { key, step, ref body } = frame.message;
        let is_draining = self.drains_before(key);
        if self.log.is_ahead(key) && !is_draining {
            self.keep_for_later(frame);
        } else if let Body::Header(header) = body
            && header.expects_reply()
            && let Err(fault) = match is_draining {
                true => Err(Fault::Draining { rank: self.rank }),
                false => self.log.validate_late(self.rank, frame.from, key, step, header),
            }
        {
            self.reject(&frame, fault);
        }
    }
}
