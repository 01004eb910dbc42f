//! Sends a request to all agents at once, under the time limit. One that fails is asked no more.

use std::process::Command;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::problem::Problem;
use crate::agent::{self, Agent, AgentError};
use crate::hosts::Host;
use crate::protocol::{Hello, Request, VERSION};

pub struct Agents<'a> {
    pub hosts: &'a [Host],
    pub problems: Vec<Problem>,
    /// One for each host, until it fails.
    pub handles: Vec<Option<Agent>>,
    limit: Duration,
}

impl<'a> Agents<'a> {
    /// Starts the agents, and keeps those of our own version.
    pub fn start(hosts: &'a [Host], limit: Duration, login: impl Fn(&Host) -> Command) -> Self {
        let mut agents = Self { hosts, problems: Vec::new(), handles: Vec::new(), limit };
        let started: Vec<_> = hosts.iter().map(|it| Agent::start(login(it), it.access)).collect();
        let deadline = Instant::now() + limit;
        for (index, agent) in started.into_iter().enumerate() {
            agents.handles.push(None);
            match agent.and_then(|it| agents.handles[index].insert(it).reply(deadline)) {
                Ok(Hello { bfrun_version }) if bfrun_version == VERSION => {}
                Ok(Hello { bfrun_version: theirs }) => {
                    let (host, ours) = (hosts[index].name.clone(), VERSION.into());
                    agents.problems.push(Problem::Version { host, of: "bluefog-rs", theirs, ours });
                    agent::shut_down(agents.handles[index].take());
                }
                Err(error) => agents.give_up(index, error),
            }
        }
        agents
    }

    /// The reply of each host for whose index there is a request.
    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: impl Fn(usize) -> Option<Request>,
    ) -> Vec<Option<T>> {
        let send = |index: usize| {
            self.handles[index].as_ref()?.send(request(index)?);
            Some(())
        };
        let sent: Vec<_> = (0..self.hosts.len()).map(send).collect();
        let deadline = Instant::now() + self.limit;
        let receive = |(index, sent): (usize, Option<()>)| {
            let reply = sent.and(self.handles[index].as_mut())?.reply(deadline);
            reply.map_err(|error| self.give_up(index, error)).ok()
        };
        sent.into_iter().enumerate().map(receive).collect()
    }

    fn give_up(&mut self, index: usize, error: AgentError) {
        let (host, access) = (self.hosts[index].name.clone(), self.hosts[index].access);
        self.problems.push(Problem::Silent { host, access, error, limit: self.limit });
        agent::shut_down(self.handles[index].take());
    }
}
