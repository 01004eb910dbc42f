//! What nodes and clients say to one another, as JSON. Each request names the type of its reply.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use bluefog_membership::{Address, Command, Incarnation, Position, State};
use bluefog_tcp::Secret;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::raft::{Era, Types};
use crate::store::Data;

/// The longest frame. The longest message is a briefing, in which JSON takes up to four characters
/// for each byte.
pub(crate) const MAX_FRAME: usize = 32 << 20;

pub(crate) fn encoded(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("its keys are numbers or strings")
}

/// A connection's first frame. Every version must be able to read this, and an [`Answer`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    /// The sender and the receiver. A client is neither a node, nor knows whom it will reach.
    pub ends: Option<[Incarnation; 2]>,
    pub is_lifeline: bool,
}

/// The first frame the other way.
#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Accepted,
    /// To a lifeline of a process that is not in this node's state.
    Stranger,
    /// Another process has this address now.
    Mistaken,
    OtherVersion(String),
}

/// All later frames. The number pairs a reply with its request.
#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    Request(u64, Box<Request>),
    Reply(u64, Value),
}

/// The processes that are known to have ended, each with the reason if that is known too.
pub(crate) type Deaths = BTreeMap<Incarnation, Option<String>>;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// An `Option` of openraft's reply.
    Raft(Era, RaftRequest),
    /// `()`.
    Propose(Command),
    /// A [`Pong`]. The version is that of the sender's state.
    Ping { version: u64, progress: Progress, deaths: Deaths },
    /// A [`Sealed`]. Stop Raft, for a recovery by a sender that is in this era.
    Seal { era: u64, deaths: Deaths },
    /// A `Result` of a [`Welcome`] or a [`Refusal`].
    Join { incarnation: Incarnation, address: Address, dialled: IpAddr },
    /// An `Option<Vec<u8>>`.
    Briefing,
    /// A [`Status`].
    Status,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RaftRequest {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Data),
    TransferLeader(TransferLeaderRequest<Types>),
}

/// How far a process has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The first step that it has not begun.
    pub position: Position,
    /// How many samples it has trained on.
    pub samples: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Pong {
    /// The job has gone on without the sender of the ping.
    Gone,
    Alive {
        has_majority: bool,
        deaths: Deaths,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Sealed {
    pub era: u64,
    pub state: Arc<State>,
    pub deaths: Deaths,
}

/// What a newcomer needs to start its node and its links.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// It has the newcomer.
    pub state: Arc<State>,
    /// The secret of the job's TCP link.
    pub link_secret: Secret,
}

/// Why a job gives a newcomer no rank.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    /// It has as many processes as it may.
    #[error("the job has {0} ranks already, which is its --max-np")]
    Full(usize),
    /// It has no `max_ranks`.
    #[error("the job takes no newcomers, since it was started without --max-np")]
    Closed,
    /// Its training is over.
    #[error("the job has ended")]
    Ended,
    /// The process that was asked cannot change the state just now.
    #[error("that rank cannot reach a majority of the job's voters")]
    NoMajority,
}

impl Refusal {
    /// Why a job in this state has no room for so many newcomers, if it has none.
    pub fn of(state: &State, newcomers: usize) -> Option<Self> {
        (state.vacancies() < newcomers).then_some(match state.terms.max_ranks {
            _ if state.ending.is_some() => Self::Ended,
            Some(most) => Self::Full(most),
            None => Self::Closed,
        })
    }
}

/// A job, as one of its processes sees it.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Its processes and its view.
    pub state: Arc<State>,
    /// The latest news of each process, as far as there is any.
    pub progress: BTreeMap<Incarnation, Progress>,
    /// The processes that vote.
    pub voters: Vec<Incarnation>,
    /// If not, all this may be out of date.
    pub has_majority: bool,
}
