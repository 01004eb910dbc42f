//! One seeded run. It fires the plan's faults, until every process has ended.

use std::collections::BTreeSet;
use std::rc::Rc;

use bluefog_consensus::simulated::Event;
use bluefog_core::membership::{Ending, Incarnation, Position};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::plan::{Fault, Kind, Plan};
use crate::process::{Activity, Process};
use crate::program::Exit;
use crate::seeds::Tally;
use crate::world::World;

/// A job hangs if it comes to rest so many times in a row, with no fault in force and no new state.
const RESTS: usize = 100;

/// What is to happen at some moment.
enum Due {
    /// With the process whose activity has set it off.
    Fault(Fault, Incarnation),
    Waking(Vec<Incarnation>),
    Healing,
}

struct Run {
    world: World,
    moment: u64,
    unarmed: Vec<Fault>,
    /// The earliest is last.
    agenda: Vec<(u64, Due)>,
}

impl Run {
    fn schedule(&mut self, delay: u64, due: Due) {
        self.agenda.push((self.moment + delay, due));
        self.agenda.sort_by_key(|it| !it.0);
    }

    /// Sets off the faults that wait for what this process does.
    fn arm(&mut self, process: &Process) {
        let Position { phase, step } = process.member.borrow().position();
        let (steps, activity) = (self.world.script.steps, process.activity.get());
        let is_due = |it: &Fault| {
            it.activity == activity
                && (it.from <= u64::from(phase) * steps + step || activity == Activity::Entry)
        };
        while let Some(index) = self.unarmed.iter().position(is_due) {
            let fault = self.unarmed.swap_remove(index);
            self.schedule(fault.delay, Due::Fault(fault, process.incarnation));
        }
    }

    /// The process that has set the fault off, or voters, or any.
    fn victims(&mut self, count: usize, trigger: Incarnation) -> Vec<Rc<Process>> {
        let World { rng, living, log, .. } = &mut self.world;
        let mut chosen = match rng.random_range(0..4) {
            0 => log.latest().voters(),
            1 => Vec::new(),
            _ => vec![trigger],
        };
        let mut any = Vec::from_iter(living.keys().copied());
        [&mut chosen, &mut any].into_iter().for_each(|it| it.shuffle(rng));
        chosen.append(&mut any);
        let mut seen = BTreeSet::new();
        let all = chosen.into_iter().filter(|&it| seen.insert(it)).filter_map(|it| living.get(&it));
        all.take(count).map(|it| it.process.clone()).collect()
    }

    fn fire(&mut self, Fault { kind, count, duration, .. }: Fault, trigger: Incarnation) {
        let victims = self.victims(count, trigger);
        let (world, name) = (&mut self.world, format!("{kind:?}").to_lowercase());
        for victim in &victims {
            world.count(&format!("{name} in {:?}", victim.activity.get()), kind != Kind::Join);
        }
        match kind {
            Kind::Join => {
                for index in 0..count {
                    let near = victims.get(index).filter(|_| world.rng.random());
                    let new = || format!("new at {}", self.moment);
                    world.apply(near.map_or_else(new, |it| it.host.clone()));
                }
            }
            Kind::Notice => victims.iter().for_each(|it| it.has_notice.set(true)),
            Kind::Kill => {
                victims.iter().for_each(|it| world.end(it.incarnation, None));
                let goes_on = world.log.latest().members().any(|it| {
                    world.living.contains_key(&it.incarnation) && world.log.is_recovering()
                });
                world.count("kill of several at once", victims.len() > 1);
                world.count("kill of most voters", goes_on);
            }
            Kind::Freeze => {
                victims.iter().for_each(|it| world.set_frozen(it.incarnation, true));
                let frozen = victims.iter().map(|it| it.incarnation).collect();
                self.schedule(duration, Due::Waking(frozen));
            }
            Kind::Partition => {
                world.partition(victims.iter().map(|it| it.host.clone()).collect());
                self.schedule(duration, Due::Healing);
            }
        }
    }

    /// If all others have acted on the evictions so far, all that the evicted send is poison from
    /// now on.
    fn mark_forgotten(&self) {
        let ledger = self.world.ledger.borrow();
        let all = self.world.living.values().map(|it| &it.process);
        let (gone, rest): (Vec<_>, Vec<_>) = all.partition(|it| ledger.is_gone(it.incarnation));
        let latest = gone.iter().map(|it| ledger.gone[&it.incarnation]).max();
        if ledger.state.ending.is_none()
            && rest.iter().all(|it| Some(it.member.borrow().state().version) >= latest)
        {
            gone.iter().for_each(|it| it.is_forgotten.set(true));
        }
    }

    fn take_next(&mut self) {
        match self.agenda.pop().map(|it| it.1) {
            Some(Due::Fault(fault, trigger)) => self.fire(fault, trigger),
            Some(Due::Waking(frozen)) => {
                self.mark_forgotten();
                for process in frozen {
                    let is_gone = self.world.ledger.borrow().is_gone(process);
                    let event = if is_gone { "after an eviction" } else { "as a member" };
                    self.world.count(&format!("waking {event}"), true);
                    self.world.set_frozen(process, false);
                }
            }
            Some(Due::Healing) => {
                self.mark_forgotten();
                self.world.count("partition that healed", !self.world.apart.is_empty());
                self.world.partition(BTreeSet::new());
            }
            None => {}
        }
    }

    /// A silent process often comes back just after its eviction, when few have heard of that.
    fn expire(&mut self) -> bool {
        let event = self.world.log.expire(&mut self.world.rng);
        if matches!(event, Some(Event::Commit(_))) && self.world.rng.random() {
            self.agenda.last_mut().into_iter().for_each(|next| next.0 = self.moment);
        }
        self.world.follow(event)
    }

    fn step_log(&mut self) -> bool {
        let is_timeout = !self.agenda.is_empty() && self.world.rng.random_ratio(1, 64);
        is_timeout && self.expire() || {
            let event = self.world.log.step(&mut self.world.rng);
            self.world.follow(event)
        }
    }

    /// Nothing is on its way, so time passes: a timeout, the next thing that is due, or a turn of
    /// every node.
    fn rest(&mut self) {
        let world = &mut self.world;
        match world.rng.random_range(0..8) {
            0 => self.take_next(),
            1..5 => _ = self.expire(),
            _ => Vec::from_iter(world.living.keys().copied())
                .into_iter()
                .for_each(|it| world.turn(it)),
        }
    }

    fn describe(&self) -> String {
        let line = |process: &Process| {
            let (Process { incarnation, rank, activity, .. }, member) =
                (process, process.member.borrow());
            let (activity, position, version) =
                (activity.get(), member.position(), member.state().version);
            format!("{incarnation}: rank {rank} in {activity:?}, {position:?}, version {version}\n")
        };
        let lines: String = self.world.living.values().map(|it| line(&it.process)).collect();
        format!("{lines}{:?}", self.world.log.latest())
    }

    fn finish(&mut self, log_delay: u32, limit: u64) {
        let (mut rests, mut version) = (0, 0);
        while !self.world.living.is_empty() {
            self.moment += 1;
            assert!(self.moment < limit && rests < RESTS, "the job hangs:\n{}", self.describe());
            if self.agenda.last().is_some_and(|it| it.0 <= self.moment) {
                self.take_next();
            }
            let is_logs_turn = self.world.rng.random_ratio(1, log_delay);
            if !(is_logs_turn && self.step_log() || self.world.step() || self.step_log()) {
                let latest = self.world.log.latest().version;
                let is_stuck = std::mem::replace(&mut version, latest) == latest;
                rests = if is_stuck && self.agenda.is_empty() { rests + 1 } else { 0 };
                self.rest();
            }
            if let Some(process) = self.world.mover.take().filter(|_| !self.unarmed.is_empty()) {
                self.arm(&process);
            }
        }
    }
}

pub fn run(seed: u64) -> Tally {
    let mut rng = SmallRng::seed_from_u64(seed);
    let Plan { founders, hosts, terms, script, faults, log_delay } = Plan::new(seed, &mut rng);
    let hosts = (0..founders).map(|rank| (rank * hosts / founders).to_string()).collect();
    let world = World::new(hosts, terms, script, rng);
    let mut run = Run { world, moment: 0, unarmed: faults, agenda: Vec::new() };
    run.finish(log_delay, 1_000_000 * founders as u64);

    let World { ledger, exits, returned, .. } = &run.world;
    let ledger = &mut *ledger.borrow_mut();
    let state = ledger.state.clone();
    let finishers = || exits.iter().filter(|it| *it.1 == Some(Exit::Finished)).map(|it| *it.0);
    let has_no_founder = finishers().min() >= Some(founders as Incarnation);
    ledger.count("job of 17 to 64 ranks", (17..=64).contains(&founders));
    ledger.count("job of 256 ranks", state.view.size() == 256);
    ledger.count("job that finished", finishers().count() > 0);
    ledger.count("job that stopped", state.ending == Some(Ending::Stopped));
    ledger.count("job with too few members", matches!(state.ending, Some(Ending::TooFew(_))));
    ledger.count("job without any founder", has_no_founder);
    ledger.count("admission after an eviction", finishers().any(|it| returned.contains(&it)));
    std::mem::take(&mut ledger.tally)
}
