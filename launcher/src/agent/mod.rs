//! The host agent: bfrun's process on each host. It answers the checks before launch, then runs
//! Open MPI's process for that host, and cleans up even after bfrun is killed.
//!
//! Requests come on its stdin, so one ssh connection serves a host from the first check to the end.
//! When stdin closes, the agent ends every process below it and removes the job's folders.

mod handle;
mod launch;
pub mod login;
pub mod passthrough;
mod scratch;

use std::io::{self, Write};
use std::net::Shutdown;
use std::{process, thread};

use bluefog_control::frame;
use crossbeam_channel::{Sender, unbounded};
use serde::Serialize;
use socket2::SockRef;

use crate::diagnosis::{Context, SystemError};
use crate::probe::{self, network};
use crate::protocol::{Hello, Request, VERSION};
use crate::variables::Environment;
pub use handle::{Agent, AgentError, shut_down};
pub use scratch::Scratch;

pub fn run() -> Result<(), SystemError> {
    writeln!(io::stdout()).context("greet bfrun")?; // A login script may have left a line open.
    reply(Hello { bfrun_version: VERSION.into() });
    let ((sender, requests), (disconnect, disconnected)) = (unbounded(), unbounded());
    let on_eof = disconnect.clone();
    thread::spawn(move || read_requests(&sender, &on_eof));

    let (mut environment, mut sockets) = (Environment::current(), Vec::new());
    for request in requests {
        match request.context("understand bfrun")? {
            Request::Probe(variables, query) => {
                environment.0.extend(variables);
                reply(probe::run(&query, &environment));
            }
            Request::Route(targets) => {
                reply(targets.into_iter().map(network::source_towards).collect::<Vec<_>>());
            }
            Request::Listen(address) => {
                let result = network::listen(address).map_err(|error| error.to_string());
                reply(result.as_ref().map(|(listener, _)| listener));
                sockets.extend(result.map(|(_, socket)| socket));
            }
            Request::Connect(listeners, limit) => reply(network::connect_all(&listeners, limit)),
            Request::Launch(spec) => {
                sockets.iter().for_each(|it| _ = SockRef::from(it).shutdown(Shutdown::Both));
                reply(launch::run(spec, environment, disconnect, &disconnected)?);
                break;
            }
        }
    }
    Ok(())
}

fn read_requests(requests: &Sender<io::Result<Request>>, on_eof: &Sender<()>) {
    let mut has_launched = false;
    for request in frame::try_receive_all(io::stdin()) {
        has_launched |= matches!(request, Ok(Request::Launch(_)));
        let _ = requests.send(request);
    }
    if !has_launched {
        process::exit(0); // A check may be stuck. Its process dies with us, and it has no files.
    }
    let _ = on_eof.send(());
}

fn reply(message: impl Serialize) {
    let _ = frame::send(io::stdout(), &message); // If bfrun is gone, stdin closes too.
}
