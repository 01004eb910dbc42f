//! An edge is one peer's part in an exchange: what is sent to it, and what is received from it.

use std::collections::VecDeque;

use bluefog_tensor::Region;
use bytes::{Buf, Bytes};

use crate::credit::Credit;
use crate::exchange::{Action, Sink};
use crate::outbox::Outbox;
use crate::wire::{Header, Key, Offer, Via, Want};
use crate::{Rank, Signature};

/// The sending half of an edge.
pub struct Outgoing {
    /// What is sent.
    pub data: Region,
    scale: f64,
    /// How much of `data` the host can read.
    pub readable: usize,
    /// How much of it has gone.
    pub sent: usize,
    /// The offset up to which the receiver lets us send.
    pub(crate) credit: usize,
    /// Whether the outbox has this edge in its queue of streams.
    pub(crate) queued: bool,
}

impl Outgoing {
    /// The offset up to which it can send now.
    pub(crate) fn allowed(&self) -> usize {
        self.credit.min(self.readable)
    }
}

/// The receiving half of an edge.
pub struct Incoming {
    /// Where the bytes go.
    pub sink: Sink,
    /// How many are expected.
    pub len: usize,
    /// How many have come.
    pub received: usize,
    /// Received, and not yet summed or staged.
    pub chunks: VecDeque<Bytes>,
    pub(crate) credit: Credit,
    /// The chunks up to this offset do not point into the link's buffers.
    copied: usize,
}

impl Incoming {
    /// Gives the link its buffers back.
    pub(crate) fn copy_chunks(&mut self) {
        let mut end = self.received;
        for chunk in self.chunks.iter_mut().rev() {
            if end <= self.copied {
                break;
            }
            *chunk = Bytes::copy_from_slice(chunk);
            end -= chunk.len();
        }
        self.copied = self.received;
    }

    pub(crate) fn consume(&mut self, len: usize) {
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.advance(len);
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
    }
}

/// One peer's part in an exchange.
pub struct Edge {
    /// The rank at the other end.
    pub peer: Rank,
    pub(crate) key: Key,
    /// `None` if nothing is sent to it.
    pub outgoing: Option<Outgoing>,
    /// `None` if nothing is received from it.
    pub incoming: Option<Incoming>,
    declines: bool,
    /// How this end can move the payload. A device sets it before the header is sent.
    pub via: Via,
    /// Whether the peer's header or rejection has come.
    pub(crate) answered: bool,
}

impl Edge {
    pub(crate) fn new(peer: Rank, key: Key) -> Self {
        let via = Via::Host;
        Self { peer, key, outgoing: None, incoming: None, declines: false, via, answered: false }
    }

    /// `sum_len` is the length of a term.
    pub(crate) fn add(&mut self, action: Action, sum_len: usize) {
        match action {
            Action::Send { data, scale } => {
                let readable = if data.device().is_none() { data.len() } else { 0 };
                self.outgoing =
                    Some(Outgoing { data, scale, readable, sent: 0, credit: 0, queued: false });
            }
            Action::Receive(sink) => {
                let len = if let Sink::Copy(target) = &sink { target.len() } else { sum_len };
                let (chunks, credit) = (VecDeque::new(), Credit::unlimited(len));
                self.incoming =
                    Some(Incoming { sink, len, received: 0, chunks, credit, copied: 0 });
            }
            Action::Decline => self.declines = true,
        }
    }

    pub(crate) fn header(&self, signature: &Signature, stamp: u64) -> Header {
        let want = match &self.incoming {
            Some(incoming) => Want::Bytes { len: incoming.len, credit: incoming.credit.granted },
            None if self.declines => Want::Declined,
            None => Want::Nothing,
        };
        let offer =
            self.outgoing.as_ref().map(|out| Offer { len: out.data.len(), scale: out.scale });
        Header { signature: signature.clone(), offer, want, via: self.via.clone(), stamp }
    }

    /// The weight of its term, if it brings one.
    pub fn weight(&self) -> Option<f64> {
        if let Sink::Term(weight) = self.incoming.as_ref()?.sink { Some(weight) } else { None }
    }

    /// Whether the peer's answer is still needed.
    pub fn is_unanswered(&self) -> bool {
        !self.answered && (self.outgoing.is_some() || self.incoming.is_some())
    }

    /// Whether both halves have moved all their bytes.
    pub fn is_done(&self) -> bool {
        !self.is_unanswered()
            && self.outgoing.as_ref().is_none_or(|out| out.sent == out.data.len())
            && self.incoming.as_ref().is_none_or(|incoming| incoming.received == incoming.len)
    }

    /// Has the outbox stream what can be sent, unless it is doing so.
    pub(crate) fn pump(&mut self, outbox: &mut Outbox, id: u64) {
        if let Some(out) = &mut self.outgoing
            && !out.queued
            && out.sent < out.allowed()
        {
            out.queued = true;
            outbox.add_stream(self.peer, id, self.key);
        }
    }

    pub(crate) fn close(&mut self) {
        (self.outgoing, self.incoming, self.answered) = (None, None, true);
    }
}
