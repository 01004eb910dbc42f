//! `bfrun`: starts a job's ranks through Open MPI and supervises them.
//!
//! One executable plays all of bfrun's parts:
//!
//! ```text
//! bfrun                        decides everything; owns the terminal
//! ├─ guard                     answers the checks; outlives bfrun to remove processes and files
//! │  └─ mpirun                 gives the ranks their MPI world, and nothing else
//! │     └─ keeper (each)       runs one rank, takes orders from bfrun over a control connection
//! │        └─ the user's command
//! └─ ssh or srun (each other host)
//!    └─ guard
//!       └─ Open MPI's daemon
//!          └─ keeper (each)
//! ```
//!
//! The library inside a rank talks to bfrun through the crate `bluefog-control`.

mod checks;
mod control;
mod diagnosis;
mod doctor;
mod error;
mod guard;
mod hosts;
mod keeper;
mod launch;
mod options;
mod output;
mod process;
mod report;
mod supervise;
mod survey;
mod variables;
mod words;

use std::ffi::OsString;
use std::process::ExitCode;

use launch::daemon;
use options::Request;
use survey::gpu;

/// Runs `bfrun` with these arguments, which exclude the program's name.
///
/// This takes over the process's signals and starts the current executable again for the guard
/// and the keepers, so it must be all that a `main` does.
pub fn run(arguments: Vec<OsString>) -> ExitCode {
    let result = match arguments.split_first() {
        Some((mode, _)) if mode == guard::MODE => guard::run().map(|()| 0),
        Some((mode, _)) if mode == keeper::MODE => keeper::run(),
        Some((mode, words)) if mode == daemon::MODE => daemon::run(words).map(|()| 0),
        Some((mode, _)) if mode == gpu::MODE => gpu::print().map(|()| 0),
        _ => options::parse(arguments).and_then(obey),
    };
    ExitCode::from(result.unwrap_or_else(|error| error.report()))
}

fn obey(request: Request) -> error::Result<u8> {
    match request {
        Request::Launch(options) => launch::run(&options).map(|()| 0),
        Request::Doctor(options) => doctor::run(&options),
        Request::Report(options) => report::run(&options).map(|()| 0),
        Request::Print(text) => output::print_text(text).map(|()| 0),
    }
}
