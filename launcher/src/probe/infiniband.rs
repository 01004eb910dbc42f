//! The RDMA ports of this host, their library, and how much memory a rank may lock for them.
#![allow(unsafe_code)]

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fmt, fs};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

use super::software;
use super::system::entries;
use crate::variables::Environment;

/// The argument that makes the executable print what [`load_verbs`] gives.
pub const MODE: &str = "__verbs";

#[derive(Clone, Serialize, Deserialize)]
pub struct Infiniband {
    pub ports: Vec<Port>,
    /// In bytes, if there is a limit.
    pub locked_memory_limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    /// As UCX spells it: `mlx5_0:1`.
    pub name: String,
    /// `ACTIVE`, `DOWN`, `INIT` and so on.
    pub state: String,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.name, self.state)
    }
}

pub fn inspect() -> Infiniband {
    let mut ports = Vec::new();
    for (device, path) in entries(Path::new("/sys/class/infiniband")) {
        for (number, path) in entries(&path.join("ports")) {
            // Such as "4: ACTIVE".
            let state = fs::read_to_string(path.join("state")).unwrap_or_default();
            let state = state.split_whitespace().last().unwrap_or("UNKNOWN").into();
            ports.push(Port { name: format!("{device}:{number}"), state });
        }
    }
    ports.sort();
    // Containers are often given this capability instead of a higher limit.
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // The agent raises the soft limit to the hard one.
    let limit = getrlimit(Resource::Memlock).maximum;
    Infiniband { ports, locked_memory_limit: limit.filter(|_| !is_exempt) }
}

/// In a process of its own, whose loader searches where that of a rank will.
pub fn try_verbs(environment: &Environment, limit: Duration) -> Result<(), String> {
    software::ask(Command::new("/proc/self/exe").arg(MODE), environment, limit)?
}

pub fn load_verbs() -> Result<(), String> {
    // SAFETY: the library's initialisers ask nothing of their caller.
    let library = unsafe { libloading::Library::new("libibverbs.so.1") };
    library.map(drop).map_err(|error| error.to_string())
}
