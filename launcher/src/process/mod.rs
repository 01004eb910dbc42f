//! Starting, watching and ending processes on Linux.

mod capture;
mod exit;
mod spawn;
mod tree;

use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, unbounded};
use procfs::process::Process;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

use crate::diagnosis::{Context, SystemError};
pub use capture::{output_within, quoted_lines};
pub use exit::{Exit, signal_name};
pub use spawn::{die_with_parent, new_session};
pub use tree::ProcessTree;

/// Those that an agent or a wrapper handles, so that none ends it before it has cleaned up.
pub const HELPERS_SIGNALS: [i32; 6] = {
    use signal_hook::consts::*;
    [SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2]
};

/// A signal that has come.
#[derive(Clone, Copy)]
pub struct Received {
    pub number: i32,
    sender: Option<i32>,
}

impl Received {
    /// Slurm sends its signals to every process of a step.
    pub fn is_from_slurm(self) -> bool {
        let stat = self.sender.and_then(|pid| Process::new(pid).ok()?.stat().ok());
        stat.is_some_and(|stat| stat.comm == "slurmstepd")
    }

    /// Call this before passing it on. A wrapper that Slurm has reached by then will know that its
    /// rank has the signal already.
    pub fn let_slurm_finish(self) {
        if self.is_from_slurm() {
            thread::sleep(Duration::from_millis(300));
        }
    }
}

/// From now on these signals arrive as messages.
pub fn watch_signals(signals: &[i32]) -> Result<Receiver<Received>, SystemError> {
    let mut signals = SignalsInfo::<WithOrigin>::new(signals).context("handle signals")?;
    let (sender, receiver) = unbounded();
    thread::spawn(move || {
        signals.forever().try_for_each(|origin| {
            sender.send(Received { number: origin.signal, sender: origin.process.map(|it| it.pid) })
        })
    });
    Ok(receiver)
}

/// Lifts a soft limit to the hard one, for this process and those that it starts from now on.
pub fn raise_limit(resource: Resource) {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum }); // The old one may do.
}

/// Whether this process was told to ignore the signal, as by `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    let stat = Process::myself().and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.sigignore >> (signal - 1) & 1 == 1)
}
