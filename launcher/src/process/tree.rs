//! All the processes below this one, whatever groups or sessions they have moved to.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, iter, thread};

use procfs::process::{FDTarget, Process, all_processes};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper, wait,
};

use super::exit::Exit;
use crate::diagnosis::{Context, SystemError};

/// A process that outlasts SIGKILL for this long is stuck in the kernel, or not ours to kill.
const KILL_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// Owns every child of this process: nothing else may wait for one.
#[derive(Default)]
pub struct ProcessTree {
    /// Those of the processes that we have signalled.
    temporary_folders: RefCell<HashSet<PathBuf>>,
}

impl ProcessTree {
    /// Makes orphaned descendants our children, so that having no child means having no descendant.
    pub fn adopt() -> Result<Self, SystemError> {
        set_child_subreaper(Some(getpid())).context("adopt orphaned processes")?;
        Ok(Self::default())
    }

    /// Reaps the children that have ended.
    pub fn reap(&self) -> Vec<(Pid, Exit)> {
        let ended = iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten());
        ended.map(|(pid, status)| (pid, ExitStatus::from_raw(status.as_raw()).into())).collect()
    }

    // A process may have just ended, so these three ignore errors.
    pub fn signal_group(&self, leader: Pid, signal: Signal) {
        self.scan();
        let _ = kill_process_group(leader, signal);
    }

    pub fn signal_each(&self, pids: &[Pid], signal: Signal) {
        self.scan();
        pids.iter().for_each(|&pid| _ = kill_process(pid, signal));
    }

    pub fn signal_all(&self, signal: Signal) {
        self.scan().into_iter().flat_map(Pid::from_raw).for_each(|it| _ = kill_process(it, signal));
    }

    /// A descendant and its ancestors below this process, nearest first. Empty for any other `pid`.
    pub fn ancestry(&self, pid: Pid) -> Vec<Pid> {
        let parent =
            |pid: &Pid| Pid::from_raw(Process::new(pid.as_raw_pid()).ok()?.stat().ok()?.ppid);
        let (line, root): (Vec<_>, _) = (iter::successors(Some(pid), parent).collect(), getpid());
        line[..line.iter().position(|&pid| pid == root).unwrap_or(0)].to_vec()
    }

    /// Sends all descendants SIGTERM, and SIGKILL after `grace`. Removes their temporary folders.
    ///
    /// `server` is killed outright, but only once all have their signal. A rank that found mpirun
    /// gone would start a job of its own, with files that nobody knows to remove.
    pub fn terminate(&self, server: Option<Pid>, grace: Duration) {
        if !self.is_empty() {
            let signal_server = |signal| server.map(|pid| kill_process(pid, signal));
            signal_server(Signal::STOP);
            self.signal_all(Signal::TERM);
            signal_server(Signal::KILL);
            self.signal_all(Signal::CONT);
        }
        let start = Instant::now();
        while !self.is_empty() && start.elapsed() < grace + KILL_LIMIT {
            if start.elapsed() >= grace {
                self.signal_all(Signal::KILL); // Each time round, since they may be forking.
            }
            thread::sleep(POLL);
        }
        for folder in self.temporary_folders.take() {
            let _ = fs::remove_dir_all(folder); // Its owner may have had time to.
        }
    }

    /// Lists the descendants, and notes the folders that they would leave if they died now.
    fn scan(&self) -> Vec<i32> {
        // Not every kernel has `/proc/PID/task/TID/children`.
        let stats = all_processes().into_iter().flatten().flat_map(|process| process?.stat());
        let pids = descendants(getpid().as_raw_pid(), stats.map(|stat| (stat.pid, stat.ppid)));
        self.temporary_folders.borrow_mut().extend(multiprocessing_folders(&pids));
        pids
    }

    /// Reaps the children that have ended, and says whether that was all of them.
    fn is_empty(&self) -> bool {
        let mut waits = iter::repeat_with(|| wait(WaitOptions::NOHANG));
        waits.find(|result| !matches!(result, Ok(Some(_)))).is_some_and(|result| result.is_err())
    }
}

/// A DataLoader worker listens on a socket in `$TMPDIR/pymp-*`, and removes that folder only on a
/// normal exit. The open socket proves whose folder it is, so call this before sending a signal.
fn multiprocessing_folders(pids: &[i32]) -> Vec<PathBuf> {
    let files = pids.iter().flat_map(|&pid| Process::new(pid)?.fd()).flatten().flatten();
    let open: Vec<_> = files.map(|file| file.target).collect();
    // `procfs::net::unix` would cut a path at its first space.
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let folder_in = |line: &str| {
        let (fields, path) = line.split_at(line.find(" /")?);
        let socket = FDTarget::Socket(fields.rsplit(' ').next()?.parse().ok()?);
        let path = Path::new(&path[1..]);
        let folder = path.parent().filter(|_| open.contains(&socket) && path.exists())?;
        folder.file_name()?.to_str()?.starts_with("pymp-").then(|| folder.to_owned())
    };
    String::from_utf8_lossy(&table).lines().filter_map(folder_in).collect()
}

/// Parents come before their children.
fn descendants(root: i32, parents: impl Iterator<Item = (i32, i32)>) -> Vec<i32> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for (pid, parent) in parents {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = children.remove(&root).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descendants_exclude_parents_and_siblings() {
        let parents = [(9, 4), (2, 1), (3, 2), (4, 3), (5, 1), (6, 5)];
        assert_eq!(descendants(2, parents.into_iter()), [3, 4, 9]);
    }

    #[test]
    fn only_a_descendant_has_an_ancestry() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let (tree, pid) = (ProcessTree::default(), Pid::from_child(&child));
        assert_eq!(tree.ancestry(pid), [pid]);
        child.wait().unwrap();
        assert!([pid, getpid(), Pid::INIT].iter().all(|&pid| tree.ancestry(pid).is_empty()));
    }
}
