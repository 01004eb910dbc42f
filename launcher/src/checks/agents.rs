//! Sends a request to all agents at once, under the time limit. One that fails is asked no more.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{mem, thread};

use serde::de::DeserializeOwned;

use super::problem::Problem;
use crate::agent::{self, Agent, AgentError};
use crate::hosts::Host;
use crate::protocol::{Hello, Request, VERSION};

/// After each round of logins in which all were turned away, in milliseconds.
const PAUSES: [u64; 3] = [100, 400, 1500];

pub struct Agents<'a> {
    pub hosts: &'a [Host],
    pub problems: Vec<Problem>,
    /// One for each host, until it fails.
    pub handles: Vec<Option<Agent>>,
    limit: Duration,
}

impl<'a> Agents<'a> {
    /// Starts the agents, and keeps those of our own version.
    ///
    /// An sshd, such as a jump host's, admits only ten logins at a time by default. So the logins
    /// that it turns away are tried again, until that has helped none of them for a while.
    pub fn start(hosts: &'a [Host], limit: Duration, login: impl Fn(&Host) -> Command) -> Self {
        let handles = hosts.iter().map(|_| None).collect();
        let mut agents = Self { hosts, problems: Vec::new(), handles, limit };
        let (mut waiting, mut pauses) = (Vec::from_iter(0..hosts.len()), PAUSES.iter());
        while !waiting.is_empty() {
            let start = |&index: &usize| Agent::start(login(&hosts[index]), hosts[index].access);
            let started: Vec<_> = waiting.iter().map(start).collect();
            let (deadline, count, pause) = (Instant::now() + limit, waiting.len(), pauses.next());
            for (index, agent) in mem::take(&mut waiting).into_iter().zip(started) {
                match agent.and_then(|it| agents.handles[index].insert(it).reply(deadline)) {
                    Ok(hello) => agents.compare_versions(index, hello),
                    Err(error) if error.was_turned_away() && pause.is_some() => waiting.push(index),
                    Err(error) => agents.give_up(index, error),
                }
            }
            match pause {
                Some(&pause) if waiting.len() == count => {
                    thread::sleep(Duration::from_millis(pause))
                }
                _ => pauses = PAUSES.iter(),
            }
        }
        agents
    }

    fn compare_versions(&mut self, index: usize, Hello { bfrun_version: theirs }: Hello) {
        if theirs != VERSION {
            let (host, ours) = (self.hosts[index].name.clone(), VERSION.into());
            self.problems.push(Problem::Version { host, of: "bluefog-rs", theirs, ours });
            agent::shut_down(self.handles[index].take());
        }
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
