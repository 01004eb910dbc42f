//! The messages that ranks exchange. Each is encoded by postcard, and may be followed by a payload.
#![allow(missing_docs, reason = "a field without one is explained by its type or its parent")]

use bluefog_membership::{Rank, Snapshot, ViewNumber};
use serde::{Deserialize, Serialize};

use crate::{Fault, Signature};

/// The longest encoding of a message, without its payload. The limits below ensure it.
pub const MAX_ENCODED: usize = 4096;
/// The most dimensions that a tensor may have.
pub const MAX_DIMENSIONS: usize = 64;
/// The longest name that an operation may have, in bytes.
pub const MAX_NAME: usize = 1024;
/// The most calls that a rank may have in flight.
pub const MAX_IN_FLIGHT: usize = 1 << 16;
/// The text of an error is cut to this many bytes.
const MAX_REASON: usize = 1024;

/// As much of an error's text as a message can hold.
pub fn shortened(mut reason: String) -> String {
    let end = (0..=MAX_REASON).rev().find(|&end| reason.is_char_boundary(end));
    reason.truncate(end.unwrap_or(0));
    reason
}

/// Identifies one call on all its ranks. Each derives it from its own earlier calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub epoch: u64,
    /// A hash of the call's name, and also of the edge if calls are counted per edge.
    #[serde(with = "postcard::fixint::le")]
    pub tag: u64,
    /// The number of earlier calls with this tag in this epoch.
    pub count: u64,
}

impl Key {
    /// Requests belong to no epoch, since the ranks that serve them may be in any.
    const REQUESTS: u64 = u64::MAX - 1;
    const CONNECTIONS: u64 = u64::MAX - 2;

    /// The key of a rank's request number `count`.
    pub(crate) fn of_request(client: Rank, count: u64) -> Self {
        Self { epoch: Self::REQUESTS, tag: client as u64, count }
    }

    /// The key under which all ranks make that attempt to connect their GPUs.
    pub fn of_connection(attempt: u64) -> Self {
        Self { epoch: Self::CONNECTIONS, tag: 0, count: attempt }
    }

    /// For a message that concerns no call.
    pub(crate) fn of_epoch(epoch: u64) -> Self {
        Self { epoch, tag: 0, count: 0 }
    }

    pub(crate) fn is_connection(self) -> bool {
        self.epoch == Self::CONNECTIONS
    }

    pub(crate) fn is_request(self) -> bool {
        self.epoch == Self::REQUESTS
    }
}

/// Identifies one of a call's exchanges. A collective counts from 0 again whenever its
/// participants change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub snapshot: Snapshot,
    pub number: u32,
}

/// What a rank, the *client*, can ask of a neighbour's window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verb {
    /// Overwrite the client's slot, or add to it, with `scale` times the tensor, and with the
    /// push-sum weight `p`. With `locks`, hold the edge's mutex meanwhile.
    Write { adds: bool, scale: f64, p: Option<f64>, locks: bool },
    /// Send the registered tensor, and then perhaps its push-sum weight.
    Get { with_p: bool },
    /// Take the mutex of the edge from the client.
    Lock,
    /// Release it.
    Unlock,
}

/// Starts the other half of a call at a rank whose program takes no part.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The key of the call that created the window.
    pub window: Key,
    pub verb: Verb,
    /// The client's view. In any but the first it may have become a neighbour.
    pub view: ViewNumber,
}

/// What a rank is going to send on an edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// In bytes.
    pub len: usize,
    /// The sender's weight, which the receiver multiplies into its own.
    pub scale: f64,
}

/// What a rank expects to receive on an edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Want {
    /// An offer would be a mismatch.
    Nothing,
    /// An offer is allowed, but its data is not needed.
    Declined,
    /// `len` bytes, of which the first `credit` may be sent now.
    Bytes { len: usize, credit: usize },
}

/// A rank's promise to move bytes straight between GPUs, if its peers promise the same. Only the
/// device's code knows what the words mean. They are never all zero.
pub type DirectOffer = [u64; 2];

/// How a rank can move an edge's payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Via {
    /// It is in host memory.
    Host,
    /// It is on a GPU, but must pass through host memory. At the start of a collective this means
    /// that some member's tensor is on a GPU.
    Staging,
    /// It can go straight from GPU to GPU, if the peer makes the same offer.
    Direct(Box<DirectOffer>),
}

/// One rank's notice that its program has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Abort {
    /// That rank.
    pub rank: Rank,
    /// What the other ranks' errors say.
    pub reason: String,
    /// For their programs, which choose when to resume.
    pub note: String,
}

impl Abort {
    pub(crate) fn fault(&self) -> Fault {
        Fault::Aborted { rank: self.rank, reason: self.reason.clone() }
    }
}

/// The first message on an edge: what one rank means to do with one peer in one step. Each end
/// sends one, and a small payload comes in the same message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub signature: Signature,
    pub offer: Option<Offer>,
    pub want: Want,
    pub via: Via,
    /// The calling thread and the view of the call; see `stamp.rs`.
    pub stamp: u64,
}

impl Header {
    /// Whether its sender waits for an answer.
    pub(crate) fn expects_reply(&self) -> bool {
        self.offer.is_some() || matches!(self.want, Want::Bytes { .. })
    }
}

/// Follows a wait from rank to rank, along headers that have yet to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// The rank that wants to know why it waits.
    pub origin: Rank,
    /// Counts the origin's probes.
    pub serial: u64,
}

/// What a rank is doing instead of answering a header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// Its program is in no call.
    Computing,
    /// It has made the call, and is held up by these ranks, or else by a mutex or its GPU.
    InCall(Vec<Rank>),
    /// It waits in another call, with this title, for these ranks.
    Waiting(String, Vec<Rank>),
}

/// Goes to the origin of the probe with that serial number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeReply {
    pub serial: u64,
    /// How many calls the sender has ever made.
    pub calls: u64,
    pub activity: Activity,
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Request(Request),
    Header(Header),
    /// Ends an edge: it answers a header that has no counterpart, or withdraws from an exchange.
    Reject(Fault),
    /// The payload is the next chunk.
    Data,
    /// The sender may go on up to this offset.
    Credit(usize),
    /// Aborts the generation of the key's epoch.
    Abort(Box<Abort>),
    /// The answer to that.
    AbortConfirmed,
    /// Asks to take back the offer of a [direct](Via::Direct) route. A peer that has answered the
    /// header ignores this.
    Revoke,
    /// The answer of a peer that had not.
    Revoked,
    /// Ends the attempt to connect the GPUs whose key this has.
    DeviceFailure(Fault),
    /// The sender makes no more calls in the key's epoch. If it is idle, all that it has made have
    /// ended, so it takes part in no collective that the receiver has yet to start.
    Draining {
        is_idle: bool,
    },
    /// Asks a draining rank whether it made the call. It is silent if it did, and without a fault.
    CallQuery,
    /// [`Fault::Draining`] if it did not, or else how the call failed.
    CallQueryReply(Fault),
    /// Asks why the header with this key and step has not been answered.
    Probe(Probe),
    ProbeReply(ProbeReply),
    /// All ranks are to stop, and the sender's program has not begun this step of this loop.
    Stop {
        phase: u32,
        step: u64,
    },
}

/// All of a message but its payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub key: Key,
    pub step: Step,
    pub body: Body,
}

impl Message {
    /// One that belongs to no exchange.
    pub fn about(key: Key, body: Body) -> Self {
        Self { key, step: Step::default(), body }
    }

    /// Appends the encoding to `bytes`.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        *bytes = postcard::to_extend(self, std::mem::take(bytes)).expect("a vector has room");
        debug_assert!(bytes.len() - start <= MAX_ENCODED);
    }

    /// The message at the start of `bytes`, and the bytes after it.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), String> {
        postcard::take_from_bytes(bytes).map_err(|error| {
            format!("unreadable message ({error}); do all ranks run the same version?")
        })
    }
}
