//! The messages between bfrun and its helper processes: the host agents and the rank wrappers.
//!
//! Each is sent as a `bluefog_control::frame`: to an agent over its stdin and stdout, and to a
//! wrapper over a control connection. That crate has the messages for the library in a rank.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::probe::Query;
use crate::probe::network::Listener;
use crate::process::Exit;
use crate::variables::Variables;

/// The first arguments that make the executable a host agent, and a rank wrapper.
pub const AGENT_MODE: &str = "__agent";
pub const WRAPPER_MODE: &str = "__wrapper";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// An agent's first message. It must never change, so that two versions can tell that they differ.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub bfrun_version: String,
}

/// From bfrun to an agent, which sends one reply to each.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Take on these variables, and reply with the `HostInfo`.
    Probe(Variables, Query),
    /// Reply with the source address of the route to each: `Vec<Option<IpAddr>>`.
    Route(Vec<IpAddr>),
    /// Listen on this address, and reply with `Result<Listener, String>`.
    Listen(IpAddr),
    /// Connect to each within the time, and reply with `Vec<Result<(), String>>`.
    Connect(Vec<Listener>, Duration),
    /// The last request. Reply with the command's `Exit`, once nothing is left of it.
    Launch(LaunchSpec),
}

/// What an agent runs: mpirun on the launching host, and mpirun's daemon on the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LaunchSpec {
    pub command: Vec<OsString>,
    /// Changes to the environment of the command, and so of the ranks. `None` unsets a variable.
    pub environment: Vec<(OsString, Option<OsString>)>,
    /// Variables for this host's ranks, where they have none of that name.
    pub defaults: Variables,
    /// Names this host's temporary folders.
    pub token: String,
}

/// From bfrun to a wrapper. Closing the connection ends both the rank and the wrapper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Run this command. It bypasses mpirun, which would interpret arguments such as `:`.
    Start(Vec<OsString>),
    /// The process with this id has called `bf.init()`. The command may be a script around it.
    Attached(i32),
    /// Signal the rank.
    Signal(i32),
    /// Kill the rank and all its descendants.
    Kill,
    /// Exit with the rank's code, which lets mpirun see it.
    Release,
}

/// From a wrapper to bfrun: one of the first three, and then `CleanedUp`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Ended(Exit),
    /// The command could not be run, with this `errno`.
    NotStarted(i32),
    /// The wrapper was told to terminate, as mpirun does after `MPI_Abort`.
    Aborted,
    /// The rank's descendants have ended too, and all output has been sent.
    CleanedUp,
}
