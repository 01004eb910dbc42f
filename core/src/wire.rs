//! The messages that ranks exchange. Each is a postcard-encoded header and an optional payload.

use bluefog_membership::{Snapshot, ViewNumber};
use serde::{Deserialize, Serialize};

use crate::{Abort, Fault, Rank, Signature};

/// Bounds on what a header can hold, so that it fits every link.
pub(crate) const MAX_HEADER: usize = 4096;
/// The most dimensions that a tensor may have.
pub const MAX_DIMENSIONS: usize = 64;
/// The longest name that an operation may have, in bytes.
pub const MAX_NAME: usize = 1024;
/// The most calls that a rank may have in flight.
pub const MAX_IN_FLIGHT: usize = 1 << 16;
/// Reasons are cut to this many bytes.
const MAX_REASON: usize = 1024;

/// As much of a reason as a header can hold.
pub(crate) fn shortened(mut reason: String) -> String {
    let end = (0..=MAX_REASON).rev().find(|&end| reason.is_char_boundary(end));
    reason.truncate(end.unwrap_or(0));
    reason
}

/// Identifies one call on all its ranks, without their having to agree on anything first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub epoch: u64,
    /// A hash of the name, and of the edge for calls that are counted per edge.
    #[serde(with = "postcard::fixint::le")]
    pub lane: u64,
    /// The number of earlier calls in this lane and epoch.
    pub count: u64,
}

impl Key {
    /// Requests belong to no epoch, since the ranks that serve them may be in any.
    const NO_EPOCH: u64 = u64::MAX - 1;

    /// The key of a rank's request number `count`.
    pub fn of_request(client: Rank, count: u64) -> Self {
        Self { epoch: Self::NO_EPOCH, lane: client as u64, count }
    }

    /// The key under which all ranks make that attempt at a NCCL communicator.
    pub fn of_connection(attempt: u64) -> Self {
        Self { epoch: Self::NO_EPOCH - 1, lane: 0, count: attempt }
    }

    /// For news that concerns no call.
    pub fn of_epoch(epoch: u64) -> Self {
        Self { epoch, lane: 0, count: 0 }
    }

    pub fn is_connection(self) -> bool {
        self.epoch == Self::NO_EPOCH - 1
    }

    pub fn is_request(self) -> bool {
        self.epoch == Self::NO_EPOCH
    }
}

/// One of a call's exchanges. A collective starts them again whenever its participants change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Step {
    pub snapshot: Snapshot,
    pub number: u32,
}

/// What a rank can ask of a neighbour's window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verb {
    /// Overwrite the client's slot, or add to it, with `scale` times the tensor, and with `p`.
    Write {
        adds: bool,
        scale: f64,
        p: Option<f64>,
        locks: bool,
    },
    Get {
        with_p: bool,
    },
    Lock,
    Unlock,
}

/// Starts the other half of a call at a rank whose program takes no part.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request {
    /// The key of the call that created the window.
    pub window: Key,
    pub verb: Verb,
    /// The client's view. In any but the first it may have become a neighbour.
    pub view: ViewNumber,
}

/// A sender's half of an edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub len: usize,
    /// The sender's weight, which the receiver folds into its own.
    pub scale: f64,
}

/// A receiver's half of an edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Want {
    /// An offer would be a mismatch.
    Nothing,
    /// An offer is expected, and not needed.
    Declined,
    /// `len` bytes, of which the first `credit` may be sent now.
    Bytes { len: usize, credit: usize },
}

/// A rank's promise to launch an edge on NCCL, if the peer's ticket matches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    /// The communicator.
    pub attempt: u64,
    /// A digest of the set of calls that the rank had started, this one included.
    pub history: u64,
    /// Digests of the lengths of the runs that it sends, and of those that it receives.
    pub sends: u64,
    pub receives: u64,
}

/// How a rank can move an edge's payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Via {
    /// It is in host memory.
    Host,
    /// It is on a GPU, but must pass through host memory.
    Staging,
    Nccl(Box<Ticket>),
}

/// What one rank means to do with one peer in one step. A small payload rides along.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub signature: Signature,
    pub offer: Option<Offer>,
    pub want: Want,
    pub via: Via,
    /// Ranks whose stamps differ have heard of different losses, and so may have other graphs.
    pub stamp: u64,
}

impl Claim {
    /// Whether its sender waits for an answer.
    pub fn is_binding(&self) -> bool {
        self.offer.is_some() || matches!(self.want, Want::Bytes { .. })
    }
}

/// Follows a wait from rank to rank, along claims that have yet to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub origin: Rank,
    pub serial: u64,
}

/// What a rank is doing instead of answering.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Doing {
    Computing,
    /// It has made the call, and is held up by these ranks, or else by a mutex or its GPU.
    Taking(Vec<Rank>),
    /// It waits in another call, for these ranks.
    Waiting(String, Vec<Rank>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Body {
    Request(Request),
    Claim(Claim),
    /// Ends an edge: the answer to a claim that has no counterpart, or a withdrawal.
    Refusal(Fault),
    /// The payload is the next chunk.
    Data,
    /// The sender may go on up to this offset.
    Credit(usize),
    /// Aborts the generation of the key's epoch.
    Abort(Box<Abort>),
    AbortConfirmed,
    /// Asks to take back a claim's ticket. A peer that has answered the claim ignores this.
    Revoke,
    Revoked,
    /// Ends the attempt at a NCCL communicator that the key counts.
    NcclFailure(Fault),
    /// The sender makes no more calls in the key's epoch. If it is idle, all that it has made have
    /// ended, so it takes part in no collective that the receiver has yet to start.
    Joined {
        is_idle: bool,
    },
    /// Asks a rank that has joined whether it made the call. If it did so, and well, it is silent.
    Question,
    /// `Joined` if it did not, or else how the call failed.
    Answer(Fault),
    /// For the claim with this key and step.
    Probe(Probe),
    /// To the origin of the probe with that serial number. `calls` counts the sender's, ever.
    Sighting {
        serial: u64,
        calls: u64,
        doing: Doing,
    },
}

/// A header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub(crate) key: Key,
    pub(crate) step: Step,
    pub(crate) body: Body,
}

impl Message {
    /// One that belongs to no exchange.
    pub(crate) fn about(key: Key, body: Body) -> Self {
        Self { key, step: Step::default(), body }
    }

    /// Appends the encoding to `bytes`.
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        *bytes = postcard::to_extend(self, std::mem::take(bytes)).expect("a vector has room");
        debug_assert!(bytes.len() - start <= MAX_HEADER);
    }

    /// The message at the start of `bytes`, and the bytes after it.
    pub(crate) fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), String> {
        postcard::take_from_bytes(bytes).map_err(|error| {
            format!("unreadable message ({error}); do all ranks run the same version?")
        })
    }
}
