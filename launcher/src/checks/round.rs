//! Asks all guards at once, under the time limit. A guard that fails is asked no more.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{Problem, Subject};
use crate::guard::{self, Guard, Request, Silence, VERSION, shell};
use crate::hosts::Host;

pub struct Rounds<'a> {
    pub hosts: &'a [Host],
    pub problems: Vec<Problem>,
    guards: Vec<Option<Guard>>,
    limit: Duration,
}

impl<'a> Rounds<'a> {
    /// Starts the guards, and keeps those of our own version.
    pub fn start(subject: &Subject<'a>) -> Self {
        let Subject { hosts, options, executable, .. } = *subject;
        let limit = options.check_timeout;
        let mut rounds = Self { hosts, problems: Vec::new(), guards: Vec::new(), limit };
        let start = |host| Guard::start(shell::command(host, options, executable), host.access);
        let started: Vec<_> = hosts.iter().map(start).collect();
        let deadline = Instant::now() + limit;
        for (host, guard) in hosts.iter().zip(started) {
            let greeted = guard.and_then(|mut guard| Ok((guard.version(deadline)?, guard)));
            let guard = match greeted {
                Ok((version, guard)) if version == VERSION => Ok(guard),
                Ok((theirs, guard)) => {
                    guard::dismiss([guard]);
                    let (host, ours) = (host.name.clone(), VERSION.into());
                    Err(Problem::Version { host, of: "bluefog-rs", theirs, ours })
                }
                Err(silence) => Err(rounds.silent(host, silence)),
            };
            rounds.guards.push(guard.map_err(|problem| rounds.problems.push(problem)).ok());
        }
        rounds
    }

    /// The answer of each host for whose index there is a request.
    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: impl Fn(usize) -> Option<Request>,
    ) -> Vec<Option<T>> {
        let send = |index: usize| {
            self.guards[index].as_ref()?.send(&request(index)?);
            Some(())
        };
        let sent: Vec<_> = (0..self.hosts.len()).map(send).collect();
        let deadline = Instant::now() + self.limit;
        let receive = |(index, sent): (usize, Option<()>)| {
            let answer = sent.and(self.guards[index].as_mut())?.answer(deadline);
            let give_up = |silence| {
                self.problems.push(self.silent(&self.hosts[index], silence));
                guard::dismiss(self.guards[index].take());
            };
            answer.map_err(give_up).ok()
        };
        sent.into_iter().enumerate().map(receive).collect()
    }

    pub fn finish(self) -> (Vec<Option<Guard>>, Vec<Problem>) {
        (self.guards, self.problems)
    }

    fn silent(&self, host: &Host, silence: Silence) -> Problem {
        Problem::Silent { host: host.name.clone(), access: host.access, silence, limit: self.limit }
    }
}
