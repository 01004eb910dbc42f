//! One process of a job, and where its program is.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Rank;

/// Tells a process from all others, also from those that had its rank before. It is random.
pub type Incarnation = u64;

/// The start of one step of the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// How many loops of `bf.steps` came before this one.
    pub phase: u32,
    /// The step of that loop.
    pub step: u64,
}

/// How a process is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The same for the processes of one host, and for no others.
    pub host: String,
    /// That host's address on the job's network.
    pub ip: IpAddr,
    /// The port for the log's messages. Without one it has a Unix socket.
    pub control_port: Option<u16>,
    /// The port of its TCP link, if it has one.
    pub link_port: Option<u16>,
    /// The shared memory that it uses, if any, and its slot there.
    pub memory: Option<(u64, usize)>,
}

/// How far a process has come in joining its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has a rank, and runs the part of its program that precedes the loop.
    Starting,
    /// It waits to be admitted to the loop of this [`phase`](Position::phase).
    Waiting(u32),
    /// It is in the view.
    Member,
}

/// A member or a newcomer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its identity.
    pub incarnation: Incarnation,
    /// Its number in the job.
    pub rank: Rank,
    /// Its number on its host, by which a program chooses a GPU.
    pub local_rank: usize,
    /// How it is reached.
    pub address: Address,
    /// How far it has come.
    pub stage: Stage,
}

impl Process {
    /// Whether it is in the view.
    pub fn is_member(&self) -> bool {
        self.stage == Stage::Member
    }
}
