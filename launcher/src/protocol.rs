//! The messages between bfrun and its helper processes: the host agents and the rank wrappers.
//!
//! Each is sent as a `bluefog_control::frame`. Until the launch, an agent has its stdin and stdout
//! for that. All else goes over control connections.

use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use bluefog_control::Rank;
use serde::{Deserialize, Serialize};

use crate::probe::Query;
use crate::probe::network::Listener;
use crate::process::Exit;
use crate::scratch::Folders;
use crate::tunnel::Entrance;
use crate::variables::Variables;

/// The first arguments that make the executable a host agent, and a rank wrapper.
pub const AGENT_MODE: &str = "__agent";
pub const WRAPPER_MODE: &str = "__wrapper";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The name of a host's control socket. `job` is random.
pub fn socket_name(job: &str, hostname: &str) -> String {
    format!("bfrun-{job}-{hostname}")
}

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
    /// The last request. If it starts mpirun, reply with its `Exit`, once nothing is left of it.
    Launch(Box<LaunchSpec>),
}

/// An agent's part in the job.
#[derive(Serialize, Deserialize)]
pub struct LaunchSpec {
    /// The first part of the [`socket_name`].
    pub job: String,
    /// The host's place in the list.
    pub host: usize,
    /// `None` on the launching host.
    pub tunnel: Option<Entrance>,
    /// The ranks whose wrappers it starts itself.
    pub ranks: Range<Rank>,
    /// Whether those go on if bfrun is lost.
    pub outlives_bfrun: bool,
    /// The command and its whole environment, on the launching host under `--mpi`.
    pub mpirun: Option<(Vec<OsString>, Variables)>,
    /// Under `--mpi`.
    pub folders: Option<Folders>,
}

/// From an agent to bfrun, once the job runs.
#[derive(Serialize, Deserialize)]
pub enum AgentReport {
    /// Someone has signalled the agent, as Slurm does to every process of a step.
    Signalled(i32),
    /// A wrapper that it started has ended.
    WrapperEnded(Rank),
}

/// What the ranks of one host run. It bypasses mpirun, which would interpret arguments such as `:`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<OsString>,
    pub variables: Variables,
    /// Patterns for those of the wrapper's own variables that go on top.
    pub inherited: String,
    /// The rank that gets bfrun's stdin.
    pub stdin: Rank,
    /// Whether a rank that has called `bf.init()` goes on if bfrun is lost.
    pub outlives_bfrun: bool,
    /// Those of the host. `None` if mpirun places the ranks.
    pub ranks: Option<Range<Rank>>,
}

/// From bfrun to a wrapper, which has sent its host name, and been sent its [`Program`]. Closing
/// the connection ends both the rank and the wrapper, unless the rank outlives bfrun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Run the program; after `CleanedUp`, once more.
    Start,
    /// The process with this id has called `bf.init()`. The command may be a script around it.
    Attached(i32),
    /// Signal the rank.
    Signal(i32),
    /// Kill the rank and all its descendants.
    Kill,
    /// The same, if the program is stopped. One that is only silent may be behind a cut link.
    KillIfFrozen,
    /// Exit with the rank's code. Only then does an mpirun see it.
    Release,
}

/// From a wrapper to bfrun: one of the first three, and later `CleanedUp`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Ended(Exit),
    /// The command could not be run, with this `errno`.
    NotStarted(i32),
    /// mpirun has told the wrapper to terminate, as it does after `MPI_Abort`.
    Aborted,
    /// The rank's descendants have ended too, and all output has been sent.
    CleanedUp,
    /// The order to send SIGSTOP has been carried out.
    Suspended,
}
