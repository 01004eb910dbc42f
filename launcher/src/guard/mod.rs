//! bfrun's process on each host. It answers the checks before launch, then runs Open MPI's process
//! for that host, and cleans up even after bfrun is killed.
//!
//! Its stdin is a lifeline: when that closes, the guard ends every process below it and removes
//! the job's folders. So one ssh connection serves a host from the first check to the end.

mod duty;
mod handle;
pub mod handover;
mod protocol;
mod scratch;
pub mod shell;

use std::io::{self, Write};
use std::net::Shutdown;
use std::{process, thread};

use crossbeam_channel::{Sender, unbounded};
use serde::Serialize;
use socket2::SockRef;

use crate::error::{Context, Result};
use crate::survey;
use crate::survey::network::{self, Beacon};
use crate::variables::Environment;
pub use handle::{Guard, Silence, dismiss};
use protocol::GREETING;
pub use protocol::{Duty, Request, VERSION};
pub use scratch::Scratch;

/// The argument that makes the executable a guard.
pub const MODE: &str = "__guard";

pub fn run() -> Result<()> {
    // A login script may have left a line unfinished.
    writeln!(io::stdout(), "\n{GREETING}{VERSION}").context("greet bfrun")?;
    let (sender, requests) = unbounded();
    let (cut, lifeline) = unbounded();
    let cut_by_stdin = cut.clone();
    thread::spawn(move || read_requests(&sender, &cut_by_stdin));

    let mut environment = Environment::current();
    let mut beacons = Vec::new();
    for request in requests {
        match request.context("understand bfrun")? {
            Request::Survey(variables, questions) => {
                environment.0.extend(variables);
                answer(survey::take(&questions, &environment));
            }
            Request::Route(targets) => {
                answer(targets.into_iter().map(network::source_towards).collect::<Vec<_>>());
            }
            Request::Light(address) => {
                let lit = Beacon::light(address).map_err(|error| error.to_string());
                answer(lit.as_ref().map(|(beacon, _)| beacon));
                beacons.extend(lit.map(|(_, listener)| listener));
            }
            Request::Visit(others, limit) => answer(network::visit(&others, limit)),
            Request::Run(duty) => {
                for listener in beacons {
                    let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
                }
                answer(duty::perform(duty, environment, cut, &lifeline)?);
                break;
            }
        }
    }
    Ok(())
}

fn read_requests(requests: &Sender<serde_json::Result<Request>>, cut: &Sender<()>) {
    let mut is_on_duty = false;
    for line in io::stdin().lines().map_while(io::Result::ok) {
        let request = serde_json::from_str(&line);
        is_on_duty |= matches!(request, Ok(Request::Run(_)));
        let _ = requests.send(request);
    }
    if !is_on_duty {
        process::exit(0); // A check may be stuck. Its process dies with us, and it has no files.
    }
    let _ = cut.send(());
}

fn answer(reply: impl Serialize) {
    // If bfrun is gone, the lifeline says so.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(reply));
}
