//! `bfrun`: starts a job's ranks through Open MPI and supervises them.
//!
//! One executable plays three parts:
//!
//! ```text
//! bfrun                    decides everything; owns the terminal
//! └─ guard                 outlives bfrun to remove the job's processes and files
//!    └─ mpirun             gives the ranks their MPI world, and nothing else
//!       └─ keeper (each)   runs one rank, takes orders from bfrun over a control connection
//!          └─ the user's command
//! ```
//!
//! The library inside a rank talks to bfrun through [`notify`].

mod control;
mod error;
mod guard;
mod keeper;
mod launch;
mod output;
mod process;
mod scratch;
mod supervise;
mod variables;

use std::ffi::OsString;
use std::process::ExitCode;

pub use control::{Notice, notify};

/// Runs `bfrun` with these arguments, which exclude the program's name.
///
/// This takes over the process's signals and starts the current executable again for the guard
/// and the keepers, so it must be all that a `main` does.
pub fn run(arguments: Vec<OsString>) -> ExitCode {
    let result = match arguments.split_first() {
        Some((mode, mpirun)) if mode == guard::MODE => guard::run(mpirun),
        Some((mode, _)) if mode == keeper::MODE => keeper::run(),
        _ => launch::run(arguments).map(|()| 0),
    };
    ExitCode::from(result.unwrap_or_else(|error| error.report()))
}
