//! One peer's part in an exchange, and the check that both ends make of it.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::credit::Credit;
use super::device::Route;
use super::exchange::{Action, Sink};
use super::outbox::Outbox;
use super::stamp::{check_threads, have_same_view};
use crate::wire::{Claim, Key, Offer, Via, Want};
use crate::{Fault, Rank, Region, Signature};

pub(super) struct Outgoing {
    pub data: Region,
    scale: f64,
    /// How much of `data` the host can read.
    pub readable: usize,
    pub sent: usize,
    /// The offset up to which the receiver lets us send.
    pub credit: usize,
    /// Whether the outbox has this edge in its queue of streams.
    pub queued: bool,
}

impl Outgoing {
    /// The offset up to which it can send now.
    pub fn allowed(&self) -> usize {
        self.credit.min(self.readable)
    }
}

pub(super) struct Incoming {
    pub sink: Sink,
    pub len: usize,
    pub received: usize,
    /// Received, and not yet summed or staged.
    pub chunks: VecDeque<Bytes>,
    pub credit: Credit,
}

impl Incoming {
    pub fn consume(&mut self, len: usize) {
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.advance(len);
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
    }
}

pub(super) struct Edge {
    pub peer: Rank,
    pub key: Key,
    pub outgoing: Option<Outgoing>,
    pub incoming: Option<Incoming>,
    declines: bool,
    pub route: Route,
    /// Whether the peer's claim or refusal has come.
    pub answered: bool,
}

impl Edge {
    pub fn new(peer: Rank, key: Key) -> Self {
        let route = Route::Host;
        Self { peer, key, outgoing: None, incoming: None, declines: false, route, answered: false }
    }

    /// `sum_len` is the length of a term.
    pub fn add(&mut self, action: Action, sum_len: usize) {
        match action {
            Action::Send { data, scale } => {
                let readable = if data.device().is_none() { data.len() } else { 0 };
                self.outgoing =
                    Some(Outgoing { data, scale, readable, sent: 0, credit: 0, queued: false });
            }
            Action::Receive(sink) => {
                let len = if let Sink::Copy(target) = &sink { target.len() } else { sum_len };
                let (chunks, credit) = (VecDeque::new(), Credit::unlimited(len));
                self.incoming = Some(Incoming { sink, len, received: 0, chunks, credit });
            }
            Action::Decline => self.declines = true,
        }
    }

    pub fn claim(&self, signature: &Signature, stamp: u64) -> Claim {
        let want = match &self.incoming {
            Some(incoming) => Want::Bytes { len: incoming.len, credit: incoming.credit.granted },
            None if self.declines => Want::Declined,
            None => Want::Nothing,
        };
        let offer =
            self.outgoing.as_ref().map(|out| Offer { len: out.data.len(), scale: out.scale });
        Claim { signature: signature.clone(), offer, want, via: self.route.via(), stamp }
    }

    /// The weight of its term, if it brings one.
    pub fn weight(&self) -> Option<f64> {
        if let Sink::Term(weight) = self.incoming.as_ref()?.sink { Some(weight) } else { None }
    }

    /// Whether the peer's answer is still needed.
    pub fn is_unanswered(&self) -> bool {
        !self.answered && (self.outgoing.is_some() || self.incoming.is_some())
    }

    pub fn is_done(&self) -> bool {
        !self.is_unanswered()
            && self.outgoing.as_ref().is_none_or(|out| out.sent == out.data.len())
            && self.incoming.as_ref().is_none_or(|incoming| incoming.received == incoming.len)
    }

    /// Has the outbox stream what can be sent, unless it is doing so.
    pub fn pump(&mut self, outbox: &mut Outbox, id: u64) {
        if let Some(out) = &mut self.outgoing
            && !out.queued
            && out.sent < out.allowed()
        {
            out.queued = true;
            outbox.add_stream(self.peer, id, self.key);
        }
    }

    pub fn close(&mut self) {
        (self.outgoing, self.incoming, self.answered) = (None, None, true);
    }
}

/// Compares what two ranks claim of the edges between them. Both ends reach the same verdict, so a
/// mismatch needs no further message.
pub(super) fn judge(a: (Rank, &Claim), b: (Rank, &Claim)) -> Result<(), Fault> {
    let (a, b) = if a.0 < b.0 { (a, b) } else { (b, a) };
    let directions = [(a, b), (b, a)];
    let is_unused = |(sender, receiver): &((Rank, &Claim), (Rank, &Claim))| {
        matches!((sender.1.offer, receiver.1.want), (_, Want::Declined) | (None, Want::Nothing))
    };
    if !directions.iter().all(is_unused) {
        check_threads((a.0, a.1.stamp), (b.0, b.1.stamp))?;
        if !a.1.signature.agrees_with(&b.1.signature) {
            return Err(Fault::calls((a.0, &a.1.signature), (b.0, &b.1.signature)));
        }
    }
    let mut verdict = Ok(());
    for ((sender, theirs), (receiver, ours)) in directions {
        verdict = verdict.and(match (theirs.offer, ours.want) {
            (Some(_), Want::Nothing) | (None, Want::Bytes { .. })
                if !have_same_view(theirs.stamp, ours.stamp) =>
            {
                return Err(Fault::OtherGraph);
            }
            (Some(_), Want::Nothing) => Err(Fault::NotReceived { sender, receiver }),
            (None, Want::Bytes { .. }) => Err(Fault::NotSent { sender, receiver }),
            (Some(offer), Want::Bytes { len, .. }) if offer.len != len => {
                Err(Fault::Length { sender, sent: offer.len, receiver, expected: len })
            }
            _ => Ok(()),
        });
    }
    verdict
}

/// The fault of a claim that found no edge at `rank`, whose own call had this signature and stamp.
pub(super) fn judge_stray(
    rank: Rank,
    (signature, stamp): (&Signature, u64),
    peer: Rank,
    claim: &Claim,
) -> Result<(), Fault> {
    let signature = signature.clone();
    let ours = Claim { signature, offer: None, want: Want::Nothing, via: Via::Host, stamp };
    judge((rank, &ours), (peer, claim))
}
