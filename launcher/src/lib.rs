//! `bfrun`: starts a job's ranks and supervises them.
//!
//! One executable plays three roles. Its first argument selects the agent or the wrapper.
//!
//! ```text
//! bfrun                     starts and stops the ranks, and owns the terminal
//! ├─ host agent             runs the checks; removes processes and files, even if bfrun dies
//! │  └─ rank wrapper        one for each rank: runs it, relays its output, reports its exit
//! │     └─ the user's command
//! └─ ssh or srun            one for each other host
//!    └─ host agent          also carries its host's control connections, through the `tunnel`
//!       └─ rank wrapper
//! ```
//!
//! Under `--mpi` the first agent runs a plain `mpirun`, and that starts all the wrappers.
//!
//! A launch goes through `command_line`, `hosts`, `plan`, `checks` and `supervise`, in that order.
//! `losses` decides what bfrun does when a rank fails; who is in a job that goes on, the ranks
//! decide among themselves. `open_job` opens a job to newcomers, or finds one to join. `protocol` has the messages between the roles.

mod agent;
mod checks;
mod command_line;
mod diagnosis;
mod doctor;
mod hosts;
mod launch;
mod losses;
mod open_job;
mod options;
mod output;
mod plan;
mod probe;
mod process;
mod protocol;
mod report;
mod scratch;
mod status;
mod supervise;
mod timeouts;
mod tunnel;
mod values;
mod variables;
mod words;
mod wrapper;

use std::ffi::OsString;
use std::process::ExitCode;

pub use bluefog_control::{Loss, Member, Notice, notify};
use command_line::Subcommand;
use diagnosis::Failure;
use output::print_text;
use probe::{gpu, infiniband};
use serde_json::json;

/// Runs `bfrun` with these arguments, which exclude the program's name.
///
/// This takes over the process's signals and starts the current executable again for the agents
/// and wrappers, so it must be all that a `main` does.
pub fn run(arguments: Vec<OsString>) -> ExitCode {
    ExitCode::from(dispatch(arguments).unwrap_or_else(|failure| failure.print()))
}

fn dispatch(arguments: Vec<OsString>) -> Result<u8, Failure> {
    match arguments.first().and_then(|first| first.to_str()) {
        Some(protocol::AGENT_MODE) => agent::run()?,
        Some(protocol::WRAPPER_MODE) => return wrapper::run(&arguments[1..]),
        Some(gpu::MODE) => print_text(format!("\n{}\n", json!(gpu::query())))?,
        Some(infiniband::MODE) => print_text(format!("\n{}\n", json!(infiniband::load_verbs())))?,
        _ => match command_line::parse(arguments)? {
            Subcommand::Launch(options) => launch::run(&options)?,
            Subcommand::Doctor(options) => return doctor::run(&options),
            Subcommand::Report(options) => report::run(&options)?,
            Subcommand::Status(options) => status::run(&options)?,
            Subcommand::Print(text) => print_text(text)?,
        },
    }
    Ok(0)
}
