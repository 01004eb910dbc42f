//! What the simulation assumes of a [`Log`]. Each test runs on the simulated one, with many seeds,
//! and on real nodes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use bluefog_membership::Departure::{Died, Evicted};
use bluefog_membership::{Address, Command, Incarnation, Log, Position, State, Terms};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::threads::Threads;
use super::{HASTY_MS, Job, PATIENT_MS, terms};
use crate::Fate;
use crate::simulated::{Health, SimulatedEnd, SimulatedLog};

thread_local!(static SEED: Cell<u64> = const { Cell::new(0) });

struct Simulated {
    log: SimulatedLog,
    ends: Vec<SimulatedEnd>,
    hosts: Vec<String>,
    rng: RefCell<SmallRng>,
}

impl Job for Simulated {
    fn start(hosts: &str, terms: Terms) -> Self {
        let hosts: Vec<_> = hosts.chars().map(String::from).collect();
        let (ip, (control_port, link_port, memory)) = ([192, 0, 2, 1].into(), Default::default());
        let address = |host| Address { host, ip, control_port, link_port, memory };
        let founders = (0..).zip(hosts.iter().cloned().map(address)).collect();
        let state = Arc::new(State::new(terms, founders));
        let log = SimulatedLog::new(state.clone());
        let ends = state.members().map(|it| log.open(it.incarnation, state.clone())).collect();
        let job = Self { log, ends, hosts, rng: SmallRng::seed_from_u64(SEED.get()).into() };
        job.until(|| job.ends.iter().all(SimulatedEnd::has_lease));
        job
    }

    fn log(&self, process: Incarnation) -> &dyn Log {
        &self.ends[process as usize]
    }

    fn has_lease(&self, process: Incarnation) -> bool {
        self.ends[process as usize].has_lease()
    }

    fn fate(&self, process: Incarnation) -> Option<Fate> {
        self.ends[process as usize].fate()
    }

    fn kill(&mut self, processes: &[Incarnation]) {
        processes.iter().for_each(|&it| self.log.set_health(it, Health::Dead));
    }

    fn set_frozen(&self, process: Incarnation, is_frozen: bool) {
        self.log.set_health(process, if is_frozen { Health::Frozen } else { Health::Running });
    }

    fn partition(&self, apart: &[Incarnation]) {
        self.log.partition(apart.iter().map(|&it| self.hosts[it as usize].clone()).collect());
    }

    /// Timeouts are far longer than anything else.
    fn pass_time(&self) {
        let rng = &mut *self.rng.borrow_mut();
        for _ in 0..rng.random_range(1..16) {
            self.log.step(rng).or_else(|| self.log.expire(rng));
        }
    }
}

macro_rules! for_both {
    ($($test:ident),* $(,)?) => {
        mod simulated {$(
            #[test]
            fn $test() {
                for seed in 0..100 {
                    println!("seed {seed}");
                    super::SEED.set(seed);
                    super::$test::<super::Simulated>();
                }
            }
        )*}
        mod real {$(
            #[test]
            fn $test() {
                super::$test::<super::Threads>();
            }
        )*}
    };
}

for_both!(
    all_ends_apply_each_command_once_and_in_one_order,
    the_log_goes_on_when_most_voters_die_at_once,
    a_frozen_process_loses_its_lease_is_evicted_and_learns_that,
    only_the_side_with_most_voters_goes_on,
    of_two_hosts_the_first_goes_on,
);

/// Every end proposes all its commands of a transition again and again, in and out of their time.
fn all_ends_apply_each_command_once_and_in_one_order<J: Job>() {
    const TRANSITIONS: u64 = 3;
    let job = J::start("abcd", terms(PATIENT_MS));
    let (mut states, mut versions, mut turn) = (BTreeMap::new(), [0; 4], 0);
    job.until(|| {
        turn += 1;
        let is_done = |(by, version): (u64, &mut u64)| {
            let state = job.state(by);
            assert!(state.version >= std::mem::replace(version, state.version), "it goes back");
            assert_eq!(*states.entry(state.version).or_insert(state.clone()), state);
            let number = state.transitions.saturating_sub(turn / 3 % 2).min(TRANSITIONS - 1);
            let position = Position { phase: 0, step: turn };
            job.log(by).propose(match (turn + by) % 3 {
                0 => Command::Request { by, number },
                1 => Command::Hold { by, number, position },
                _ => Command::Ready { by, number, position, leaves: false },
            });
            state.transitions == TRANSITIONS
        };
        (0..).zip(&mut versions).map(is_done).filter(|&it| it).count() == 4
    });
    assert_eq!(versions, [TRANSITIONS * (1 + 4 + 4); 4]);
}

fn the_log_goes_on_when_most_voters_die_at_once<J: Job>() {
    let mut job = J::start("aabbc", terms(PATIENT_MS));
    assert_eq!(job.state(0).voters(), [0, 2, 4]);
    job.kill(&[0, 2]);
    assert_eq!(job.losses(&[1, 3, 4], 2), [(0, Died), (2, Died)]);
    job.assert_commits(&[3, 1, 4]);
}

fn a_frozen_process_loses_its_lease_is_evicted_and_learns_that<J: Job>() {
    let job = J::start("abc", terms(HASTY_MS));
    job.set_frozen(0, true);
    assert_eq!(job.losses(&[1, 2], 1), [(0, Evicted)]);
    assert!(!job.has_lease(0));
    job.log(0).propose(Command::Finish { by: 0 });
    job.set_frozen(0, false);
    job.until(|| {
        assert!(!job.has_lease(0));
        job.fate(0).is_some()
    });
    assert_eq!(job.fate(0), Some(Fate::Removed));
    job.assert_commits(&[1, 2]);
    assert_eq!(job.state(1).ending, None);
}

fn check_partition(job: &impl Job, minority: &[Incarnation], majority: &[Incarnation]) {
    job.partition(minority);
    job.until(|| {
        job.log(minority[0]).propose(Command::Finish { by: minority[0] });
        !job.state(majority[0]).changes.is_empty()
    });
    let evictions = Vec::from_iter(minority.iter().map(|&it| (it, Evicted)));
    assert_eq!(job.losses(majority, minority.len()), evictions);
    job.assert_commits(majority);
    for &process in minority {
        assert_eq!((job.has_lease(process), job.state(process).version), (false, 0));
    }
    job.partition(&[]);
    job.until(|| minority.iter().all(|&it| job.fate(it) == Some(Fate::Removed)));
    assert_eq!(job.state(majority[0]).ending, None);
}

/// The other side has more ranks, and the leader.
fn only_the_side_with_most_voters_goes_on<J: Job>() {
    check_partition(&J::start("aaabc", terms(HASTY_MS)), &[0, 1, 2], &[3, 4]);
}

fn of_two_hosts_the_first_goes_on<J: Job>() {
    check_partition(&J::start("aabb", terms(HASTY_MS)), &[2, 3], &[0, 1]);
}
