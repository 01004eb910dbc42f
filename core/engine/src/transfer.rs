//! An exchange in progress: headers, credit, and the sum that follows the chunks as they arrive.

use std::time::Instant;

use bluefog_tensor::{Alias, Operand, Stores, Terms, mix};
use bytes::Bytes;
use smallvec::SmallVec;

use crate::credit::Inflows;
use crate::exchange::{Action, DeviceWork, Dropped, Exchange, Sink, Sum};
use crate::outbox::Outbox;
use crate::stamp::have_same_view;
use crate::validate::validate;
use crate::wire::{Body, Header, Key, Message, Step, Via, Want};
use crate::{DevicePayloads, Edge, Fault, Meter, Peers, Rank, Signature};

/// With its input and the peers', a result of this size is too large for the last cache.
const LARGE_RESULT: usize = 8 << 20;

/// What a transfer needs of the call that it belongs to.
pub(crate) struct TransferContext<'a> {
    pub rank: Rank,
    pub id: u64,
    pub signature: &'a Signature,
    pub stamp: u64,
    pub outbox: &'a mut Outbox,
}

#[derive(Default)]
pub(crate) struct Transfer {
    pub step: Step,
    /// Ordered by peer, then key.
    edges: SmallVec<[Edge; 1]>,
    /// Dropped on a fault; terms are then thrown away as they come.
    sum: Option<Sum>,
    summed: usize,
    /// Whether the sum overwrites what is being sent.
    in_place: bool,
    stores: Stores,
    fault: Option<Fault>,
    /// `Some` if it forgives absences.
    dropped: Option<Dropped>,
    /// The factor that a sender is taken to have meant, if it never says: the mean of our own.
    likely_scale: f64,
    /// The edges before this one are done.
    first_open: usize,
    /// If the regions are on a GPU. It then has the sum.
    device: Option<Box<dyn DevicePayloads>>,
    /// Whether a peer's header has said that a GPU is involved.
    pub has_met_device: bool,
    needs_same_stamp: bool,
    /// When the headers were sent, if a timeline wants to know.
    opened: Option<Instant>,
}

impl Transfer {
    /// `key_for` gives the key of a directed edge, from its sender and receiver.
    pub fn new(
        rank: Rank,
        step: Step,
        exchange: Exchange,
        device: Option<Box<dyn DevicePayloads>>,
        mut key_for: impl FnMut(Rank, Rank) -> Key,
    ) -> Self {
        let Exchange { mut actions, sum, next, substitutes, needs_same_stamp, .. } = exchange;
        let is_send = |action: &Action| matches!(action, Action::Send { .. });
        actions.sort_unstable_by_key(|(peer, action)| (*peer, is_send(action)));
        let scales = actions.iter().filter_map(|(_, action)| match action {
            Action::Send { scale, .. } => Some(scale),
            _ => None,
        });
        let (count, total) = scales.fold((0, 0.0), |(count, total), it| (count + 1, total + it));
        let likely_scale = if count == 0 { 1.0 } else { total / f64::from(count) };
        let dropped = exchange.tolerates_absence.then(Vec::new);
        let mut transfer =
            Self { step, sum, dropped, likely_scale, needs_same_stamp, ..Self::default() };
        let output = transfer.sum.as_ref().map(|sum| &sum.output);
        for (peer, action) in actions {
            let key = if is_send(&action) { key_for(rank, peer) } else { key_for(peer, rank) };
            if let (Action::Send { data, .. }, Some(output)) = (&action, output) {
                transfer.in_place |= output.aliases(data);
            }
            if transfer.edges.last().is_none_or(|edge| (edge.peer, edge.key) != (peer, key)) {
                transfer.edges.push(Edge::new(peer, key));
            }
            let last = transfer.edges.len() - 1;
            transfer.edges[last].add(action, output.map_or(0, |output| output.len()));
        }
        transfer.edges.sort_unstable_by_key(|edge| (edge.peer, edge.key));
        if let Some(mut device) = device {
            let sum = transfer.sum.take();
            device.open(&mut transfer.edges, DeviceWork { sum, substitutes, next });
            transfer.device = Some(device);
        } else if exchange.mentions_device {
            transfer.edges.iter_mut().for_each(|edge| edge.via = Via::Staging);
        }
        transfer
    }

    /// Limits how far the senders may run ahead. A GPU's payloads have their room from the start.
    pub fn admit(&mut self, inflows: &mut Inflows, outbox: &Outbox) {
        let is_fresh = self.sum.as_ref().is_some_and(|sum| !sum.output.aliases(&sum.own));
        for edge in self.edges.iter_mut().filter(|_| self.device.is_none()) {
            if let Some(incoming) = &mut edge.incoming {
                incoming.credit = inflows.admit(edge.peer, incoming.len, outbox.limits(edge.peer));
                // A result in a row of others will have left the cache before it is read, too.
                let is_cold = incoming.len >= LARGE_RESULT || incoming.credit.is_queued();
                if is_cold && is_fresh && !self.in_place {
                    self.stores = Stores::Streamed;
                }
            }
        }
    }

    /// Sends every edge's header.
    pub fn open(&mut self, cx: &mut TransferContext<'_>) {
        self.opened = cx.outbox.meter.clock_samples.is_some().then(&*cx.outbox.meter.clock);
        for edge in &mut self.edges {
            let limits = cx.outbox.limits(edge.peer);
            let body = Body::Header(edge.header(cx.signature, cx.stamp));
            let message = Message { key: edge.key, step: self.step, body };
            match &mut edge.outgoing {
                Some(out)
                    if out.data.len() <= limits.inline.min(out.readable)
                        && cx.outbox.try_send(edge.peer, &message, Some(&out.data)) =>
                {
                    out.sent = out.data.len();
                }
                _ => cx.outbox.send(edge.peer, message),
            }
        }
    }

    fn terms(&self) -> impl Iterator<Item = (Rank, f64, Option<&Bytes>)> {
        let terms = self.edges.iter().filter_map(|edge| Some((edge, edge.incoming.as_ref()?)));
        terms.filter_map(|(edge, it)| Some((edge.peer, edge.weight()?, it.chunks.front())))
    }

    /// The peers that the exchange still needs, each with the key of its edge. While some have not
    /// answered, the others may only be held up by those, and are left out.
    pub fn awaited(&self) -> impl Iterator<Item = (Rank, Key)> {
        let all_have_answered = !self.edges.iter().any(Edge::is_unanswered);
        let is_awaited =
            move |edge: &&Edge| edge.is_unanswered() || all_have_answered && !edge.is_done();
        self.edges.iter().filter(is_awaited).map(|edge| (edge.peer, edge.key))
    }

    /// Whether some peer has begun to send, and can send a quarter of a window before it needs news.
    pub fn has_much_coming(&self, outbox: &Outbox) -> bool {
        self.edges.iter().filter(|edge| edge.answered).any(|edge| {
            let due =
                edge.incoming.as_ref().map(|it| it.credit.granted.saturating_sub(it.received));
            due.is_some_and(|due| due >= outbox.limits(edge.peer).window / 4)
        })
    }

    /// The peers that have yet to reach this step, each once, though it may have two edges.
    pub fn unanswered(&self) -> impl Iterator<Item = Rank> {
        let by_peer = self.edges[self.first_open..].chunk_by(|a, b| a.peer == b.peer);
        by_peer.filter(|edges| edges.iter().any(Edge::is_unanswered)).map(|edges| edges[0].peer)
    }

    pub fn find(&self, peer: Rank, key: Key) -> Option<usize> {
        self.edges.binary_search_by_key(&(peer, key), |edge| (edge.peer, edge.key)).ok()
    }

    /// Takes a message from the peer of edge `index`.
    pub fn handle(
        &mut self,
        cx: &mut TransferContext<'_>,
        index: usize,
        body: Body,
        payload: Bytes,
    ) {
        let edge = &mut self.edges[index];
        let result = match body {
            Body::Header(header)
                if self.needs_same_stamp && !have_same_view(header.stamp, cx.stamp) =>
            {
                Err(Fault::OtherView)
            }
            Body::Header(header) => Self::accept(edge, cx, &header).map(|()| {
                self.has_met_device |= header.via != Via::Host;
                self.device.iter_mut().for_each(|it| it.on_header(index, edge, &header.via));
                let Meter { clock, clock_samples, .. } = &mut cx.outbox.meter;
                if let Some((opened, all)) = self.opened.zip(clock_samples.as_mut()) {
                    all.add(edge.peer, edge.key, self.step, opened, clock);
                }
            }),
            Body::Reject(_) if edge.is_done() => Ok(()),
            Body::Reject(fault) => Err(fault),
            Body::Revoked => {
                self.device.iter_mut().for_each(|device| device.on_offer_revoked(index));
                Ok(())
            }
            Body::Credit(credit) => {
                if let Some(out) = &mut edge.outgoing {
                    out.credit = credit;
                }
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(fault) = result.and_then(|()| self.store(cx.rank, index, payload)) {
            self.end_edge(index, fault);
        }
        self.edges[index].pump(cx.outbox, cx.id);
    }

    fn accept(edge: &mut Edge, cx: &TransferContext<'_>, theirs: &Header) -> Result<(), Fault> {
        validate((cx.rank, &edge.header(cx.signature, cx.stamp)), (edge.peer, theirs))?;
        edge.answered = true;
        match (&mut edge.outgoing, theirs.want) {
            (Some(out), Want::Bytes { credit, .. }) => out.credit = credit,
            _ => edge.outgoing = None,
        }
        if let (Some(incoming), Some(offer)) = (&mut edge.incoming, theirs.offer)
            && let Sink::Term(weight) = &mut incoming.sink
        {
            *weight *= offer.scale;
        }
        Ok(())
    }

    fn store(&mut self, rank: Rank, index: usize, chunk: Bytes) -> Result<(), Fault> {
        let edge = &mut self.edges[index];
        let Some(incoming) = edge.incoming.as_mut().filter(|_| !chunk.is_empty()) else {
            return Ok(());
        };
        let (start, end) = (incoming.received, incoming.received + chunk.len());
        if end > incoming.len {
            let (sender, expected) = (edge.peer, incoming.len);
            return Err(Fault::Length { sender, sent: end, receiver: rank, expected });
        }
        incoming.received = end;
        match &incoming.sink {
            _ if self.device.is_some() => incoming.chunks.push_back(chunk),
            Sink::Copy(target) => target.slice(start..end).write(&chunk),
            Sink::Term(_) if self.sum.is_some() => incoming.chunks.push_back(chunk),
            Sink::Term(_) => {}
        }
        Ok(())
    }

    fn end_edge(&mut self, index: usize, fault: Fault) {
        let edge = &mut self.edges[index];
        let scale = if edge.answered { 1.0 } else { self.likely_scale };
        let (peer, weight) = (edge.peer, edge.weight().map_or(0.0, |weight| weight * scale));
        edge.close();
        let Some(dropped) = self.dropped.as_mut().filter(|_| fault.is_absence()) else {
            return self.fail(fault);
        };
        dropped.push(peer);
        self.sum.iter_mut().for_each(|sum| sum.own_weight += weight);
        self.device.iter_mut().for_each(|device| device.drop_edge(index, weight));
    }

    /// Gives up the result, but goes on serving the other edges.
    fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.sum = None;
        for incoming in self.edges.iter_mut().filter_map(|edge| edge.incoming.as_mut()) {
            incoming.chunks.clear();
        }
    }

    /// A peer that has no edge here sent a header. That fails this end too, unless it has begun to
    /// overwrite its input.
    pub fn note_stray(&mut self, fault: Fault) {
        let has_begun = self.device.as_ref().map_or(self.summed > 0, |device| device.is_summing());
        if !(self.in_place && has_begun || fault.is_absence()) {
            self.fail(fault);
        }
    }

    pub fn lose_peer(&mut self, peer: Rank, fault: &Fault) {
        for index in 0..self.edges.len() {
            if self.edges[index].peer == peer && !self.edges[index].is_done() {
                self.end_edge(index, fault.clone());
            }
        }
    }

    pub fn tolerates_absence(&self) -> bool {
        self.dropped.is_some()
    }

    /// Fails without serving the other edges.
    pub fn break_off(&mut self, outbox: &mut Outbox, fault: Fault) {
        self.withdraw(outbox, &fault);
        self.fail(fault);
    }

    /// Tells the peers that still count on us that we have left.
    pub fn withdraw(&mut self, outbox: &mut Outbox, fault: &Fault) {
        self.device.iter_mut().for_each(|device| device.withdraw(&self.edges, fault));
        for edge in self.edges.iter_mut().filter(|edge| !edge.is_done()) {
            edge.close();
            let body = Body::Reject(fault.clone());
            outbox.send(edge.peer, Message { key: edge.key, step: self.step, body });
        }
    }

    /// Sends an edge's next chunk. Returns whether the link took one, and whether more can follow.
    pub fn send_chunk(&mut self, outbox: &mut Outbox, peer: Rank, key: Key) -> (bool, bool) {
        let out = self.find(peer, key).and_then(|index| self.edges[index].outgoing.as_mut());
        let Some(out) = out else { return (false, false) };
        let allowed = out.allowed();
        let end = allowed.min(out.sent + outbox.limits(peer).chunk);
        let message = Message { key, step: self.step, body: Body::Data };
        let taken =
            out.sent < end && outbox.try_send(peer, &message, Some(&out.data.slice(out.sent..end)));
        if taken {
            out.sent = end;
        }
        out.queued = out.sent < allowed;
        (taken, out.queued)
    }

    /// Sums what can be summed, and gives the result once every edge is done.
    pub fn advance(&mut self, cx: &mut TransferContext<'_>) -> Option<Result<Dropped, Fault>> {
        while self.sum_next(cx.rank) {}
        if let Some(device) = &mut self.device {
            let peers = &mut Peers { outbox: cx.outbox, step: self.step };
            match device.advance(&mut self.edges, self.fault.is_some(), peers) {
                Ok(()) => self.edges.iter_mut().for_each(|edge| edge.pump(cx.outbox, cx.id)),
                Err(fault) => self.break_off(cx.outbox, fault),
            }
        } else {
            self.grant(cx.outbox);
            self.copy_stalled_chunks(cx.outbox);
        }
        while self.edges.get(self.first_open).is_some_and(Edge::is_done) {
            self.first_open += 1;
        }
        if self.first_open < self.edges.len() {
            return None;
        }
        if self.device.as_ref().is_some_and(|device| !device.has_ended()) {
            return None;
        }
        self.device = None;
        Some(self.fault.take().map_or_else(|| Ok(self.dropped.take().unwrap_or_default()), Err))
    }

    /// Sums as far as every term's oldest chunk reaches.
    fn sum_next(&mut self, rank: Rank) -> bool {
        let Some(sum) = &self.sum else { return false };
        let start = self.summed;
        let reaches = self.terms().map(|(.., chunk)| start + chunk.map_or(0, Bytes::len));
        let mut end = reaches.fold(sum.output.len(), usize::min);
        if self.in_place {
            // Nothing is overwritten before every edge has agreed, nor before it has been sent.
            for edge in &self.edges {
                let sent = edge.outgoing.as_ref().map_or(end, |out| out.sent);
                end = if edge.is_unanswered() { start } else { end.min(sent) };
            }
        }
        if end <= start {
            return false;
        }
        let mut terms: Terms = self
            .terms()
            .filter_map(|(_, weight, chunk)| Some((Operand::Bytes(chunk?), weight)))
            .collect();
        let position = self.terms().take_while(|term| term.0 < rank).count();
        terms.insert(position, (Operand::Region(sum.own.slice(start..end)), sum.own_weight));
        mix(sum.dtype, &terms, &sum.output.slice(start..end), self.stores);
        drop(terms);
        for incoming in self.edges.iter_mut().filter_map(|edge| edge.incoming.as_mut()) {
            incoming.consume(end - start);
        }
        self.summed = end;
        true
    }

    /// Chunks that wait behind other transfers would keep the link's few buffers from those.
    fn copy_stalled_chunks(&mut self, outbox: &Outbox) {
        for edge in &mut self.edges[self.first_open..] {
            let Some(incoming) = edge.incoming.as_mut().filter(|it| !it.chunks.is_empty()) else {
                continue;
            };
            let has_found_no_room = edge.outgoing.as_ref().is_some_and(|out| {
                out.sent == 0 && out.data.len() <= outbox.limits(edge.peer).inline
            });
            if incoming.credit.is_queued() || has_found_no_room {
                incoming.copy_chunks();
            }
        }
    }

    fn grant(&mut self, outbox: &mut Outbox) {
        for edge in &mut self.edges[self.first_open..] {
            let Some(incoming) = &mut edge.incoming else { continue };
            let is_summed = self.sum.is_some() && matches!(incoming.sink, Sink::Term(_));
            let used = if is_summed { self.summed } else { incoming.received };
            if let Some(body) = incoming.credit.extend(used).map(Body::Credit) {
                outbox.send(edge.peer, Message { key: edge.key, step: self.step, body });
            }
        }
    }
}
