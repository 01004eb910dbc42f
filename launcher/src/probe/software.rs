//! The versions of what is installed on this host.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::output_within;
use crate::variables::Environment;

/// As `packages.py` prints them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Packages {
    pub python: Option<String>,
    pub bluefog: Option<String>,
    pub torch: Option<String>,
    pub nccl: Option<String>,
}

pub fn mpi_version(
    mpirun: &OsStr,
    environment: &Environment,
    limit: Duration,
) -> Result<String, String> {
    let mut command = Command::new(mpirun);
    // It refuses to start without a home.
    command.arg("--version").env_clear().env("HOME", "/").envs(&environment.0);
    let text = output_within(&mut command, limit)?;
    // Such as "mpirun (Open MPI) 5.0.11". Version 4 may call itself OpenRTE.
    let line = text.lines().next().unwrap_or_default();
    let version = ["(Open MPI) ", "(OpenRTE) "].iter().find_map(|name| line.split_once(name));
    version.map(|(_, it)| it.trim().into()).ok_or(format!("it is not Open MPI's, but {line:?}"))
}

pub fn packages(environment: &Environment, limit: Duration) -> Result<Packages, String> {
    ask(Command::new(python()).args(["-c", include_str!("packages.py")]), environment, limit)
}

/// The interpreter of the environment that bfrun is installed in, or else the one on `PATH`.
pub fn python() -> PathBuf {
    let beside = env::current_exe().map(|bfrun| bfrun.with_file_name("python3"));
    beside.ok().filter(|python| python.exists()).unwrap_or("python3".into())
}

/// Runs a command whose last line is JSON.
pub fn ask<T: DeserializeOwned>(
    command: &mut Command,
    environment: &Environment,
    limit: Duration,
) -> Result<T, String> {
    let text = output_within(command.env_clear().envs(&environment.0), limit)?;
    let line = text.lines().last().unwrap_or_default();
    serde_json::from_str(line).map_err(|_| format!("it printed {line:?}"))
}
