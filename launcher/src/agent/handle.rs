//! bfrun's handle on a host agent: sends it requests, and waits for its replies.

use std::io::{self, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use bluefog_control::frame;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use rustix::io::ioctl_fionread;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde::de::{Deserialize, DeserializeOwned};
use serde_json::{Value, from_value};

use crate::hosts::Access;
use crate::process::{self, Exit, quoted_lines};
use crate::protocol::{Hello, Request};

/// How long another host gets to say that it has cleaned up. It goes on doing so without us.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Why an agent gave no reply. A string is what its ssh or srun said, to append to a sentence.
#[derive(Debug)]
pub enum AgentError {
    NotStarted(io::Error),
    Ended(Exit, String),
    TimedOut(String),
    Garbled(io::Error),
}

impl AgentError {
    /// Whether sshd hung up before its greeting, as it does when too many logins begin at once.
    pub fn was_turned_away(&self) -> bool {
        let signs = ["_exchange_identification", "during banner exchange", "UNKNOWN port 65535"];
        let is_shown_by = |words: &str| signs.iter().any(|sign| words.contains(sign));
        matches!(self, Self::Ended(Exit::Code(255), words) if is_shown_by(words)
            && !words.contains("Permission denied") && !words.contains("Host key"))
    }
}

/// What has ended, once the job runs.
pub enum Ending {
    Mpirun(Exit),
    Agent,
    /// Its agent may go on. The tunnel tells whether it does.
    Ssh,
}

pub struct Agent {
    /// The agent itself, or the ssh or srun that leads to it.
    child: Child,
    access: Access,
    /// Dropping this closes the agent's stdin.
    requests: Option<Sender<Request>>,
    replies: Receiver<io::Result<Value>>,
}

impl Agent {
    /// Call it on the main thread. The first reply is the agent's [`Hello`].
    pub fn start(mut command: Command, access: Access) -> Result<Self, AgentError> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Without a terminal nothing can prompt, and Ctrl-C reaches only bfrun.
        process::new_session(&mut command);
        if access == Access::Ssh {
            // It may be stuck in connecting. A killed srun would have the agent killed too.
            process::die_with_parent(&mut command);
        }
        let mut child = command.spawn().map_err(AgentError::NotStarted)?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let ((requests, unsent), (sender, replies)) = (unbounded(), unbounded());
        thread::spawn(move || unsent.iter().try_for_each(|request| frame::send(&stdin, &request)));
        // Skips whatever a login script prints before the agent starts.
        let frames = frame::try_receive_all::<Value>(stdout);
        let is_hello = |frame: &Value| frame.is_object() && Hello::deserialize(frame).is_ok();
        let mut frames = frames.skip_while(move |frame| !frame.as_ref().is_ok_and(is_hello));
        thread::spawn(move || frames.try_for_each(|frame| sender.send(frame)));
        Ok(Self { child, access, requests: Some(requests), replies })
    }

    /// Never blocks. If the agent is gone, the wait for its reply says so.
    pub fn send(&self, request: Request) {
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    pub fn reply<T: DeserializeOwned>(&mut self, deadline: Instant) -> Result<T, AgentError> {
        match self.replies.recv_deadline(deadline) {
            Ok(reply) => reply.and_then(|it| Ok(from_value(it)?)).map_err(AgentError::Garbled),
            Err(RecvTimeoutError::Timeout) => {
                let stderr = self.stderr_so_far();
                self.end_by(Some(deadline));
                Err(AgentError::TimedOut(stderr))
            }
            Err(RecvTimeoutError::Disconnected) => {
                let exit = self.end_by(Some(Instant::now() + GRACE_PERIOD));
                Err(AgentError::Ended(exit, self.stderr_so_far()))
            }
        }
    }

    /// What the agent, its login and any mpirun say from now on. Login banners and the like are dropped.
    pub fn take_output(&mut self) -> Option<ChildStderr> {
        self.stderr_so_far();
        self.child.stderr.take()
    }

    /// Calls back when the agent, or the login that leads to it, has ended.
    pub fn on_end(&self, call: impl FnOnce(Ending) + Send + 'static) {
        let (replies, pid, access) =
            (self.replies.clone(), Pid::from_child(&self.child), self.access);
        thread::spawn(move || {
            if let Some(exit) = replies.recv().ok().and_then(|it| from_value(it.ok()?).ok()) {
                return call(Ending::Mpirun(exit));
            }
            // The child stays, for `shut_down` to reap.
            let status = waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let code = status.ok().flatten().and_then(|status| status.exit_status());
            let has_broken = access == Access::Ssh && code.is_none_or(|code| code == 255);
            call(if has_broken { Ending::Ssh } else { Ending::Agent })
        });
    }

    fn stderr_so_far(&mut self) -> String {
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

/// Waits for agents to end, all at once. Those that have launched must have been disconnected.
pub fn shut_down(agents: impl IntoIterator<Item = Agent>) {
    let close_stdin = |agent| Agent { requests: None, ..agent };
    let deadline = Instant::now() + GRACE_PERIOD;
    for mut agent in agents.into_iter().map(close_stdin).collect::<Vec<_>>() {
        agent.end_by((agent.access != Access::Local).then_some(deadline));
    }
}
