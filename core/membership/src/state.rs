//! The state that all processes of a job agree on, and what each command does to it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    Address, Command, Departure, Incarnation, Position, Process, Rank, Stage, Transition, View,
    ViewNumber,
};

/// The most addresses that a newcomer is given.
const CONTACTS: usize = 32;

/// How a job may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// It ends with fewer members.
    pub min_ranks: usize,
    /// With this it is *open*: it admits newcomers, up to so many processes in all.
    pub max_ranks: Option<usize>,
    /// Where each of its hosts takes newcomers.
    pub port: Option<u16>,
    /// After so many milliseconds of silence a process is evicted.
    pub eviction_ms: u64,
}

/// A member that has gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The rank that it had.
    pub rank: Rank,
    /// Which process it was.
    pub incarnation: Incarnation,
    /// How it went.
    pub departure: Departure,
    /// As in "rank 2 was killed by SIGKILL".
    pub reason: String,
    /// How many samples it is known to have trained on.
    pub samples: u64,
}

/// What makes the next view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// One member fewer.
    Loss(Loss),
    /// More members.
    Admission {
        /// With them.
        view: View,
        /// The newcomers.
        arrivals: Vec<(Rank, Incarnation)>,
        /// Where they enter.
        position: Position,
    },
}

/// Why a job admits no more newcomers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// A member's program has come to its end.
    Finished,
    /// So many members have left that the rest have stopped with them.
    Stopped,
    /// This loss has left too few members. It makes no view.
    TooFew(Loss),
}

/// Who is in a job, who wants to be, and how far a [`Transition`] has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// How many commands have changed it.
    pub version: u64,
    /// Identifies the job.
    pub job: u64,
    /// They never change.
    pub terms: Terms,
    /// The latest view.
    pub view: View,
    /// The members and the newcomers, oldest first.
    pub processes: Vec<Process>,
    /// How many processes have gone. A request for a rank lapses when this changes, so that a late
    /// copy of it cannot bring its process back.
    pub departures: u64,
    /// For each rank of the view, the host of the last member that had it.
    pub hosts: Vec<String>,
    /// The changes that some process may have yet to act on, each with the view that it has made.
    pub changes: Vec<(ViewNumber, Change)>,
    /// How many transitions have ended. That is also the number of the next one.
    pub transitions: u64,
    /// The one that is under way.
    pub transition: Option<Transition>,
    /// `None` while the job goes on.
    pub ending: Option<Ending>,
}

impl Terms {
    /// With an election, a silent host is gone in well under 15 s.
    pub const EVICTION_MS: u64 = 10_000;
}

impl State {
    /// At the start of a job. `founders` has each rank's process, in order of rank.
    pub fn new(terms: Terms, founders: Vec<(Incarnation, Address)>) -> Self {
        let mut state = Self {
            version: 0,
            job: founders[0].0,
            terms,
            view: View::first(founders.len()),
            processes: Vec::new(),
            departures: 0,
            hosts: founders.iter().map(|(_, address)| address.host.clone()).collect(),
            changes: Vec::new(),
            transitions: 0,
            transition: None,
            ending: None,
        };
        founders.into_iter().for_each(|(by, address)| state.add(by, address, Stage::Member));
        state
    }

    /// `None` for a process that has gone, or is unknown.
    pub fn process(&self, incarnation: Incarnation) -> Option<&Process> {
        self.processes.iter().find(|it| it.incarnation == incarnation)
    }

    /// Oldest first.
    pub fn members(&self) -> impl Iterator<Item = &Process> + Clone {
        self.processes.iter().filter(|it| it.is_member())
    }

    /// How many more newcomers can have a rank now.
    pub fn vacancies(&self) -> usize {
        let most = self.terms.max_ranks.filter(|_| self.ending.is_none());
        most.map_or(0, |most| most.saturating_sub(self.processes.len()))
    }

    /// Some addresses at which a newcomer can ask for a rank. The voters' come first, since they are
    /// spread over the hosts.
    pub fn contacts(&self) -> Vec<SocketAddr> {
        let voters = self.voters().into_iter().filter_map(|it| self.process(it));
        let mut contacts = Vec::new();
        for Address { ip, control_port, .. } in voters.chain(self.members()).map(|it| &it.address) {
            for port in self.terms.port.iter().chain(control_port) {
                let contact = SocketAddr::new(*ip, *port);
                contacts.extend(
                    (contacts.len() < CONTACTS && !contacts.contains(&contact)).then_some(contact),
                );
            }
        }
        contacts
    }

    /// For each rank of the view and for `own`, the lowest rank of its host.
    pub fn hosts_with(&self, own: &Process) -> Vec<Rank> {
        let mut names: Vec<&str> = self.hosts.iter().map(String::as_str).collect();
        names.resize(names.len().max(own.rank + 1), &own.address.host);
        names[own.rank] = &own.address.host;
        names.iter().map(|name| names.iter().position(|it| it == name).unwrap_or(0)).collect()
    }

    /// Returns whether the command has changed anything.
    pub fn apply(&mut self, command: &Command) -> bool {
        let has_changed = self.try_apply(command).is_some();
        if has_changed {
            self.version += 1;
            self.advance();
        }
        has_changed
    }

    fn try_apply(&mut self, command: &Command) -> Option<()> {
        match *command {
            Command::Reserve { by, ref address, contact, dialled, departures } => {
                (departures == self.departures).then_some(())?;
                (self.vacancies() > 0 && self.process(by).is_none()).then_some(())?;
                let address = self.make_reachable(address.clone(), contact, dialled)?;
                self.add(by, address, Stage::Starting);
            }
            Command::Enter { by, phase, memory } => {
                let is_starting = |it: &&mut Process| it.stage == Stage::Starting;
                let process = self.processes.iter_mut().find(|it| it.incarnation == by);
                let process = process.filter(is_starting)?;
                (process.stage, process.address.memory) = (Stage::Waiting(phase), memory);
            }
            Command::Request { by, number } => {
                (self.is_member(by) && number == self.transitions && self.transition.is_none())
                    .then_some(())?;
                self.transition = Some(Transition::default());
            }
            Command::Hold { by, number, position } => {
                let transition = self.transition_of(by, number)?;
                (!transition.holds.contains_key(&by)).then_some(())?;
                transition.holds.insert(by, position);
            }
            Command::Ready { by, number, position, leaves } => {
                let transition = self.transition_of(by, number)?;
                (transition.position.is_some() && !transition.ready.contains_key(&by))
                    .then_some(())?;
                transition.ready.insert(by, (position, leaves));
            }
            Command::Remove { by, departure, ref reason, samples } => {
                let Process { rank, stage, .. } = self.take(by)?;
                let loss =
                    Loss { rank, incarnation: by, departure, reason: reason.clone(), samples };
                match (stage, &self.ending) {
                    (Stage::Member, None) if self.members().count() < self.terms.min_ranks => {
                        self.ending = Some(Ending::TooFew(loss));
                    }
                    (Stage::Member, None | Some(Ending::Finished)) => self.lose(loss),
                    _ => {}
                }
            }
            Command::Finish { by } => {
                (self.is_member(by) && self.ending.is_none()).then_some(())?;
                self.ending = Some(Ending::Finished);
            }
        }
        Some(())
    }

    /// A job on one host knows only its loopback address, until a newcomer shows it another.
    fn make_reachable(
        &mut self,
        mut address: Address,
        contact: Incarnation,
        dialled: IpAddr,
    ) -> Option<Address> {
        let Address { ip, host, .. } = self.process(contact)?.address.clone();
        if address.ip.is_loopback() {
            (address.ip, address.host) = (ip, host);
        } else if ip.is_loopback() {
            self.processes.iter_mut().for_each(|it| it.address.ip = dialled);
        }
        Some(address)
    }

    fn add(&mut self, incarnation: Incarnation, address: Address, stage: Stage) {
        let lowest_free = |mut taken: Vec<usize>| {
            taken.sort_unstable();
            taken.iter().zip(0..).take_while(|(taken, number)| *taken == number).count()
        };
        let rank = lowest_free(self.processes.iter().map(|it| it.rank).collect());
        let near = self.processes.iter().filter(|it| it.address.host == address.host);
        let local_rank = lowest_free(near.map(|it| it.local_rank).collect());
        self.processes.push(Process { incarnation, rank, local_rank, address, stage });
    }

    fn take(&mut self, incarnation: Incarnation) -> Option<Process> {
        let index = self.processes.iter().position(|it| it.incarnation == incarnation)?;
        self.departures += 1;
        Some(self.processes.remove(index))
    }

    fn lose(&mut self, loss: Loss) {
        self.view = self.view.without(loss.rank).expect("a member is in the view");
        self.changes.push((self.view.number(), Change::Loss(loss)));
    }

    fn is_member(&self, incarnation: Incarnation) -> bool {
        self.process(incarnation).is_some_and(Process::is_member)
    }

    fn transition_of(&mut self, member: Incarnation, number: u64) -> Option<&mut Transition> {
        let is_current = self.is_member(member) && number == self.transitions;
        self.transition.as_mut().filter(|_| is_current)
    }

    /// Takes the steps of a transition that need no command.
    fn advance(&mut self) {
        let members: Vec<_> = self.members().map(|it| it.incarnation).collect();
        if let Some(done) = self.transition.take_if(|transition| {
            !members.is_empty() && members.iter().all(|it| transition.ready.contains_key(it))
        }) {
            self.transitions += 1;
            self.complete(&members, &done);
            return self.advance();
        }
        let is_waiting = |it: &&Process| matches!(it.stage, Stage::Waiting(_));
        let waiting: Vec<_> = self.processes.iter().filter(is_waiting).collect();
        if !waiting.is_empty() && self.ending.is_none() {
            self.transition.get_or_insert_default();
        }
        if let Some(transition) = self.transition.as_mut().filter(|it| it.position.is_none())
            && members.iter().all(|it| transition.holds.contains_key(it))
        {
            transition.position = transition.holds.values().copied().max();
            transition.arrivals = waiting.iter().map(|it| it.incarnation).collect();
        }
    }

    fn complete(&mut self, members: &[Incarnation], transition: &Transition) {
        let (position, _) = transition.ready[&members[0]];
        let leavers: Vec<_> = members.iter().filter(|it| transition.ready[it].1).collect();
        let mut arrivals = Vec::new();
        for process in &mut self.processes {
            if transition.arrivals.contains(&process.incarnation) && self.ending.is_none() {
                match process.stage == Stage::Waiting(position.phase) {
                    true => arrivals.push((process.rank, process.incarnation)),
                    // Its program must first get to the loop that the job is in by now.
                    false => process.stage = Stage::Starting,
                }
            }
        }
        let stayers = members.len() - leavers.len();
        if !leavers.is_empty() && (stayers == 0 || stayers + arrivals.len() < self.terms.min_ranks)
        {
            // A loss that has left too few remains the cause.
            if !matches!(self.ending, Some(Ending::TooFew(_))) {
                self.ending = Some(Ending::Stopped);
            }
            return;
        }
        // Every member has acted on the changes up to the last admission, or it could not be ready.
        let last = self.changes.iter().rposition(|it| matches!(it.1, Change::Admission { .. }));
        self.changes.drain(..last.map_or(0, |last| last + 1));
        for &incarnation in leavers {
            let rank = self.take(incarnation).expect("it is a member").rank;
            let (departure, reason) = (Departure::Left, format!("rank {rank} left after SIGTERM"));
            self.lose(Loss { rank, incarnation, departure, reason, samples: 0 });
        }
        if !arrivals.is_empty() {
            self.admit(arrivals, position);
        }
    }

    fn admit(&mut self, arrivals: Vec<(Rank, Incarnation)>, position: Position) {
        self.view = self.view.with(arrivals.iter().map(|it| it.0));
        for process in &mut self.processes {
            if arrivals.contains(&(process.rank, process.incarnation)) {
                let host = &process.address.host;
                process.stage = Stage::Member;
                self.hosts.resize(self.view.size(), host.clone());
                self.hosts[process.rank].clone_from(host);
            }
        }
        let view = self.view.clone();
        self.changes.push((view.number(), Change::Admission { view, arrivals, position }));
    }
}

#[cfg(test)]
pub(crate) mod tests;
