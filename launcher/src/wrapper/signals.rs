//! Which of a rank's processes get a signal.
//!
//! The program's workers must live on while it finishes a step and saves, so a signal goes to the
//! program and not to its process group. The program is the process that has called `bf.init()`.
//! The command may be a shell script or another process around it.

use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::process::{Pid, Signal};

use crate::process::ProcessTree;

/// How long bfrun may take to send a signal that Slurm has sent already.
const ECHO: Duration = Duration::from_secs(5);

pub struct RankProcess<'a> {
    tree: &'a ProcessTree,
    /// The leader of the process group.
    command: Pid,
    program: Option<Pid>,
    was_asked_to_stop: bool,
    /// The last signal that came from Slurm, and when.
    delivered: Option<(i32, Instant)>,
}

impl<'a> RankProcess<'a> {
    pub fn new(tree: &'a ProcessTree, command: Pid) -> Self {
        Self { tree, command, program: None, was_asked_to_stop: false, delivered: None }
    }

    pub fn attach(&mut self, pid: i32) {
        self.program = Pid::from_raw(pid.max(0));
    }

    pub fn has_attached(&self) -> bool {
        self.program.is_some()
    }

    /// Whether the program is stopped by a signal or a debugger.
    pub fn is_frozen(&self) -> bool {
        let status = |pid: Pid| Process::new(pid.as_raw_pid()).and_then(|it| it.stat()).ok();
        self.program.and_then(status).is_some_and(|status| matches!(status.state, 'T' | 't'))
    }

    /// Slurm has sent the rank this signal, which it should not get a second time.
    pub fn note_delivered(&mut self, number: i32) {
        self.was_asked_to_stop |= Signal::from_named_raw(number).is_some_and(is_stop);
        self.delivered = Some((number, Instant::now()));
    }

    pub fn signal(&mut self, signal: Signal) {
        self.was_asked_to_stop |= is_stop(signal);
        let earlier = self.delivered.take_if(|(number, _)| *number == signal.as_raw());
        if earlier.is_some_and(|(_, time)| time.elapsed() < ECHO) {
            return;
        }
        match (signal, &self.program_and_ancestors()[..]) {
            // A shell holds SIGINT back until its child ends, and we do not know which that is.
            (Signal::STOP | Signal::CONT, _) | (Signal::INT, []) => {
                self.tree.signal_group(self.command, signal);
            }
            (_, []) => self.tree.signal_each(&[self.command], signal),
            // A script must not go on to its next line, as if the program had done its work.
            (_, all) if is_stop(signal) => self.tree.signal_each(all, signal),
            (_, all) => self.tree.signal_each(&all[..1], signal),
        }
    }

    /// Whether the program was asked to stop and still runs. A script around it may be dead.
    pub fn is_stopping(&self) -> bool {
        self.was_asked_to_stop && !self.program_and_ancestors().is_empty()
    }

    /// Empty before `bf.init()`, and after the program's end.
    fn program_and_ancestors(&self) -> Vec<Pid> {
        self.program.map_or_else(Vec::new, |program| self.tree.ancestry(program))
    }
}

fn is_stop(signal: Signal) -> bool {
    matches!(signal, Signal::INT | Signal::TERM)
}
