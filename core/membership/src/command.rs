//! The commands that change a job's state. One that is repeated, or comes too late, does nothing.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Address, Incarnation, Position};

/// How a process has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// It has handed over its part of the model, and left.
    Left,
    /// Its process is known to have ended.
    Died,
    /// It has been silent for too long. It may be frozen or cut off, and so may still run.
    Evicted,
}

/// One entry of the log. `by` is the process that it is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Command {
    /// A newcomer asks for a rank. It has reached the process `contact` at the address `dialled`,
    /// whose state had so many [`departures`](crate::State::departures).
    Reserve {
        by: Incarnation,
        address: Address,
        contact: Incarnation,
        dialled: IpAddr,
        departures: u64,
    },
    /// It has come to the loop of this phase, and has found this shared memory.
    Enter { by: Incarnation, phase: u32, memory: Option<(u64, usize)> },
    /// A member wants the transition with this number.
    Request { by: Incarnation, number: u64 },
    /// It will not pass this position until that transition has one.
    Hold { by: Incarnation, number: u64, position: Position },
    /// It waits in that transition, at this position, and has no call in flight.
    Ready { by: Incarnation, number: u64, position: Position, leaves: bool },
    /// It has died or is silent. It is known to have trained on so many samples.
    Remove { by: Incarnation, departure: Departure, reason: String, samples: u64 },
    /// A member's program has ended, so no newcomer can be admitted.
    Finish { by: Incarnation },
}
