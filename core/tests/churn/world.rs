//! All processes of a job, with their link and their log. It starts and ends them, and chooses at
//! each moment what happens next.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bluefog_consensus::Refusal;
use bluefog_consensus::simulated::{Event, Health, SimulatedLog};
use bluefog_core::membership::{Address, Command, Incarnation, Log, State, Terms};
use bluefog_core::{Pool, View};
use bluefog_engine::{Engine, Limits, RankContext};
use bluefog_links::Network;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;

use crate::ledger::Ledger;
use crate::process::{Failed, Process};
use crate::program::{self, Exit, Script};

/// A process that has not ended.
pub struct Living {
    pub process: Rc<Process>,
    pub is_frozen: bool,
    program: Pin<Box<dyn Future<Output = Result<Exit, Failed>>>>,
    is_awake: bool,
    /// Its program runs at one of so many of its moments.
    slowness: u32,
}

/// A newcomer that waits for its contact to give it a rank.
struct Applicant {
    incarnation: Incarnation,
    host: String,
    contact: Incarnation,
}

pub struct World {
    pub rng: SmallRng,
    pub ledger: Rc<RefCell<Ledger>>,
    pub log: SimulatedLog,
    pub living: BTreeMap<Incarnation, Living>,
    pub exits: BTreeMap<Incarnation, Option<Exit>>,
    /// The hosts on one side of the partition.
    pub apart: BTreeSet<String>,
    /// The processes that have started again after an eviction.
    pub returned: Vec<Incarnation>,
    /// The process whose program has just run.
    pub mover: Option<Rc<Process>>,
    pub script: Rc<Script>,
    network: Network,
    limits: Limits,
    pool: Pool,
    applicants: Vec<Applicant>,
    /// Processes that may have something to do.
    awake: Vec<Incarnation>,
    next_incarnation: Incarnation,
}

fn address(host: String) -> Address {
    let (control_port, link_port, memory) = Default::default();
    Address { host, ip: [192, 0, 2, 1].into(), control_port, link_port, memory }
}

impl World {
    pub fn new(hosts: Vec<String>, terms: Terms, script: Script, rng: SmallRng) -> Self {
        let (size, chunk) = (hosts.len() as u64, 64 * hosts.len().div_ceil(4));
        let founders = (0..).zip(hosts.into_iter().map(address)).collect();
        let state = Arc::new(State::new(terms, founders));
        let (living, exits, apart, returned, mover) = Default::default();
        let (network, pool, applicants, awake) = Default::default();
        let mut world = Self {
            ledger: Rc::new(Ledger::new(state.clone()).into()),
            log: SimulatedLog::new(state.clone()),
            limits: Limits { inline: chunk / 2, chunk, window: 3 * chunk },
            script: script.into(),
            next_incarnation: size,
            rng,
            living,
            exits,
            apart,
            returned,
            mover,
            network,
            pool,
            applicants,
            awake,
        };
        (0..size).for_each(|founder| world.start(founder, &state));
        world
    }

    pub fn count(&self, event: &str, has_happened: bool) {
        self.ledger.borrow_mut().count(event, has_happened);
    }

    fn start(&mut self, incarnation: Incarnation, state: &Arc<State>) {
        let own = state.process(incarnation).expect("the state has it");
        let (view, link) = match own.is_member() {
            true => (state.view.clone(), self.network.link(own.rank, self.limits)),
            false => (
                View::alone(own.rank, state.view.size().max(own.rank + 1)),
                self.network.link_for(own, self.limits),
            ),
        };
        let context = RankContext::new(own.rank, view, self.pool.clone(), Instant::now);
        let (engine, log) =
            (Engine::new(context, Box::new(link), None), self.log.open(incarnation, state.clone()));
        let process = Rc::new(Process::new(own, engine, log, self.ledger.clone()));
        let program = Box::pin(program::run(process.clone(), self.script.clone()));
        let slowness = if self.rng.random_ratio(1, 4) { 16 } else { 1 };
        let living = Living { process, is_frozen: false, program, is_awake: false, slowness };
        self.living.insert(incarnation, living);
        self.ledger.borrow_mut().started.insert(incarnation);
        self.wake(incarnation);
        if !self.apart.is_empty() {
            self.partition(self.apart.clone());
        }
    }

    /// A newcomer on this host asks some process that it can reach.
    pub fn apply(&mut self, host: String) -> Option<Incarnation> {
        let side = self.apart.contains(&host);
        let running = self.living.values().filter(|it| !it.is_frozen).map(|it| &it.process);
        let near = running.filter(|it| self.apart.contains(&it.host) == side);
        let (contact, incarnation) =
            (near.choose(&mut self.rng)?.incarnation, self.next_incarnation);
        self.next_incarnation += 1;
        self.applicants.push(Applicant { incarnation, host, contact });
        self.turn(contact);
        Some(incarnation)
    }

    /// A contact welcomes its applicants, refuses them, or proposes them again.
    fn serve(&mut self, process: &Process) {
        let (contact, state) = (process.incarnation, process.log.state());
        let own: Vec<_> = self.applicants.extract_if(.., |it| it.contact == contact).collect();
        for applicant in own {
            let (by, address) = (applicant.incarnation, address(applicant.host.clone()));
            if state.process(by).is_some() {
                self.start(by, &state);
            } else if Refusal::of(&state, 1).is_none() {
                let (dialled, departures) = (address.ip, state.departures);
                process.log.propose(Command::Reserve { by, address, contact, dialled, departures });
                self.applicants.push(applicant);
            }
        }
    }

    /// One turn of a process's node. An evicted one may come back as a newcomer.
    pub fn turn(&mut self, incarnation: Incarnation) {
        let Some(living) = self.living.get(&incarnation).filter(|it| !it.is_frozen) else { return };
        let process = living.process.clone();
        process.turn();
        self.serve(&process);
        self.wake(incarnation);
        if process.is_evicted() && process.may_return() {
            self.end(incarnation, None);
            let again = self.apply(process.host.clone());
            self.returned.extend(again);
        }
    }

    /// What a process has sent may or may not arrive, unless it has finished in good order.
    pub fn end(&mut self, incarnation: Incarnation, exit: Option<Exit>) {
        if exit != Some(Exit::Finished) && self.rng.random() {
            self.network.lose_from(incarnation as usize);
        }
        self.living.remove(&incarnation);
        self.exits.insert(incarnation, exit);
        self.log.set_health(incarnation, Health::Dead);
    }

    pub fn set_frozen(&mut self, incarnation: Incarnation, is_frozen: bool) {
        if let Some(living) = self.living.get_mut(&incarnation) {
            living.is_frozen = is_frozen;
            let health = if is_frozen { Health::Frozen } else { Health::Running };
            self.log.set_health(incarnation, health);
            self.wake(incarnation);
        }
    }

    pub fn partition(&mut self, apart: BTreeSet<String>) {
        let ends = self.living.iter().filter(|(_, it)| apart.contains(&it.process.host));
        self.network.partition(ends.map(|(&incarnation, _)| incarnation as usize));
        self.log.partition(apart.clone());
        self.apart = apart;
    }

    fn wake(&mut self, incarnation: Incarnation) {
        let living = self.living.get_mut(&incarnation);
        if living.is_some_and(|it| !std::mem::replace(&mut it.is_awake, true)) {
            self.awake.push(incarnation);
        }
    }

    /// Acts on what the log has done, and gives whether it has done anything.
    pub fn follow(&mut self, event: Option<Event>) -> bool {
        match event {
            Some(Event::News(process)) => self.turn(process),
            Some(Event::Commit(by)) => self.ledger.borrow_mut().commit(by, self.log.latest()),
            Some(Event::Loss) => self.count("proposal lost", true),
            Some(Event::Repeat) => self.count("proposal repeated or late", true),
            Some(Event::Lapse | Event::Nothing) => {}
            None => return false,
        }
        true
    }

    /// Delivers one message, or lets one engine or program work. Returns false if none can.
    pub fn step(&mut self) -> bool {
        if (self.awake.is_empty() || self.rng.random())
            && let Some(receiver) = self.network.deliver(&mut self.rng)
        {
            self.wake(receiver as Incarnation);
            return true;
        } else if self.awake.is_empty() {
            return false;
        }
        let index = self.rng.random_range(0..self.awake.len());
        if !self.work(self.awake[index]) {
            let idle = self.awake.swap_remove(index);
            self.living.entry(idle).and_modify(|it| it.is_awake = false);
        }
        for sender in self.network.take_unblocked() {
            self.wake(sender as Incarnation);
        }
        true
    }

    /// Returns whether the process may have more to do.
    fn work(&mut self, incarnation: Incarnation) -> bool {
        let living = self.living.get_mut(&incarnation).filter(|it| !it.is_frozen);
        let Some(Living { process, program, slowness, .. }) = living else { return false };
        let has_worked = process.engine.borrow_mut().progress();
        if *slowness > 1 && !self.rng.random_ratio(1, *slowness) {
            return true;
        }
        if let Poll::Ready(exit) = program.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            self.end(incarnation, exit.ok());
            return false;
        }
        self.mover = Some(process.clone());
        process.has_moved.take() || has_worked
    }
}
