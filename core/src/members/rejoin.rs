//! How an evicted process comes back: it replaces itself by a new run of its program.
//!
//! Its calls in flight can never end, and its rank may be another's by now. A new run has no such
//! remains, and the launcher need not notice, since the process's id stays.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use bluefog_membership::State;
use rustix::process::{Pid, Signal, kill_process};

/// How to run this process's program again, as a newcomer.
pub struct Rerun {
    /// The executable, and its arguments.
    pub command: Vec<OsString>,
    /// Where it began.
    pub directory: PathBuf,
    /// All its variables.
    pub environment: Vec<(OsString, OsString)>,
    /// The variable that is to list the job's addresses, with commas between them.
    pub contacts_variable: String,
}

impl Rerun {
    /// Returns only if it fails.
    pub(super) fn exec(&self, state: &State) -> io::Error {
        end_children();
        let contacts: Vec<_> = state.contacts().iter().map(ToString::to_string).collect();
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).current_dir(&self.directory);
        command.env_clear().envs(self.environment.iter().cloned());
        command.env(&self.contacts_variable, contacts.join(",")).exec()
    }
}

/// A data loader's workers would wait for their parent to end, which to their eyes it never does.
fn end_children() {
    for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        for child in children.split(' ').filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
            let _ = kill_process(child, Signal::TERM); // It may have ended.
        }
    }
}
