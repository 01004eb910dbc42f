//! A [`Log`] inside one thread, in which nothing happens until the test says so.
//!
//! It keeps what the real one promises, and takes every liberty that is left. Proposals are lost,
//! repeated and reordered. Each end follows at its own pace, and skips states. Only the side of a
//! partition that has most of the [voters](State::voters) commits, and a silent process is evicted,
//! but only once its lease has lapsed. There is no clock, so any of this may take any time.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use bluefog_membership::{Command, Departure, Incarnation, Log, State};
use rand::Rng;
use rand::seq::IteratorRandom;

use crate::Fate;

/// What a process is able to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Health {
    Running,
    Frozen,
    Dead,
}

/// What one step of the log has done.
#[derive(Debug)]
pub enum Event {
    /// This end has a later state, a lease or a fate.
    News(Incarnation),
    /// A command has changed the state. It is a removal, or else this process has proposed it.
    Commit(Option<Incarnation>),
    /// A proposal has been dropped.
    Loss,
    /// A proposal has come again, or after its time.
    Repeat,
    /// A silent process has lost its lease.
    Lapse,
    /// Nothing that shows.
    Nothing,
}

struct Node {
    host: String,
    health: Health,
    state: Arc<State>,
    has_lease: bool,
    fate: Option<Fate>,
    in_flight: Option<Command>,
    is_behind: bool,
}

#[derive(Default)]
struct Cluster {
    /// By version.
    states: Vec<Arc<State>>,
    nodes: BTreeMap<Incarnation, Node>,
    /// The hosts on one side of the partition.
    apart: BTreeSet<String>,
    /// Whether it is that side which can commit, if either can.
    ruling_side: Option<bool>,
    is_recovering: bool,
    proposals: Vec<(Incarnation, Command)>,
    /// Proposals that may yet come, long after they were made.
    stragglers: Vec<(Incarnation, Command)>,
    behind: Vec<Incarnation>,
    unremoved_dead: Vec<Incarnation>,
}

/// The log of a whole job.
#[derive(Clone)]
pub struct SimulatedLog(Rc<RefCell<Cluster>>);

/// One process's end of a [`SimulatedLog`].
pub struct SimulatedEnd {
    log: SimulatedLog,
    own: Incarnation,
}

fn take_any<T>(items: &mut Vec<T>, rng: &mut impl Rng) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.random_range(0..items.len())))
}

impl Cluster {
    fn latest(&self) -> &Arc<State> {
        &self.states[self.states.len() - 1]
    }

    /// A process that has not taken up its rank counts as dead.
    fn health(&self, process: Incarnation) -> Health {
        self.nodes.get(&process).map_or(Health::Dead, |node| node.health)
    }

    fn side(&self, process: Incarnation) -> bool {
        self.apart.contains(&self.nodes[&process].host)
    }

    fn answers_on(&self, side: bool, process: Incarnation) -> bool {
        self.health(process) == Health::Running && self.side(process) == side
    }

    fn is_in_contact(&self, process: Incarnation) -> bool {
        self.ruling_side.is_some_and(|side| self.answers_on(side, process))
    }

    /// With half of the voters dead it takes a recovery, which needs every living process.
    fn elect(&mut self) {
        let (state, is_dead) = (self.latest(), |it| self.health(it) == Health::Dead);
        let voters = state.voters();
        let is_recovering = 2 * voters.iter().filter(|&&it| is_dead(it)).count() >= voters.len();
        let living = || state.processes.iter().filter(|it| !is_dead(it.incarnation));
        let can_commit = |&side: &bool| match is_recovering {
            true => {
                living().any(|it| it.is_member())
                    && living().all(|it| self.answers_on(side, it.incarnation))
            }
            false => {
                2 * voters.iter().filter(|&&it| self.answers_on(side, it)).count() > voters.len()
            }
        };
        self.ruling_side = [false, true].into_iter().find(can_commit);
        self.is_recovering = is_recovering;
        self.announce();
    }

    fn announce(&mut self) {
        for (&process, node) in &mut self.nodes {
            if node.health == Health::Running && !std::mem::replace(&mut node.is_behind, true) {
                self.behind.push(process);
            }
        }
    }

    fn commit(&mut self, proposer: Option<Incarnation>, command: &Command) -> Event {
        let (earlier, mut state) = (self.latest().clone(), State::clone(self.latest()));
        if !state.apply(command) {
            return Event::Nothing;
        }
        let has_same_processes =
            state.view == earlier.view && state.processes.len() == earlier.processes.len();
        self.states.push(state.into());
        if has_same_processes {
            self.announce()
        } else {
            self.elect()
        }
        Event::Commit(proposer)
    }

    fn remove(&mut self, by: Incarnation, departure: Departure) -> Event {
        let reason = format!("process {by} is gone");
        self.commit(None, &Command::Remove { by, departure, reason, samples: 0 })
    }

    fn carry(&mut self, (from, command): (Incarnation, Command), rng: &mut impl Rng) -> Event {
        self.nodes.entry(from).and_modify(|node| _ = node.in_flight.take_if(|it| *it == command));
        let arrives = self.ruling_side == Some(self.side(from)) && !rng.random_ratio(1, 16);
        let event = if arrives { self.commit(Some(from), &command) } else { Event::Loss };
        if rng.random_ratio(1, 6) {
            self.stragglers.push((from, command));
        }
        event
    }

    fn inform(&mut self, process: Incarnation, rng: &mut impl Rng) -> Event {
        let (latest, is_in_contact) = (self.latest().clone(), self.is_in_contact(process));
        let is_abandoned = latest.members().all(|it| self.health(it.incarnation) == Health::Dead);
        let node = self.nodes.get_mut(&process).expect("only nodes fall behind");
        node.is_behind = false;
        if is_abandoned && node.health == Health::Running {
            node.fate = node.fate.or(Some(Fate::Abandoned));
        } else if !is_in_contact {
            return Event::Nothing;
        } else if latest.process(process).is_none() && rng.random() {
            node.fate = node.fate.or(Some(Fate::Removed));
        } else {
            let some = rng.random_range(node.state.version..=latest.version);
            node.state = if rng.random() { &latest } else { &self.states[some as usize] }.clone();
            node.has_lease |= latest.process(process).is_some();
            let is_removed = node.state.process(process).is_none();
            node.fate = node.fate.or(is_removed.then_some(Fate::Removed));
            node.is_behind = node.state.version < latest.version;
            self.behind.extend(node.is_behind.then_some(process));
        }
        Event::News(process)
    }
}

impl SimulatedLog {
    /// `first` is the state at the start of the job. Its processes have yet to [open](Self::open)
    /// their ends.
    pub fn new(first: Arc<State>) -> Self {
        Self(Rc::new(Cluster { states: vec![first], ..Cluster::default() }.into()))
    }

    /// Starts the end of a process, from a state of this log that has it.
    pub fn open(&self, own: Incarnation, state: Arc<State>) -> SimulatedEnd {
        let host = state.process(own).expect("the state has it").address.host.clone();
        let (health, (has_lease, fate, in_flight, is_behind)) =
            (Health::Running, Default::default());
        let node = Node { host, health, state, has_lease, fate, in_flight, is_behind };
        self.0.borrow_mut().nodes.insert(own, node);
        self.0.borrow_mut().elect();
        SimulatedEnd { log: self.clone(), own }
    }

    /// The state after all commands so far, which no end may know yet.
    pub fn latest(&self) -> Arc<State> {
        self.0.borrow().latest().clone()
    }

    /// Whether the process runs, and can reach a majority.
    pub fn is_in_contact(&self, process: Incarnation) -> bool {
        self.0.borrow().is_in_contact(process)
    }

    /// Whether half of the voters or more are dead.
    pub fn is_recovering(&self) -> bool {
        self.0.borrow().is_recovering
    }

    /// Freezes, wakes or kills a process.
    pub fn set_health(&self, process: Incarnation, health: Health) {
        let cluster = &mut *self.0.borrow_mut();
        cluster.nodes.entry(process).and_modify(|node| node.health = health);
        cluster.unremoved_dead.extend((health == Health::Dead).then_some(process));
        cluster.elect();
    }

    /// Cuts these hosts off from the others. None heals the partition.
    pub fn partition(&self, hosts: BTreeSet<String>) {
        let cluster = &mut *self.0.borrow_mut();
        cluster.apart = hosts;
        cluster.elect();
    }

    /// Carries one proposal, removes a dead process, or informs one end. `None` if nothing is due.
    pub fn step(&self, rng: &mut impl Rng) -> Option<Event> {
        let cluster = &mut *self.0.borrow_mut();
        let is_idle = cluster.proposals.is_empty() && cluster.behind.is_empty();
        if cluster.ruling_side.is_some()
            && (is_idle || rng.random_ratio(1, 4))
            && let Some(dead) = take_any(&mut cluster.unremoved_dead, rng)
        {
            return Some(cluster.remove(dead, Departure::Died));
        }
        if rng.random_ratio(1, 64)
            && let Some(straggler) = take_any(&mut cluster.stragglers, rng)
        {
            cluster.proposals.push(straggler);
            return Some(Event::Repeat);
        }
        if (cluster.behind.is_empty() || rng.random())
            && let Some(proposal) = take_any(&mut cluster.proposals, rng)
        {
            return Some(cluster.carry(proposal, rng));
        }
        take_any(&mut cluster.behind, rng).map(|process| cluster.inform(process, rng))
    }

    /// Time passes for some silent process: its lease lapses, or after that it is evicted.
    pub fn expire(&self, rng: &mut impl Rng) -> Option<Event> {
        let cluster = &mut *self.0.borrow_mut();
        let all = cluster.latest().processes.iter().map(|it| it.incarnation);
        let silent = all.filter(|&it| !cluster.is_in_contact(it)).choose(rng)?;
        match cluster.nodes.get_mut(&silent).filter(|node| node.has_lease) {
            Some(node) => node.has_lease = false,
            None => return cluster.ruling_side.map(|_| cluster.remove(silent, Departure::Evicted)),
        }
        Some(Event::Lapse)
    }
}

impl SimulatedEnd {
    /// As [`Node::has_lease`](crate::Node::has_lease).
    pub fn has_lease(&self) -> bool {
        self.log.0.borrow().nodes[&self.own].has_lease
    }

    /// As [`Node::fate`](crate::Node::fate). Its patience has no end.
    pub fn fate(&self) -> Option<Fate> {
        self.log.0.borrow().nodes[&self.own].fate
    }
}

impl Log for SimulatedEnd {
    fn propose(&self, command: Command) {
        let cluster = &mut *self.log.0.borrow_mut();
        let node = cluster.nodes.get_mut(&self.own).expect("an end has its node");
        if node.in_flight.replace(command.clone()).as_ref() != Some(&command) {
            cluster.proposals.push((self.own, command));
        }
    }

    fn state(&self) -> Arc<State> {
        self.log.0.borrow().nodes[&self.own].state.clone()
    }
}
