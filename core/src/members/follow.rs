//! What the node's thread does with news: it changes the engine's view, and ends this process's
//! part if the job cannot go on with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_consensus::{Fate, Node, Progress};
use bluefog_membership::{Change, Departure, Ending, Loss, Member, Process, State, ViewNumber};
use parking_lot::{Condvar, Mutex};

use super::rejoin::Rerun;
use crate::communicator::Driver;
use crate::{Fault, Rank, Report, Supervisor};

/// How long a supervisor gets to stop a job with too few members, before its calls fail.
const STOP: Duration = Duration::from_secs(1);

pub(super) struct Standing {
    pub member: Member,
    pub is_newcomer: bool,
    pub hosts: Vec<Rank>,
    /// How many samples the program has trained on.
    pub samples: u64,
    pub samples_of_lost: BTreeMap<Rank, u64>,
    pub rerun: Option<Rerun>,
    /// Whether it has handed over its part, and so expects to be removed.
    pub is_leaving: bool,
    /// When it heard that the job has too few members.
    too_few_since: Option<Instant>,
    /// Why its calls fail.
    pub failure: Option<Fault>,
}

impl Standing {
    /// Whether the job's training has ended in good order before this newcomer could enter.
    pub fn has_missed_the_job(&self) -> bool {
        matches!(self.member.state().ending, Some(Ending::Finished | Ending::Stopped))
    }
}

pub(super) struct Follower {
    pub own: Process,
    pub standing: Mutex<Standing>,
    pub changed: Condvar,
    driver: Arc<Driver>,
    supervisor: Option<Arc<dyn Supervisor>>,
}

impl Follower {
    pub fn new(
        own: Process,
        state: Arc<State>,
        driver: Arc<Driver>,
        supervisor: Option<Arc<dyn Supervisor>>,
    ) -> Self {
        let (samples, samples_of_lost, rerun, is_leaving, too_few_since, failure) =
            Default::default();
        let (is_newcomer, hosts) = (!own.is_member(), state.hosts_with(&own));
        let member = Member::new(own.incarnation, state);
        let standing = Standing {
            member,
            is_newcomer,
            hosts,
            samples,
            samples_of_lost,
            rerun,
            is_leaving,
            too_few_since,
            failure,
        };
        Self { own, standing: standing.into(), changed: Condvar::new(), driver, supervisor }
    }

    pub fn report(&self, report: Report) {
        self.supervisor.iter().for_each(|supervisor| supervisor.report(report));
    }

    pub fn turn(&self, node: &Node) {
        let standing = &mut *self.standing.lock();
        for (number, change) in standing.member.follow(node) {
            self.apply(standing, number, &change);
        }
        standing.member.propose(node);
        node.set_progress(Progress {
            position: standing.member.position(),
            samples: standing.samples,
        });
        if standing.failure.is_none()
            && !standing.is_leaving
            && let Some(fault) = self.failure(standing, node.fate())
        {
            self.driver.update(|engine| engine.fail(fault.clone()));
            standing.failure = Some(fault);
        }
        self.changed.notify_all();
    }

    fn apply(&self, standing: &mut Standing, number: ViewNumber, change: &Change) {
        let state = standing.member.state().clone();
        match change {
            Change::Loss(Loss { rank, reason, samples, departure, .. }) => {
                standing.samples_of_lost.insert(*rank, *samples);
                self.driver.update(|engine| engine.lose(*rank, reason));
                if state.ending == Some(Ending::Finished) && *departure == Departure::Died {
                    return; // That is how the ranks of a finished job exit.
                }
                // A supervisor says so itself.
                let is_lowest = state.view.members().next() == Some(self.own.rank);
                if is_lowest && self.supervisor.is_none() {
                    tracing::warn!("{reason}; going on with {}", ranks(state.members().count()));
                }
            }
            Change::Admission { view, arrivals, .. } => {
                let arrivals: Vec<_> = arrivals.iter().map(|it| it.0).collect();
                let processes: Vec<_> = state.members().collect();
                (standing.is_newcomer, standing.hosts) = (false, state.hosts_with(&self.own));
                self.driver.update(|engine| engine.admit(view.clone(), &arrivals, &processes));
                self.report(Report::Admission(number));
            }
        }
        self.supervisor.iter().for_each(|supervisor| supervisor.follow(&state, Some(change)));
    }

    /// Why this process cannot go on, if it cannot. One that can come back does that instead.
    fn failure(&self, standing: &mut Standing, fate: Option<Fate>) -> Option<Fault> {
        let (state, rank) = (standing.member.state(), self.own.rank);
        if let Some(Ending::TooFew(loss)) = &state.ending {
            let since = standing.too_few_since.get_or_insert_with(|| {
                let change = Change::Loss(loss.clone());
                self.supervisor
                    .iter()
                    .for_each(|supervisor| supervisor.follow(state, Some(&change)));
                Instant::now()
            });
            let least = ranks(state.terms.min_ranks);
            let reason = format!("{}, and the job needs {least} (--min-np)", loss.reason);
            let is_due = self.supervisor.is_none() || since.elapsed() > STOP;
            return is_due.then_some(Fault::Lost { rank: loss.rank, reason });
        }
        let reason = match fate? {
            Fate::Abandoned => "the job's other ranks have ended, or refuse its connections",
            Fate::CutOff => {
                "it has had no contact with a majority of the job's voters for BLUEFOG_TIMEOUT"
            }
            Fate::Removed => {
                self.report(Report::Evicted);
                if let Some(rerun) =
                    standing.rerun.as_ref().filter(|_| state.terms.max_ranks.is_some())
                {
                    tracing::warn!(
                        "the job has gone on without rank {rank}, which starts again as a newcomer"
                    );
                    let error = rerun.exec(state);
                    tracing::error!("rank {rank} cannot start again: {error}");
                }
                "it was frozen or cut off, and the job has gone on without it"
            }
        };
        Some(Fault::Lost { rank, reason: format!("rank {rank} cannot go on: {reason}") })
    }
}

fn ranks(count: usize) -> String {
    format!("{count} rank{}", if count == 1 { "" } else { "s" })
}
