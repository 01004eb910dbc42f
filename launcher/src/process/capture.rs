//! Runs a short-lived command for its output.

use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use crossbeam_channel::bounded;
use rustix::process::{Pid, Signal, kill_process};

use super::exit::Exit;
use super::spawn::die_with_parent;

/// The command's stdout, or what went wrong, with its stderr. Call it on the main thread.
pub fn output_within(command: &mut Command, limit: Duration) -> Result<String, String> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = die_with_parent(command).spawn().map_err(|error| error.to_string())?;
    let pid = Pid::from_child(&child);
    let (sender, ended) = bounded(1);
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = ended.recv_timeout(limit) else {
        let _ = kill_process(pid, Signal::KILL); // It may have just ended.
        return Err(format!("it did not finish within {} s", limit.as_secs_f32()));
    };
    let output = output.map_err(|error| error.to_string())?;
    match Exit::from(output.status) {
        Exit::SUCCESS => Ok(String::from_utf8_lossy(&output.stdout).into()),
        exit => Err(format!("it {exit}{}", quoted_lines(&output.stderr))),
    }
}

/// The last lines of another program's output, indented after a colon, to append to a sentence.
pub fn quoted_lines(bytes: &[u8]) -> String {
    const KEPT: usize = 20;
    let text = String::from_utf8_lossy(bytes);
    let lines: Vec<_> = text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    match &lines[lines.len().saturating_sub(KEPT)..] {
        [] => String::new(),
        lines => format!(":\n  {}", lines.join("\n  ")),
    }
}
