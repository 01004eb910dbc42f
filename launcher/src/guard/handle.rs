//! bfrun's end of a guard.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use rustix::io::ioctl_fionread;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;

use super::protocol::{GREETING, Request};
use crate::hosts::Access;
use crate::process::{self, Exit, quoted_lines};

/// How long another host gets to say that it has cleaned up. It goes on doing so without us.
const FAREWELL: Duration = Duration::from_secs(2);

/// Why a guard gave no answer, with what its ssh or srun said, ready to append to a sentence.
#[derive(Debug)]
pub enum Silence {
    NotStarted(io::Error),
    Ended(Exit, String),
    TimedOut(String),
    Garbled(String),
}

pub struct Guard {
    /// The guard itself, or the ssh or srun that leads to it.
    child: Child,
    access: Access,
    /// Dropping this cuts the lifeline.
    requests: Option<Sender<String>>,
    /// The guard's version, and then its answers.
    lines: Receiver<String>,
}

impl Guard {
    /// Call it on the main thread.
    pub fn start(mut command: Command, access: Access) -> Result<Self, Silence> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Without a terminal nothing can prompt, and Ctrl-C reaches only bfrun.
        process::new_session(&mut command);
        if access == Access::Ssh {
            // It may be stuck in connecting. A killed srun would have the guard killed too.
            process::die_with_parent(&mut command);
        }
        let mut child = command.spawn().map_err(Silence::NotStarted)?;
        let (mut stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both piped");
        let (requests, unsent) = unbounded::<String>();
        thread::spawn(move || unsent.iter().try_for_each(|line| stdin.write_all(line.as_bytes())));
        let (sender, lines) = unbounded();
        thread::spawn(move || read_lines(stdout, &sender));
        Ok(Self { child, access, requests: Some(requests), lines })
    }

    /// Never blocks. If the guard is gone, the wait for its answer says so.
    pub fn send(&self, request: &Request) {
        if let Some(requests) = &self.requests {
            let _ = requests.send(format!("{}\n", serde_json::json!(request)));
        }
    }

    /// Call it once, before any other wait.
    pub fn version(&mut self, deadline: Instant) -> Result<String, Silence> {
        self.next_line(deadline)
    }

    pub fn answer<T: DeserializeOwned>(&mut self, deadline: Instant) -> Result<T, Silence> {
        let line = self.next_line(deadline)?;
        serde_json::from_str(&line).map_err(|error| Silence::Garbled(error.to_string()))
    }

    /// What Open MPI says on that host from now on. Banners and the like are dropped.
    pub fn take_output(&mut self) -> Option<ChildStderr> {
        self.words();
        self.child.stderr.take()
    }

    /// Calls back with the exit of the guard's duty, or with `None` if the guard is lost first.
    pub fn on_end(&self, call: impl FnOnce(Option<Exit>) + Send + 'static) {
        let lines = self.lines.clone();
        thread::spawn(move || {
            call(lines.recv().ok().and_then(|it| serde_json::from_str(&it).ok()))
        });
    }

    fn next_line(&mut self, deadline: Instant) -> Result<String, Silence> {
        self.lines.recv_deadline(deadline).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                let words = self.words();
                self.end_by(Some(deadline));
                Silence::TimedOut(words)
            }
            RecvTimeoutError::Disconnected => {
                Silence::Ended(self.end_by(Some(Instant::now() + FAREWELL)), self.words())
            }
        })
    }

    /// What has arrived on stderr so far.
    fn words(&mut self) -> String {
        let mut bytes = Vec::new();
        if let Some(stderr) = &mut self.child.stderr {
            let waiting = ioctl_fionread(&*stderr).unwrap_or(0);
            let _ = stderr.take(waiting).read_to_end(&mut bytes);
        }
        quoted_lines(&bytes)
    }

    /// Waits for the child, and at the deadline kills it with its helpers, such as a ProxyCommand.
    fn end_by(&mut self, deadline: Option<Instant>) -> Exit {
        while let (Some(deadline), Ok(None)) = (deadline, self.child.try_wait()) {
            if Instant::now() >= deadline {
                let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
                break;
            }
            thread::sleep(Duration::from_millis(2));
        }
        self.child.wait().map_or(Exit::Code(1), Exit::from)
    }
}

/// Has the guards remove what is left, all at once, and waits for that.
pub fn dismiss(guards: impl IntoIterator<Item = Guard>) {
    let cut = |guard| Guard { requests: None, ..guard };
    let deadline = Instant::now() + FAREWELL;
    for mut guard in guards.into_iter().map(cut).collect::<Vec<_>>() {
        guard.end_by((guard.access != Access::Local).then_some(deadline));
    }
}

/// Skips whatever a login script prints before the greeting.
fn read_lines(stdout: ChildStdout, sender: &Sender<String>) {
    let lines = BufReader::new(stdout).split(b'\n').map_while(Result::ok);
    let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
    let version = lines.find_map(|line| line.strip_prefix(GREETING).map(String::from));
    let _ = version.into_iter().chain(lines).try_for_each(|line| sender.send(line));
}
