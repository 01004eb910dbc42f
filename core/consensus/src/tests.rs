//! `contract.rs` holds for the simulated log and the real one. The others are for the real one.

mod contract;
mod faults;
mod joining;
mod threads;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_membership::{Change, Command, Departure, Incarnation, Log, State, Terms};

use crate::Fate;

/// For tests in which nobody is to be evicted, and for those in which somebody is.
const PATIENT_MS: u64 = 30_000;
const HASTY_MS: u64 = 2000;

fn terms(eviction_ms: u64) -> Terms {
    Terms { min_ranks: 1, max_ranks: Some(8), port: None, eviction_ms }
}

/// The processes of a job, each named by its incarnation, which is its rank at the start.
trait Job: Sized {
    /// A process on each of `hosts`, as in "aab". They have found one another.
    fn start(hosts: &str, terms: Terms) -> Self;
    fn log(&self, process: Incarnation) -> &dyn Log;
    fn has_lease(&self, process: Incarnation) -> bool;
    fn fate(&self, process: Incarnation) -> Option<Fate>;
    /// All at once.
    fn kill(&mut self, processes: &[Incarnation]);
    fn set_frozen(&self, process: Incarnation, is_frozen: bool);
    /// Cuts these processes off from the others. They must be those of whole hosts.
    fn partition(&self, apart: &[Incarnation]);
    fn pass_time(&self);

    fn state(&self, process: Incarnation) -> Arc<State> {
        self.log(process).state()
    }

    /// The deadline only ends a test that hangs.
    #[track_caller]
    fn until(&self, mut is_met: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_met() {
            assert!(Instant::now() < deadline, "it never happens");
            self.pass_time();
        }
    }

    /// Waits until each of `witnesses` knows of so many losses, and gives those, which must agree.
    #[track_caller]
    fn losses(&self, witnesses: &[Incarnation], count: usize) -> Vec<(Incarnation, Departure)> {
        self.until(|| witnesses.iter().all(|&it| self.state(it).changes.len() >= count));
        let changes = self.state(witnesses[0]).changes.clone();
        witnesses.iter().for_each(|&it| assert_eq!(self.state(it).changes, changes));
        let loss = |(_, change)| match change {
            Change::Loss(loss) => (loss.incarnation, loss.departure),
            Change::Admission { .. } => panic!("nobody has been admitted"),
        };
        let mut losses: Vec<_> = changes.into_iter().map(loss).collect();
        losses.sort_by_key(|loss| loss.0);
        losses
    }

    /// Has the first of these members propose a command, until all of them have applied it.
    #[track_caller]
    fn assert_commits(&self, members: &[Incarnation]) {
        self.until(|| {
            self.log(members[0]).propose(Command::Request { by: members[0], number: 0 });
            members.iter().all(|&it| self.state(it).transition.is_some() && self.has_lease(it))
        });
    }
}
