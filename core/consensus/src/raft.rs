//! The types with which openraft is used.

use std::fmt;

use bluefog_membership::{Command, Incarnation, State};
use serde::{Deserialize, Serialize};

/// What the log carries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// The first of an [`Era`]: the state that it starts from.
    Restore(Box<State>),
    Command(Command),
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

openraft::declare_raft_types!(pub(crate) Types: D = Entry, R = (), Node = openraft::EmptyNode);

/// One run of Raft. A job needs another only after a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Era {
    /// From 1. A node that has yet to hear of any has 0.
    pub number: u64,
    /// Its first voter.
    pub founder: Incarnation,
}
