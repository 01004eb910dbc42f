//! The agent's last task: start this host's wrappers or mpirun, and remove all that they leave.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io, thread};

use bluefog_control::{Client, Purpose, RANK, Rank, frame};
use crossbeam_channel::{Receiver, never, select};
use rustix::process::Pid;
use signal_hook::consts::SIGCHLD;

use crate::diagnosis::{Context, SystemError};
use crate::probe::system::hostname;
use crate::process::{self, Exit, ProcessTree};
use crate::protocol::{AgentReport, LaunchSpec, WRAPPER_MODE, socket_name};
use crate::scratch::Scratch;
use crate::timeouts::Timeouts;
use crate::tunnel;
use crate::variables::{Environment, Variables};

/// Lasts until bfrun is done or gone, and any ranks that outlive it have ended; or until mpirun
/// ends. Returns mpirun's exit in the last case.
pub fn run(spec: LaunchSpec, environment: &Environment) -> Result<Option<Exit>, SystemError> {
    let signals = process::watch_signals(&process::HELPERS_SIGNALS)?;
    let name = socket_name(&spec.job, &hostname());
    if let Some(entrance) = &spec.tunnel {
        tunnel::connect(entrance, spec.host, &name, watch_login())
            .context("open the tunnel to bfrun")?;
    }
    let _scratch = spec.folders.map(Scratch::create).transpose()?;
    let control = Client { name, number: spec.host }.connect(Purpose::Agent, None);
    let control = control.context("reach bfrun")?;
    let mut closed: Receiver<()> = frame::subscribe(control.try_clone().context("watch bfrun")?);
    let report = |report| _ = frame::send(&control, &report); // If bfrun is gone, `closed` says so.

    let tree = ProcessTree::adopt()?;
    let start = |rank| Ok((start_wrapper(&spec.job, rank)?, rank));
    let mut wrappers: HashMap<Pid, Rank> = spec.ranks.map(start).collect::<Result<_, _>>()?;
    let mpirun = spec.mpirun.map(start_mpirun).transpose()?;
    let mut mpirun_exit = None;
    let mut is_orphan = false;
    while mpirun_exit.is_none() && !(is_orphan && wrappers.is_empty()) {
        select! {
            recv(closed) -> _ => match spec.outlives_bfrun {
                true => (is_orphan, closed) = (true, never()),
                false => break,
            },
            recv(signals) -> signal => if let Ok(signal) = signal && signal.number != SIGCHLD {
                signal.let_slurm_finish();
                report(AgentReport::Signalled(signal.number));
            },
        }
        for (pid, exit) in tree.reap() {
            mpirun_exit = mpirun_exit.or((Some(pid) == mpirun).then_some(exit));
            wrappers.remove(&pid).into_iter().for_each(|it| report(AgentReport::WrapperEnded(it)));
        }
    }
    // Given SIGTERM, mpirun would take a second, and report the ranks that we stop as failures.
    tree.terminate(mpirun.filter(|_| mpirun_exit.is_none()), Timeouts::new(environment).leftovers);
    Ok(mpirun_exit)
}

/// Set once stdin has closed: either bfrun is gone, or only its ssh.
fn watch_login() -> Arc<AtomicBool> {
    let has_ended = Arc::<AtomicBool>::default();
    let shared = has_ended.clone();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        shared.store(true, Ordering::Relaxed);
    });
    has_ended
}

fn start_wrapper(job: &str, rank: Rank) -> Result<Pid, SystemError> {
    let mut command = Command::new(env::current_exe().context("find the bfrun executable")?);
    command.args([WRAPPER_MODE, job]).env(RANK, rank.to_string());
    spawn(&mut command).context(format!("start rank {rank}"))
}

fn start_mpirun((words, variables): (Vec<OsString>, Variables)) -> Result<Pid, SystemError> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(variables);
    spawn(process::die_with_parent(&mut command)).context(format!("run {}", words[0].display()))
}

fn spawn(command: &mut Command) -> io::Result<Pid> {
    // Our stdout is for replies.
    let child = command.stdin(Stdio::null()).stdout(io::stderr()).spawn()?;
    Ok(Pid::from_child(&child))
}
