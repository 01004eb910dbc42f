//! From the command line to a plan for the job.

mod environment;
mod mpirun;
mod options;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::{env, thread};

use crate::control::Program;
use crate::error::{Context, Error, Result};
use crate::supervise;
use environment::Host;
use mpirun::Installation;
use options::{Options, Request};

/// Everything that is decided before a process starts.
pub struct Plan {
    pub ranks: usize,
    pub verbose: bool,
    pub program: Program,
    /// Added to the environment of mpirun, and so of the ranks.
    pub settings: Vec<(&'static str, OsString)>,
    /// The path of bfrun itself.
    pub executable: OsString,
    /// mpirun and its arguments.
    pub mpirun: Vec<OsString>,
}

pub fn run(arguments: Vec<OsString>) -> Result<()> {
    let options = match options::parse(arguments)? {
        Request::Print(text) => return print(text.as_bytes()),
        Request::Launch(options) => options,
    };
    let plan = Plan::new(&options)?;
    if options.dry_run {
        return print(&plan.describe());
    }
    if options.verbose {
        let written = io::stderr().write_all(&plan.describe());
        written.map_err(Error::Output)?;
    }
    supervise::run(&plan)
}

fn print(text: &[u8]) -> Result<()> {
    io::stdout().write_all(text).map_err(Error::Output)
}

impl Plan {
    fn new(options: &Options) -> Result<Self> {
        let executable = env::current_exe().context("find the bfrun executable")?;
        let host = Host {
            // This honours both the affinity mask and a cgroup's quota.
            cores: thread::available_parallelism().map_or(1, usize::from),
            variables: env::vars_os().collect(),
            terminal: rustix::termios::tcgetwinsize(io::stderr())
                .ok()
                .map(|size| (size.ws_col, size.ws_row)),
        };
        let installation = Installation::find(options.prefix.as_deref(), &executable, &host)?;
        Ok(Self {
            ranks: options.ranks,
            verbose: options.verbose,
            program: Program {
                name: options.command[0].clone(),
                arguments: options.command[1..].to_vec(),
                environment: environment::restored(&host),
            },
            settings: environment::settings(options, &installation, &host),
            mpirun: installation.command_line(options, &executable),
            executable: executable.into(),
        })
    }

    /// The ranks, their command and settings, and last the mpirun command.
    fn describe(&self) -> Vec<u8> {
        let ranks = match self.ranks {
            1 => "localhost: rank 0".into(),
            ranks => format!("localhost: ranks 0-{}", ranks - 1),
        };
        let command = [&self.program.name].into_iter();
        let command = quote_all(command.chain(&self.program.arguments));
        let mut lines = vec![ranks.into_bytes(), [b"command: ", &command[..]].concat()];
        for (name, value) in &self.settings {
            lines.push([b"setting: ", name.as_bytes(), b"=", &quote(value)].concat());
        }
        lines.extend([quote_all(&self.mpirun), Vec::new()]);
        lines.join(&b'\n')
    }
}

fn quote(word: &OsStr) -> Vec<u8> {
    // Quoting fails only for a NUL, which no argument or variable can hold.
    let quoted = shlex::bytes::try_quote(word.as_bytes());
    quoted.unwrap_or_default().into_owned()
}

fn quote_all<'a>(words: impl IntoIterator<Item = &'a OsString>) -> Vec<u8> {
    let words: Vec<_> = words.into_iter().map(|word| quote(word)).collect();
    words.join(&b' ')
}
