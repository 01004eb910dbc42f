//! Runs Open MPI's process for this host, and removes all that it leaves.

use std::io;
use std::process::{Command, Stdio};
use std::thread;

use crossbeam_channel::{Receiver, Sender, select};
use rustix::process::{Pid, Resource, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use super::{Duty, Scratch, handover};
use crate::control::{Client, Purpose};
use crate::error::{Context, Result};
use crate::process::{self, Exit, Family};
use crate::variables::Environment;

/// Where Open MPI's components put shared memory. `vader` is the name of `sm` in Open MPI 4.
const BACKING_FOLDERS: [&str; 3] =
    ["btl_vader_backing_directory", "osc_sm_backing_directory", "osc_rdma_backing_directory"];

/// Returns the command's exit. A message on `lifeline`, which `cut` sends to, kills the command.
pub fn perform(
    mut duty: Duty,
    mut environment: Environment,
    cut: Sender<()>,
    lifeline: &Receiver<()>,
) -> Result<Exit> {
    for (name, value) in duty.environment {
        match value {
            Some(value) => environment.0.insert(name, value),
            None => environment.0.remove(&name),
        };
    }
    watch_bfrun(&environment, cut).context("reach bfrun")?;
    let signals = process::watch_signals(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let scratch = Scratch::new(&duty.token, &environment);
    scratch.create()?;
    let family = Family::adopt()?;
    process::raise_limit(Resource::Memlock); // InfiniBand pins the memory that it sends.

    for name in BACKING_FOLDERS.map(|parameter| format!("OMPI_MCA_{parameter}")) {
        if environment.get(name.replace("vader", "sm")).is_none() {
            duty.defaults.push((name.into(), scratch.shared_memory.clone().into()));
        }
    }
    let program = duty.command.remove(0);
    let mut command = Command::new(&program);
    // Our stdout is for answers.
    command.args(duty.command).stdin(Stdio::null()).stdout(io::stderr());
    command.env_clear().envs(handover::pack(environment, duty.defaults).0);
    command.env("TMPDIR", &scratch.session);
    let child = process::die_with_parent(&mut command).spawn();
    let child = Pid::from_child(&child.context(format!("run {}", program.display()))?);

    let exit = wait(&family, child, &signals, lifeline);
    // Asked politely, mpirun takes a second and reports the ranks that we stop as failures.
    family.terminate(exit.is_none().then_some(child));
    Ok(exit.unwrap_or(Exit::Signal(Signal::KILL.as_raw())))
}

/// A launching host that loses power closes no stdin, but a control connection notices.
fn watch_bfrun(environment: &Environment, cut: Sender<()>) -> io::Result<()> {
    let client = Client::new(|name| environment.text(name)).ok_or(io::ErrorKind::InvalidInput)?;
    let mut connection = client.connect(Purpose::Keepalive, None)?;
    thread::spawn(move || {
        let _ = io::copy(&mut connection, &mut io::sink());
        cut.send(())
    });
    Ok(())
}

/// Returns the child's exit, or `None` if the job is to end before that.
fn wait(
    family: &Family,
    child: Pid,
    signals: &Receiver<i32>,
    lifeline: &Receiver<()>,
) -> Option<Exit> {
    loop {
        select! {
            recv(lifeline) -> _ => return None,
            recv(signals) -> signal => if signal != Ok(SIGCHLD) {
                return None;
            },
        }
        if let Some(exit) = family.exit_of(child) {
            return Some(exit);
        }
    }
}
