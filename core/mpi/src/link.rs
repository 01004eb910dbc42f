//! The link between hosts, and on one host when memory cannot be shared.
//!
//! Messages are copied into buffers of our own, so MPI never holds a user's memory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bluefog_engine::wire::Message;
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_tensor::Region;
use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use rustc_hash::FxHashMap;

use crate::calls::{self, CHUNK, Transfer};
use crate::error::MpiError;
use crate::flow::Flow;
use crate::session::{Channel, Session};

/// The most unfinished sends to one peer.
const IN_FLIGHT: usize = 16;
const SPARE_BUFFERS: usize = 64;

/// The link over MPI.
pub struct MpiLink {
    channel: Channel,
    /// Only peers with unfinished transfers have entries.
    sends: FxHashMap<Rank, VecDeque<Transfer>>,
    receives: FxHashMap<Rank, VecDeque<Transfer>>,
    spare: (Sender<Vec<u8>>, Receiver<Vec<u8>>),
    flow: Flow,
}

/// A received message, whose buffer is recycled when the engine has done with it.
struct Received(Vec<u8>, Sender<Vec<u8>>);

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        let _ = self.1.try_send(std::mem::take(&mut self.0));
    }
}

/// Takes the oldest transfer with some peer, if that one has finished.
fn pop_finished(
    transfers: &mut FxHashMap<Rank, VecDeque<Transfer>>,
) -> Result<Option<(Rank, Vec<u8>)>, Broken> {
    let finished = transfers.iter_mut().find_map(|(&peer, queue)| {
        let outcome = queue.front_mut()?.test().transpose()?;
        queue.pop_front();
        Some((peer, outcome, queue.is_empty()))
    });
    let Some((peer, outcome, was_last)) = finished else { return Ok(None) };
    if was_last {
        transfers.remove(&peer);
    }
    outcome.map(|buffer| Some((peer, buffer))).map_err(|reason| Broken { peer, reason })
}

impl MpiLink {
    /// All ranks must call this together.
    pub fn open(session: &Session) -> Result<Self, MpiError> {
        let channel = session.channel()?;
        let spare = crossbeam_channel::bounded(SPARE_BUFFERS);
        let (sends, receives, flow) = Default::default();
        Ok(Self { channel, sends, receives, spare, flow })
    }

    fn buffer(&self) -> Vec<u8> {
        let mut buffer = self.spare.1.try_recv().unwrap_or_default();
        buffer.clear();
        buffer
    }
}

impl Link for MpiLink {
    fn limits(&self, _peer: Rank) -> Limits {
        Limits { inline: 16 << 10, chunk: CHUNK, window: 32 * CHUNK }
    }

    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        if self.sends.get(&peer).is_some_and(|queue| queue.len() >= IN_FLIGHT) {
            return Ok(false);
        }
        self.flow.note_departure(&message.body);
        let mut buffer = self.buffer();
        message.encode(&mut buffer);
        if let Some(payload) = payload {
            payload.append_to(&mut buffer);
        }
        let broken = |reason| Broken { peer, reason };
        let comm = self.channel.lock().map_err(broken)?;
        let mut transfer = Transfer::send(&comm, peer, buffer).map_err(broken)?;
        match transfer.test().map_err(broken)? {
            Some(buffer) => drop(self.spare.0.try_send(buffer)),
            None => self.sends.entry(peer).or_default().push_back(transfer),
        }
        Ok(true)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        let Ok(comm) = self.channel.lock() else {
            self.sends.clear();
            return Ok(None);
        };
        while let Some((_, buffer)) = pop_finished(&mut self.sends)? {
            let _ = self.spare.0.try_send(buffer);
        }
        if let Some(arrival) = calls::probe(&comm) {
            let peer = arrival.source;
            let transfer = Transfer::receive(arrival, self.buffer());
            let transfer = transfer.map_err(|reason| Broken { peer, reason })?;
            self.receives.entry(peer).or_default().push_back(transfer);
        }
        let Some((from, buffer)) = pop_finished(&mut self.receives)? else { return Ok(None) };
        let bytes = Bytes::from_owner(Received(buffer, self.spare.0.clone()));
        let (message, payload) =
            Message::decode(&bytes).map_err(|reason| Broken { peer: from, reason })?;
        self.flow.note_arrival(&message.body, payload.len(), Instant::now);
        // A small payload is copied, so that holding it does not hold a whole chunk's buffer.
        let payload = if payload.len() < 1024 {
            Bytes::copy_from_slice(payload)
        } else {
            bytes.slice_ref(payload)
        };
        Ok(Some(Frame { from, message, payload }))
    }

    fn is_sending(&self) -> bool {
        !self.sends.is_empty()
    }

    fn forget(&mut self, peer: Rank) {
        self.sends.remove(&peer);
        self.receives.remove(&peer);
    }

    fn rings_doorbell(&self) -> bool {
        false
    }

    fn poll_interval(&self, now: Instant) -> Duration {
        // A receive that has begun may need several polls.
        if self.receives.is_empty() { self.flow.poll_interval(now) } else { Duration::ZERO }
    }
}
