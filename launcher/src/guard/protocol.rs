//! What bfrun and a guard say to each other, on the guard's stdin and stdout.
//!
//! A message is a line of JSON, because srun passes output on by lines. The guard starts with its
//! greeting, and then answers each request in turn.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::survey::Questions;
use crate::survey::network::Beacon;
use crate::variables::Variables;

/// Followed by the version. It must never change, so that any two versions can tell each other so.
pub const GREETING: &str = "bfrun guard, version ";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Take on these variables, and answer with the `Facts`.
    Survey(Variables, Questions),
    /// Answer with the source address of the route to each: `Vec<Option<IpAddr>>`.
    Route(Vec<IpAddr>),
    /// Answer with an `Answer<Beacon>` on this address.
    Light(IpAddr),
    /// Answer with `Vec<Answer<()>>`, within the time.
    Visit(Vec<Beacon>, Duration),
    /// The last request. Answer with the command's `Exit`, once nothing is left of it.
    Run(Duty),
}

/// The process to guard: mpirun on the launching host, and its daemon on the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Duty {
    pub command: Vec<OsString>,
    /// Changes to the environment of the command, and so of the ranks. `None` unsets a variable.
    pub environment: Vec<(OsString, Option<OsString>)>,
    /// For this host's ranks, where they have no such variable.
    pub defaults: Variables,
    /// Names this host's temporary folders.
    pub token: String,
}
