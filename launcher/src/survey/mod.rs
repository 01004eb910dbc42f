//! What a guard finds out about its own host. Judging that is left to `checks`.

pub mod gpu;
pub mod infiniband;
pub mod network;
pub mod software;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};

use crate::variables::Environment;
use gpu::Gpus;
use infiniband::Infiniband;
use network::Interface;

/// A result that can cross to another host.
pub type Answer<T> = Result<T, String>;

/// What to look at. The optional parts start a process, so they are skipped where they can be.
#[derive(Serialize, Deserialize)]
pub struct Questions {
    /// Where the ranks are to run. The guard moves there.
    pub directory: Option<OsString>,
    pub mpirun: Option<OsString>,
    pub gpus: bool,
    pub packages: bool,
    /// For each such process.
    pub limit: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    pub cores: usize,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: Option<u64>,
    pub directory: Answer<()>,
    pub interfaces: Vec<Interface>,
    /// The address on which the ssh connection arrived.
    pub ssh_address: Option<IpAddr>,
    pub infiniband: Infiniband,
    /// The version of Open MPI.
    pub mpi: Option<Answer<String>>,
    pub gpus: Option<Gpus>,
    pub packages: Option<Answer<software::Packages>>,
}

/// `environment` is the one that the ranks will have.
pub fn take(questions: &Questions, environment: &Environment) -> Facts {
    let Questions { directory, mpirun, gpus, packages, limit } = questions;
    let directory = directory.as_ref().map_or(Ok(()), env::set_current_dir);
    // The client's address and port, and then ours.
    let connection = environment.text("SSH_CONNECTION").unwrap_or_default();
    let shared_memory = rustix::fs::statvfs("/dev/shm").ok();
    Facts {
        hostname: hostname(),
        cores: cores(),
        shared_memory: shared_memory.map(|system| system.f_blocks * system.f_frsize),
        directory: directory.map_err(|error| error.to_string()),
        interfaces: network::interfaces(),
        ssh_address: connection.split(' ').nth(2).and_then(|address| address.parse().ok()),
        infiniband: infiniband::inspect(),
        mpi: mpirun.as_ref().map(|mpirun| software::mpi_version(mpirun, environment, *limit)),
        gpus: gpus.then(|| gpu::count(environment, *limit)),
        packages: packages.then(|| software::packages(environment, *limit)),
    }
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// This honours both the affinity mask and a cgroup's quota.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The names and paths in a folder, if it exists.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}
