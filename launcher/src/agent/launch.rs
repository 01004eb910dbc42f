//! The agent's last task: run Open MPI's process for this host, and remove all that it leaves.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{io, thread};

use bluefog_control::{Client, Purpose, set_keepalive};
use crossbeam_channel::{Receiver, Sender, select};
use rustix::process::{Pid, Resource};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM};

use super::passthrough;
use super::scratch::Scratch;
use crate::diagnosis::{Context, SystemError};
use crate::process::{self, Exit, ProcessTree};
use crate::protocol::LaunchSpec;
use crate::timeouts::Timeouts;
use crate::variables::Environment;

/// Where Open MPI's components put shared memory. `vader` is the name of `sm` in Open MPI 4.
const BACKING_FOLDERS: [&str; 3] =
    ["btl_vader_backing_directory", "osc_sm_backing_directory", "osc_rdma_backing_directory"];

/// Returns the command's exit. A message from `disconnect` to `disconnected` means that bfrun is
/// done or gone, and kills the command.
pub fn run(
    mut spec: LaunchSpec,
    mut environment: Environment,
    disconnect: Sender<()>,
    disconnected: &Receiver<()>,
) -> Result<Exit, SystemError> {
    for (name, value) in spec.environment {
        match value {
            Some(value) => environment.0.insert(name, value),
            None => environment.0.remove(&name),
        };
    }
    let timeouts = Timeouts::new(&environment);
    watch_bfrun(&environment, timeouts.keepalive, disconnect).context("reach bfrun")?;
    let signals = process::watch_signals(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let scratch = Scratch::new(&spec.token, &environment);
    scratch.create()?;
    let tree = ProcessTree::adopt()?;
    process::raise_limit(Resource::Memlock); // InfiniBand pins the memory that it sends.

    for name in BACKING_FOLDERS.map(|parameter| format!("OMPI_MCA_{parameter}")) {
        if environment.get(name.replace("vader", "sm")).is_none() {
            spec.defaults.push((name.into(), scratch.shared_memory.clone().into()));
        }
    }
    let mut command = Command::new(&spec.command[0]);
    // Our stdout is for replies.
    command.args(&spec.command[1..]).stdin(Stdio::null()).stdout(io::stderr());
    command.env_clear().envs(passthrough::pack(environment, spec.defaults).0);
    let child = process::die_with_parent(command.env("TMPDIR", &scratch.session)).spawn();
    let child = Pid::from_child(&child.context(format!("run {}", spec.command[0].display()))?);

    let mut exit = None;
    while exit.is_none() {
        select! {
            recv(disconnected) -> _ => break,
            recv(signals) -> signal => match signal {
                Ok(SIGCHLD) => exit = tree.exit_of(child),
                _ => break,
            },
        }
    }
    // Given SIGTERM, mpirun would take a second, and report the ranks that we stop as failures.
    tree.terminate(exit.is_none().then_some(child), timeouts.leftovers);
    Ok(exit.unwrap_or(Exit::Signal(SIGKILL)))
}

/// If the launching host loses power our stdin stays open, but TCP's keepalive notices.
fn watch_bfrun(environment: &Environment, interval: Duration, lost: Sender<()>) -> io::Result<()> {
    let client = Client::new(|name| environment.text(name)).ok_or(io::ErrorKind::InvalidInput)?;
    let mut connection = client.connect(Purpose::Keepalive, None)?;
    set_keepalive(&connection, interval)?;
    thread::spawn(move || {
        let _ = io::copy(&mut connection, &mut io::sink());
        lost.send(())
    });
    Ok(())
}
