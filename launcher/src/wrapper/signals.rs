//! Which of a rank's processes get a signal.
//!
//! The program's workers must live on while it finishes a step and saves, so a signal goes to the
//! program and not to its process group. The program is the process that has called `bf.init()`.
//! The command may be a shell script or another process around it.

use rustix::process::{Pid, Signal};

use crate::process::ProcessTree;

pub struct RankProcess<'a> {
    tree: &'a ProcessTree,
    /// The leader of the process group.
    command: Pid,
    program: Option<Pid>,
    was_asked_to_stop: bool,
}

impl<'a> RankProcess<'a> {
    pub fn new(tree: &'a ProcessTree, command: Pid) -> Self {
        Self { tree, command, program: None, was_asked_to_stop: false }
    }

    pub fn attach(&mut self, pid: i32) {
        self.program = Pid::from_raw(pid.max(0));
    }

    pub fn signal(&mut self, signal: Signal) {
        let is_stop = matches!(signal, Signal::INT | Signal::TERM);
        self.was_asked_to_stop |= is_stop;
        match (signal, &self.program_and_ancestors()[..]) {
            // A shell holds SIGINT back until its child ends, and we do not know which that is.
            (Signal::STOP | Signal::CONT, _) | (Signal::INT, []) => {
                self.tree.signal_group(self.command, signal);
            }
            (_, []) => self.tree.signal_each(&[self.command], signal),
            // A script must not go on to its next line, as if the program had done its work.
            (_, all) if is_stop => self.tree.signal_each(all, signal),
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
