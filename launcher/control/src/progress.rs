//! How far a rank has come through its program's calls.
//!
//! bfrun compares a lost rank with the others, to tell whether the job went on without it or had
//! only its last work left, such as a final save. Clock times would not show that, since some
//! ranks run behind others.

use serde::{Deserialize, Serialize};

/// The kinds of call that [`Progress`] tells apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// `join`, before which the ranks may have made different numbers of collectives.
    Drain,
    /// A collective that moves no data.
    Barrier,
    /// A call that all ranks make.
    Collective,
    /// Gossip, a window's transfer or an optimizer's step. Ranks may make different numbers.
    Training,
}

/// A place in the program. Each count starts again when the one before it rises, so that ranks
/// which have made uneven numbers of calls still compare, in the order of the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Position {
    joins: u64,
    collectives: u64,
    training_calls: u64,
}

/// The places of a rank's latest calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Progress {
    /// Of any kind.
    last_call: Position,
    /// Other than a barrier.
    last_exchange: Position,
    last_training: Position,
}

impl Progress {
    /// The progress after one more call.
    pub fn after(self, call: Call) -> Self {
        let Position { joins, collectives, training_calls } = self.last_call;
        let (joins, collectives, training_calls) = match call {
            Call::Drain => (joins + 1, 0, 0),
            Call::Barrier | Call::Collective => (joins, collectives + 1, 0),
            Call::Training => (joins, collectives, training_calls + 1),
        };
        let last_call = Position { joins, collectives, training_calls };
        let last_exchange = if call == Call::Barrier { self.last_exchange } else { last_call };
        let last_training = if call == Call::Training { last_call } else { self.last_training };
        Self { last_call, last_exchange, last_training }
    }

    /// The progress of all ranks once the view with this number has admitted newcomers.
    pub fn admitted(view: u64) -> Self {
        let last_call = Position { joins: view << 32, ..Position::default() };
        Self { last_call, last_exchange: last_call, last_training: last_call }
    }

    /// Whether this rank has gone on with the job after the place where another was `lost`.
    ///
    /// Programs often end with a barrier, or a few collectives of results. Those must not hide a
    /// rank's own error.
    pub fn has_passed(self, lost: Self, is_own_error: bool) -> bool {
        let reached = match is_own_error {
            false => self.last_call,
            true if lost.last_training == Position::default() => self.last_exchange,
            true => self.last_training,
        };
        reached > lost.last_call
    }
}
