//! The members of a job that may lose or gain ranks. This ties together a process's part in the
//! protocol, its node of the log, its engine, and its program's loop.

mod follow;
mod rejoin;
mod start;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_consensus::Node;
use bluefog_membership::{Ending, Incarnation, Position, Stage, State, Verdict};
use parking_lot::MutexGuard;

use self::follow::{Follower, Standing};
pub use self::rejoin::Rerun;
pub(crate) use self::start::{Placed, found, new_incarnation};
pub use self::start::{Reservation, Survival};
use crate::{Communicator, Error, Rank, Report, SetupError, Supervisor, Waiter};

/// How often a wait asks its [`Waiter`].
const TICK: Duration = Duration::from_millis(50);
/// How long a process that is about to exit stays for the others' sake.
const LINGER: Duration = Duration::from_secs(2);
/// After so long, a newcomer says why it waits.
const REMINDER: Duration = Duration::from_secs(30);

/// A wait's result, unless the job has failed or the waiter has interrupted it.
type Waited<T, W> = Result<Result<T, Error>, <W as Waiter>::Interruption>;

/// One process's place among the members. A program's loop calls [`Job::reach`](crate::Job::reach)
/// before each step.
pub struct Members {
    follower: Arc<Follower>,
    node: Node,
    memory: Option<(u64, usize)>,
    /// This process.
    pub incarnation: Incarnation,
    /// Its number on its host, which never changes.
    pub local_rank: usize,
}

impl Members {
    pub(crate) fn start(
        Placed { communicator, setup, memory }: Placed,
        supervisor: Option<Arc<dyn Supervisor>>,
    ) -> Result<(Self, Communicator), SetupError> {
        let (incarnation, state) = (setup.incarnation, setup.state.clone());
        let own = state.process(incarnation).expect("a setup has its process").clone();
        communicator.set_survival(true);
        if let Some(supervisor) = &supervisor {
            supervisor.report(Report::Joined(own.rank, incarnation));
            supervisor.follow(&state, None);
        }
        let local_rank = own.local_rank;
        let follower = Arc::new(Follower::new(own, state, communicator.driver.clone(), supervisor));
        let following = follower.clone();
        let node = Node::start(setup, move |node| following.turn(node));
        let node = node.map_err(SetupError::during("start the members' thread"))?;
        if !follower.standing.lock().is_newcomer {
            node.wait_for_first_lifeline();
        }
        Ok((Self { follower, node, memory, incarnation, local_rank }, communicator))
    }

    fn lock(&self) -> MutexGuard<'_, Standing> {
        self.follower.standing.lock()
    }

    /// Changes this process's standing, and proposes what follows from that.
    fn update(&self, change: impl FnOnce(&mut Standing)) {
        let mut standing = self.lock();
        change(&mut standing);
        standing.member.propose(&self.node);
    }

    fn wait_for<T, W: Waiter>(
        &self,
        waiter: &mut W,
        mut look: impl FnMut(&mut Standing) -> Option<T>,
    ) -> Waited<T, W> {
        loop {
            let mut standing = self.lock();
            if let Some(value) = look(&mut standing) {
                return Ok(Ok(value));
            } else if let Some(fault) = standing.failure.clone() {
                let (operation, rank) = ("the step".into(), self.follower.own.rank);
                let error = Error { operation, rank, fault, context: None };
                self.follower.report(Report::Failure(error.cause()));
                return Ok(Err(error));
            }
            self.follower.changed.wait_for(&mut standing, TICK);
            drop(standing);
            waiter.check()?;
        }
    }

    fn linger_while(&self, is_needed: impl Fn(&Standing) -> bool) {
        let (mut standing, deadline) = (self.lock(), Instant::now() + LINGER);
        self.follower.changed.wait_while_until(&mut standing, |it| is_needed(it), deadline);
    }

    /// The latest that this process has acted on.
    pub fn state(&self) -> Arc<State> {
        self.lock().member.state().clone()
    }

    /// Whether this process has yet to be admitted.
    pub fn is_newcomer(&self) -> bool {
        self.lock().is_newcomer
    }

    /// For each rank, the lowest rank of its host.
    pub fn hosts(&self) -> Vec<Rank> {
        self.lock().hosts.clone()
    }

    /// For each lost rank, how many samples its last process is known to have trained on.
    pub fn samples_of_lost(&self) -> BTreeMap<Rank, u64> {
        self.lock().samples_of_lost.clone()
    }

    /// From now on, an evicted process of an open job comes back in this way.
    pub fn set_rerun(&self, rerun: Rerun) {
        self.lock().rerun = Some(rerun);
    }

    /// Someone who has seen the process fail says so, and why.
    pub(crate) fn death_reporter(&self) -> impl Fn(Incarnation, &str) + use<> {
        let node = self.node.clone();
        move |process, reason| node.report_death(process, reason.into())
    }

    /// Waits while this process cannot be sure that the job has not gone on without it.
    pub fn confirm<W: Waiter>(&self, waiter: &mut W) -> Waited<(), W> {
        self.wait_for(waiter, |it| (it.failure.is_none() && self.node.has_lease()).then_some(()))
    }

    /// The program is about to begin the step at `position`, and has trained on so many samples.
    /// Returns true if all members must first make a transition, and then call this again.
    pub(crate) fn reach<W: Waiter>(
        &self,
        position: Position,
        samples: u64,
        waiter: &mut W,
    ) -> Waited<bool, W> {
        self.wait_for(waiter, |standing| {
            standing.samples = samples;
            (standing.failure.is_none() && self.node.has_lease()).then_some(())?;
            let verdict = standing.member.reach(position);
            (verdict != Verdict::Wait).then_some(verdict == Verdict::Transition)
        })
    }

    /// The program has left the loop of this phase.
    pub fn end_phase(&self, phase: u32) {
        self.lock().member.end_phase(phase);
    }

    /// Asks for a transition. A process that `wants_to_leave` does not come back if it is evicted.
    pub fn request_transition(&self, wants_to_leave: bool) {
        self.update(|standing| {
            standing.member.request();
            standing.rerun.take_if(|_| wants_to_leave);
        });
    }

    /// The program has done its part in a transition, and has no call in flight. Waits for all
    /// members to have done theirs. Returns false if this process is to exit.
    pub fn complete_transition<W: Waiter>(&self, leaves: bool, waiter: &mut W) -> Waited<bool, W> {
        self.update(|standing| {
            standing.member.set_ready(leaves);
            standing.is_leaving = leaves;
        });
        let stays = self.wait_for(waiter, |Standing { member, .. }| {
            let is_stopped = member.state().ending == Some(Ending::Stopped);
            match leaves && self.node.fate().is_some() {
                true => Some(false),
                false => (!member.is_ready()).then_some(!leaves && !is_stopped),
            }
        })?;
        if stays == Ok(false) {
            let is_stopped = self.state().ending == Some(Ending::Stopped);
            self.follower.report(if is_stopped { Report::Stopped } else { Report::Left });
            // Its host may vanish as soon as it has exited, and the others could then lack a vote.
            // If all stop, they must first hear of that.
            let deadline = Instant::now() + LINGER / 4;
            self.linger_while(|_| {
                self.node.is_voter() && (!is_stopped || Instant::now() < deadline)
            });
        }
        Ok(stays)
    }

    /// What this process tells newcomers from now on.
    pub fn set_briefing(&self, briefing: Vec<u8>) {
        self.node.set_briefing(briefing);
    }

    /// For a newcomer: waits until some member has a briefing. `None` if the job has ended.
    pub fn briefing<W: Waiter>(&self, waiter: &mut W) -> Waited<Option<Vec<u8>>, W> {
        let (mut replies, mut next_ask) =
            (Vec::<std::sync::mpsc::Receiver<_>>::new(), Instant::now());
        let mut reminder = Some(Instant::now() + REMINDER);
        self.wait_for(waiter, |standing| {
            let (state, now) = (standing.member.state(), Instant::now());
            if standing.has_missed_the_job() {
                return Some(None);
            } else if let Some(briefing) = replies.iter().find_map(|it| it.try_recv().ok()) {
                return Some(Some(briefing));
            }
            if now >= next_ask {
                let member = state.members().cycle().nth(replies.len())?.incarnation;
                replies.push(self.node.ask_briefing(member));
                next_ask = now + 10 * TICK;
            }
            if reminder.take_if(|at| now >= *at).is_some() {
                let rank = self.follower.own.rank;
                tracing::warn!(
                    "rank {rank} waits for the job to begin bf.steps, where it can enter"
                );
            }
            None
        })
    }

    /// For a newcomer whose program has come to the loop of `phase`. Gives the position at which it
    /// has been admitted. `None` if the job is in another phase by now, or has ended.
    pub fn enter<W: Waiter>(&self, phase: u32, waiter: &mut W) -> Waited<Option<Position>, W> {
        self.update(|standing| standing.member.enter(phase, self.memory));
        self.wait_for(waiter, |standing| match standing.member.stage()? {
            Stage::Member => Some(Some(standing.member.position())),
            _ => (standing.has_missed_the_job() || !standing.member.is_entering()).then_some(None),
        })
    }

    /// The program has ended.
    pub(crate) fn finish(&self) {
        self.update(|standing| {
            standing.member.finish();
            standing.rerun = None;
        });
    }

    /// The job's last barrier has ended. Others get a moment to hear that the job has finished, or
    /// they would take this process's exit for a death.
    pub(crate) fn linger(&self) {
        self.linger_while(|standing| {
            let State { ending, processes, .. } = &**standing.member.state();
            let is_unheard = ending.is_none() || processes.iter().any(|it| !it.is_member());
            is_unheard && !standing.is_newcomer && standing.failure.is_none()
        });
    }
}
