//! The process between bfrun and mpirun, which cleans up even after bfrun is killed.
//!
//! Its stdin is a lifeline: a pipe that bfrun never writes to. When that closes, or mpirun ends,
//! the guard ends every process below it and removes the job's folders.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::{env, io, thread};

use crossbeam_channel::{Receiver, bounded, select};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use crate::error::{Context, Error, Result};
use crate::process::{self, Exit, Family};
use crate::scratch::Scratch;
use crate::variables;

/// The first argument that makes the executable a guard; mpirun's command line follows it.
pub const MODE: &str = "__guard";

/// Where Open MPI's components put shared memory. `vader` is the name of `sm` in Open MPI 4.
const BACKING_FOLDERS: [&str; 3] =
    ["btl_vader_backing_directory", "osc_sm_backing_directory", "osc_rdma_backing_directory"];

/// Returns mpirun's exit code.
pub fn run(mpirun: &[OsString]) -> Result<u8> {
    let (Ok(token), [program, arguments @ ..]) = (env::var(variables::SCRATCH), mpirun) else {
        return Err(Error::Usage(format!("{MODE} is for bfrun's own use")));
    };
    let signals = process::watch_signals(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let scratch = Scratch::new(&token);
    scratch.create()?;
    let family = Family::adopt()?;

    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    command.env_remove(variables::SCRATCH);
    command.env("TMPDIR", &scratch.session);
    for parameter in BACKING_FOLDERS {
        let [name, alias] = [parameter, &parameter.replace("vader", "sm")]
            .map(|parameter| format!("OMPI_MCA_{parameter}"));
        if env::var_os(&name).or(env::var_os(alias)).is_none() {
            command.env(name, &scratch.shared_memory);
        }
    }
    let mpirun = process::die_with_parent(&mut command).spawn();
    let mpirun = Pid::from_child(&mpirun.context(format!("run {}", program.display()))?);

    let exit = wait(&family, mpirun, &signals).unwrap_or_else(|| {
        // Asked politely, mpirun takes a second and reports the ranks that we stop as failures.
        let _ = kill_process(mpirun, Signal::KILL);
        Exit::Signal(Signal::KILL.as_raw())
    });
    family.terminate();
    Ok(exit.code())
}

/// Returns mpirun's exit, or `None` if the job is to end before that.
fn wait(family: &Family, mpirun: Pid, signals: &Receiver<i32>) -> Option<Exit> {
    let (cut, lifeline) = bounded(1);
    thread::spawn(move || cut.send(io::copy(&mut io::stdin(), &mut io::sink())));
    loop {
        select! {
            recv(lifeline) -> _ => return None,
            recv(signals) -> signal => if signal != Ok(SIGCHLD) {
                return None;
            },
        }
        if let Some(exit) = family.exit_of(mpirun) {
            return Some(exit);
        }
    }
}
