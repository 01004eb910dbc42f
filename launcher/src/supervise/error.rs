//! Why a job that had passed the checks ends badly.

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use bluefog_control::Rank;

use crate::diagnosis::{Diagnose, Diagnosis, SystemError};
use crate::losses::Fault;
use crate::output::OutputError;
use crate::process::{Exit, signal_name};

const SEE_MPIRUN: &str =
    "any message from Open MPI is above; --verbose shows how mpirun is started";

#[derive(Debug)]
pub enum JobError {
    Fault(Fault),
    CannotRun {
        rank: Rank,
        program: OsString,
        source: io::Error,
    },
    /// With mpirun's exit, unless bfrun gave up waiting for it.
    Mpirun(Option<Exit>),
    HostSignalled {
        host: String,
        signal: i32,
    },
    Signalled(i32),
    Output(OutputError),
    System(SystemError),
}

impl From<SystemError> for JobError {
    fn from(error: SystemError) -> Self {
        Self::System(error)
    }
}

impl JobError {
    /// The rank that the error is about.
    pub fn rank(&self) -> Option<Rank> {
        match self {
            Self::Fault(fault) => fault.rank(),
            Self::CannotRun { rank, .. } => Some(*rank),
            _ => None,
        }
    }

    /// Whether starting the job again might help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Fault(_) | Self::Mpirun(_) | Self::HostSignalled { .. })
    }
}

impl Diagnose for JobError {
    fn diagnose(&self) -> Diagnosis {
        match self {
            Self::Fault(fault) => fault.diagnose(),
            Self::CannotRun { program, source, .. } => {
                let name = program.to_string_lossy();
                let hint = if name.starts_with("python ") {
                    "no shell splits the command, so give it without quotes round the whole"
                } else if name.ends_with(".py") {
                    &format!("name the interpreter: `python {name}`")
                } else {
                    "the command must be an executable on PATH, or the path of one"
                };
                let code = if source.kind() == ErrorKind::NotFound { 127 } else { 126 };
                Diagnosis::new(format!("cannot run `{name}`"))
                    .cause(source)
                    .hint(hint)
                    .exit_code(code)
            }
            Self::Mpirun(exit) => {
                let error = Diagnosis::new("mpirun ended the job").hint(SEE_MPIRUN);
                let Some(exit) = exit else { return error };
                error.cause(format!("mpirun {exit}")).exit_code(exit.code())
            }
            Self::HostSignalled { host, signal } => {
                let error = Self::Signalled(*signal).diagnose();
                Diagnosis { error: format!("{} on {host}", error.error), ..error }
            }
            Self::Signalled(signal) => {
                Diagnosis::new(format!("the job was stopped by {}", signal_name(*signal)))
                    .exit_code(Exit::Signal(*signal).code())
            }
            Self::Output(error) => error.diagnose(),
            Self::System(error) => error.diagnose(),
        }
    }
}
