//! Starting, watching and ending processes on Linux.

mod capture;
mod family;
mod litter;
mod spawn;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fmt, fs, thread};

use crossbeam_channel::{Receiver, unbounded};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use crate::error::{Context, Result};
pub use capture::{output_within, quoted_lines};
pub use family::Family;
pub use spawn::{die_with_parent, new_session};

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);

    /// What a shell would put in `$?`.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal as u8,
        }
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        let code = Self::Code(status.code().unwrap_or(1) as u8);
        status.signal().map_or(code, Self::Signal)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal)),
        }
    }
}

pub fn signal_name(signal: i32) -> String {
    let name = signal_hook::low_level::signal_name(signal);
    name.map_or_else(|| format!("signal {signal}"), String::from)
}

/// From now on these signals arrive as messages.
pub fn watch_signals(signals: &[i32]) -> Result<Receiver<i32>> {
    let mut signals = Signals::new(signals).context("handle signals")?;
    let (sender, receiver) = unbounded();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    Ok(receiver)
}

/// Lifts a soft limit to the hard one, for this process and those that it starts from now on.
pub fn raise_limit(resource: Resource) {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum }); // The old one may do.
}

/// Whether this process was told to ignore the signal, as by `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
