//! The hosts of a running job: has each agent start Open MPI's process, and tells when one ends.

use std::ffi::OsString;
use std::io;

use bluefog_control::{Server, Stream, random_token};
use crossbeam_channel::Sender;

use super::error::JobError;
use super::job::Event;
use crate::agent::{self, Agent, Scratch};
use crate::output::{Printer, Source};
use crate::plan::Plan;
use crate::plan::daemon::{Daemon, without_false_alarm};
use crate::probe::network::Endpoint;
use crate::process::Exit;
use crate::protocol::{LaunchSpec, Request};
use crate::variables::Environment;

/// A host that has passed the checks.
pub struct CheckedHost {
    pub agent: Agent,
    pub endpoint: Option<Endpoint>,
    /// Still without a command and a token.
    pub spec: LaunchSpec,
}

pub struct Hosts<'a> {
    plan: &'a Plan<'a>,
    hosts: Vec<CheckedHost>,
    /// The launching host's folders, in case its agent is killed.
    _scratch: Scratch,
}

impl<'a> Hosts<'a> {
    /// Starts mpirun, which will ask for the daemons.
    pub fn start(
        plan: &'a Plan,
        mut hosts: Vec<CheckedHost>,
        server: &Server,
        printer: &Printer,
        events: &Sender<Event>,
    ) -> io::Result<Self> {
        for (CheckedHost { agent, spec, .. }, host) in hosts.iter_mut().zip(plan.hosts.clone()) {
            spec.token = random_token()?; // Hosts may share their temporary folder.
            let control = server.environment().map(|(name, it)| (name.into(), Some(it.into())));
            spec.environment.extend(control);
            if let Some(output) = agent.take_output() {
                let source = Source { rank: None, stream: Stream::Stderr };
                printer.attach(source, output, without_false_alarm);
            }
            let events = events.clone();
            agent.on_end(move |exit| {
                let _ = events.send(match host.is_local() {
                    true => Event::MpirunEnded(exit.unwrap_or(Exit::Code(1))),
                    false => Event::HostEnded(host.name, host.ranks, exit),
                });
            });
        }
        let CheckedHost { agent, spec, .. } = &mut hosts[plan.local()];
        spec.command = plan.mpirun.clone();
        agent.send(Request::Launch(spec.clone()));
        let scratch = Scratch::new(&spec.token, &Environment::current());
        Ok(Self { plan, hosts, _scratch: scratch })
    }

    /// `words` are what mpirun would have given to ssh. Each host runs one daemon at most.
    pub fn start_daemon(&mut self, words: &[OsString]) -> Result<(), JobError> {
        let daemon = Daemon::parse(words, &self.plan.labels);
        let daemon = daemon.filter(|it| self.hosts[it.host].spec.command.is_empty());
        let mut daemon = daemon.ok_or_else(|| JobError::StrangeDaemon(words.join(" ".as_ref())))?;
        let endpoint = |index: usize| self.hosts[index].endpoint.as_ref();
        if let Some((ours, theirs)) = endpoint(self.plan.local()).zip(endpoint(daemon.host)) {
            daemon.rename_interface(&ours.interface, &theirs.interface);
        }
        let CheckedHost { agent, spec, .. } = &mut self.hosts[daemon.host];
        spec.command = daemon.command;
        spec.environment.extend(daemon.environment.into_iter().map(|(name, it)| (name, Some(it))));
        agent.send(Request::Launch(spec.clone()));
        Ok(())
    }

    /// Has the agents remove what is left, and waits for that.
    pub fn finish(self) {
        agent::shut_down(self.hosts.into_iter().map(|host| host.agent));
    }
}
