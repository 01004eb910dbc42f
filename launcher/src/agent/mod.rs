//! The host agent: bfrun's process on each host. It answers the checks before launch, then starts
//! the host's ranks, and cleans up even after bfrun is killed.
//!
//! Requests come on its stdin, so a host needs only one login. Once the job runs, the agent has a
//! control connection instead, and outlives an ssh that breaks.

mod handle;
mod launch;
pub mod login;

use std::io::{self, Write};
use std::net::Shutdown;
use std::thread;

use bluefog_control::frame;
use crossbeam_channel::{Sender, unbounded};
use rustix::process::Resource;
use serde::Serialize;
use socket2::SockRef;

use crate::diagnosis::{Context, SystemError};
use crate::probe::{self, network};
use crate::process;
use crate::protocol::{Hello, Request, VERSION};
use crate::variables::Environment;
pub use handle::{Agent, AgentError, Ending, shut_down};

pub fn run() -> Result<(), SystemError> {
    writeln!(io::stdout()).context("greet bfrun")?; // A login script may have left a line open.
    reply(Hello { bfrun_version: VERSION.into() });
    process::raise_limit(Resource::Nofile);
    let (sender, requests) = unbounded();
    thread::spawn(move || read_requests(&sender));
    let port = network::ReservedPort::new();

    let (mut environment, mut sockets) = (Environment::current(), Vec::new());
    for request in requests {
        match request.context("understand bfrun")? {
            Request::Probe(variables, query) => {
                environment.0.extend(variables);
                reply(probe::run(&query, &environment, port.as_ref().ok()));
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
                launch::run(*spec, &environment)?.into_iter().for_each(reply);
                break;
            }
        }
    }
    Ok(())
}

fn read_requests(requests: &Sender<io::Result<Request>>) {
    for request in frame::try_receive_all(io::stdin()) {
        let is_last = matches!(request, Ok(Request::Launch(_)));
        if requests.send(request).is_err() || is_last {
            return;
        }
    }
    std::process::exit(0); // A check may be stuck. Its process dies with us, and it has no files.
}

fn reply(message: impl Serialize) {
    let _ = frame::send(io::stdout(), &message); // If bfrun is gone, other signs follow.
}
