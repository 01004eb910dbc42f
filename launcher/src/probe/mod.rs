//! The host probe: what an agent finds out about its own host. `checks` evaluates the result.

pub mod gpu;
pub mod infiniband;
pub mod network;
pub mod software;
pub mod system;

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use bluefog_control::random_token;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::scratch::Folders;
use crate::variables::{Environment, Variables};
use gpu::Gpus;
use infiniband::Infiniband;
use network::{Interface, ReservedPort};

/// What to look at. The optional parts start a process, so they are skipped where they can be.
#[derive(Serialize, Deserialize)]
pub struct Query {
    /// Where the ranks are to run. The agent moves there.
    pub directory: Option<OsString>,
    pub mpirun: Option<OsString>,
    pub gpus: bool,
    pub verbs: bool,
    pub folders: bool,
    pub packages: bool,
    /// For each such process.
    pub limit: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct HostInfo {
    pub hostname: String,
    /// Tells apart machines that have one host name.
    pub boot_id: String,
    /// All that the ranks would inherit there.
    pub variables: Variables,
    /// The most files that a process may open.
    pub open_files: Option<u64>,
    /// For `torch.distributed`.
    pub free_port: Option<u16>,
    /// For Open MPI. Their paths are empty unless the query asks for them.
    pub folders: Folders,
    pub cores: usize,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: Option<u64>,
    pub directory: Result<(), String>,
    pub interfaces: Vec<Interface>,
    /// The address on which the ssh connection arrived.
    pub ssh_address: Option<IpAddr>,
    pub infiniband: Infiniband,
    /// Whether InfiniBand's library can be loaded.
    pub verbs: Option<Result<(), String>>,
    /// The version of Open MPI.
    pub mpi: Option<Result<String, String>>,
    pub gpus: Option<Gpus>,
    pub packages: Option<Result<software::Packages, String>>,
}

/// `environment` is the one that the ranks will have.
pub fn run(query: &Query, environment: &Environment, port: Option<&ReservedPort>) -> HostInfo {
    let Query { directory, mpirun, gpus, verbs, folders, packages, limit } = query;
    let directory = directory.as_ref().map_or(Ok(()), env::set_current_dir);
    // The client's address and port, and then ours.
    let connection = environment.text("SSH_CONNECTION").unwrap_or_default();
    let shared_memory = rustix::fs::statvfs("/dev/shm").ok();
    let token = random_token().ok().filter(|_| *folders); // Hosts may share their folders.
    HostInfo {
        hostname: system::hostname(),
        boot_id: system::boot_id(),
        variables: environment.0.clone().into_iter().collect(),
        open_files: getrlimit(Resource::Nofile).current,
        free_port: port.map(|port| port.number),
        folders: token.map(|token| Folders::choose(&token, environment)).unwrap_or_default(),
        cores: system::cores(),
        shared_memory: shared_memory.map(|system| system.f_blocks * system.f_frsize),
        directory: directory.map_err(|error| error.to_string()),
        interfaces: network::interfaces(),
        ssh_address: connection.split(' ').nth(2).and_then(|address| address.parse().ok()),
        infiniband: infiniband::inspect(),
        verbs: verbs.then(|| infiniband::try_verbs(environment, *limit)),
        mpi: mpirun.as_ref().map(|mpirun| software::mpi_version(mpirun, environment, *limit)),
        gpus: gpus.then(|| gpu::count(environment, *limit)),
        packages: packages.then(|| software::packages(environment, *limit)),
    }
}
