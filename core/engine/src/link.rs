//! Links carry messages between ranks, in order for each pair, and never block.

use std::time::{Duration, Instant};

use bluefog_membership::{Process, Rank};
use bluefog_tensor::Region;
use bytes::Bytes;

use crate::wire::Message;

/// The sizes that suit a link, in bytes. Each is a multiple of 16, so that chunks hold whole
/// elements.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest payload that rides with its header.
    pub inline: usize,
    /// The largest payload of one message.
    pub chunk: usize,
    /// How far a sender may run ahead of its receiver.
    pub window: usize,
}

/// A message that has arrived. The payload may point into the link's own buffers; a link keeps
/// working however many payloads are held.
#[derive(Debug)]
pub struct Frame {
    /// The sender.
    pub from: Rank,
    /// What it says.
    pub message: Message,
    /// Empty if the message has none.
    pub payload: Bytes,
}

/// A peer that can no longer be reached.
#[derive(Debug)]
pub struct Broken {
    /// The peer's rank.
    pub peer: Rank,
    /// What the link knows of the cause.
    pub reason: String,
}

/// What the engine needs of a transport. `bluefog_links::contract` tests each against these rules.
pub trait Link: Send {
    /// The sizes to use with `peer`.
    fn limits(&self, peer: Rank) -> Limits;

    /// Copies a message out, or returns false if there is no room for it yet. Room comes back as
    /// the peer receives.
    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken>;

    /// The next message from any peer.
    fn receive(&mut self) -> Result<Option<Frame>, Broken>;

    /// Whether messages already accepted still need calls to `receive` to get on their way.
    fn is_sending(&self) -> bool {
        false
    }

    /// Drops what is on its way to or from a peer that has died.
    fn forget(&mut self, _peer: Rank) {}

    /// From now on `peer`'s rank means that process. Whoever had the rank before has been
    /// forgotten, and no payload of it is held. `own` is this process.
    fn admit(&mut self, _own: &Process, _peer: &Process) {}

    /// The rank's program has ended, and its process soon will. From now on `is_sending` must be
    /// true for as long as an exit could lose a message. Returns how long that is worth waiting for.
    fn begin_closing(&mut self) -> Duration {
        Duration::ZERO
    }

    /// A thread is about to sleep on the rank's doorbell. It `is_idle` if it waits for no call, but
    /// only for peers' requests.
    fn before_sleep(&mut self, _is_idle: bool) {}

    /// Whether every arrival, and all room that comes back, rings this rank's doorbell. If not, a
    /// waiting rank has to poll.
    fn rings_doorbell(&self) -> bool;

    /// How long it can go unpolled from `now` on, without slowing anything down.
    fn poll_interval(&self, _now: Instant) -> Duration {
        Duration::ZERO
    }
}
