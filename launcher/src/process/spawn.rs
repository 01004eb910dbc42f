//! What a child must do between fork and exec.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};

/// The child leads a new session and process group, out of reach of the terminal's signals.
pub fn new_session(command: &mut Command) -> &mut Command {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}

/// The child is killed when the thread that spawns it ends, so spawn it from the main thread.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let hook = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into()); // It died before the request took effect.
        }
        Ok(())
    };
    // SAFETY: the hook makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) }
}
