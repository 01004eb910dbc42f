//! The rules: when to evict a rank, whether the job can do without it, and what the others hear.
//!
//! In a job that goes on, a loss is announced only once the rank is known to have ended, so it can
//! never write to another rank again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bluefog_control::{Heartbeat, Loss, Notice, Progress, Rank};

use super::fault::Fault;
use super::liveness::{Liveness, Stage};
use super::root_cause::RootCause;
use crate::process::Exit;
use crate::timeouts::Timeouts;
use crate::words::{counted, listed};

/// What the caller is to do.
pub enum Decision {
    Kill(Rank),
    /// Tell this rank of a loss.
    Announce(Rank, Loss),
    /// The job goes on after a loss. Show the user this notice.
    GoOn(String),
    /// Stop all ranks. Those that have just heard of a loss should get time to raise.
    Stop {
        is_announced: bool,
    },
}

/// Call a `handle_` method for each event, and `poll` after it and at `poll_deadline`.
#[derive(Default)]
pub struct Policy {
    /// `--min-np`. Without it, any loss stops the job.
    min_ranks: Option<usize>,
    grace_period: Duration,
    timeouts: Timeouts,
    root_cause: RootCause,
    liveness: Liveness,
    /// The ranks that are being killed: since when, and why.
    evictions: BTreeMap<Rank, (Instant, Fault)>,
    /// Those that the job has survived.
    losses: Vec<Fault>,
    /// The latest from each rank that counts its calls. It stays after the rank has ended.
    progress: Vec<Option<Progress>>,
    announced: Vec<Loss>,
    /// For the caller to take, in order.
    pub decisions: Vec<Decision>,
    /// When the job began to stop, for whatever reason.
    pub stopped_at: Option<Instant>,
    /// Why the job fails, if a rank is the reason. The first fault stands.
    pub fault: Option<Fault>,
}

impl Policy {
    pub fn new(
        ranks: usize,
        min_ranks: Option<usize>,
        grace: Duration,
        timeouts: Timeouts,
    ) -> Self {
        let (root_cause, progress) = (RootCause::new(ranks), vec![None; ranks]);
        Self { min_ranks, grace_period: grace, timeouts, root_cause, progress, ..Self::default() }
    }

    /// Whether the job may go on after a loss.
    pub fn survives(&self) -> bool {
        self.min_ranks.is_some()
    }

    /// A rank waits for all others to call `bf.init()`.
    pub fn handle_arrival(&mut self, rank: Rank) {
        self.root_cause.initialized.insert(rank);
    }

    /// A running rank has begun to send heartbeats, as it does before it waits.
    pub fn handle_attach(&mut self, now: Instant, rank: Rank) {
        self.handle_arrival(rank);
        self.liveness.attach(now, rank);
        self.decisions.extend(self.announced.iter().map(|it| Decision::Announce(rank, it.clone())));
    }

    pub fn handle_heartbeat(&mut self, now: Instant, rank: Rank, heartbeat: Heartbeat) {
        if let Some(member) = self.liveness.members.get_mut(&rank) {
            (member.last_heartbeat, member.timeout) = (now, heartbeat.timeout);
        }
        // A heartbeat may arrive after the exact count that the rank sent as it exited.
        self.progress[rank] = self.progress[rank].max(heartbeat.progress);
    }

    pub fn handle_notice(&mut self, now: Instant, rank: Rank, notice: Notice) {
        self.root_cause.handle_notice(now, rank, notice);
        match (notice, self.liveness.members.get_mut(&rank)) {
            (Notice::Progress(it), _) => self.progress[rank] = self.progress[rank].max(Some(it)),
            (Notice::Ready, Some(it)) => it.stage = Stage::Ready,
            (Notice::Finished, Some(it)) => it.stage = Stage::Finished,
            // A wait may begin before its peer freezes, and so time out before that is evicted.
            (Notice::Stalled(_), _) if self.stopped_at.is_none() => self.evict_silent(now, 0.5),
            _ => {}
        }
    }

    pub fn handle_exit(&mut self, now: Instant, rank: Rank, exit: Exit) {
        let stage = self.liveness.members.remove(&rank).map(|member| member.stage);
        // The rank whose exception stopped the job may have been slow to exit. Its code counts.
        if matches!(self.fault, Some(Fault::Raised(it)) if it == rank) && exit != Exit::SUCCESS {
            self.fault = Some(Fault::Failed(rank, exit));
        }
        let fault = match self.evictions.remove(&rank) {
            Some((_, why)) => Some(why),
            None if exit != Exit::SUCCESS => Some(Fault::Failed(rank, exit)),
            None => (stage == Some(Stage::Ready)).then_some(Fault::Vanished(rank)),
        };
        let Some(fault) = fault else {
            // Others may still be in the last collective, and must not retry it with this rank.
            if self.survives() && stage.is_some() {
                self.announce(rank, format!("rank {rank} has ended"));
            }
            return self.root_cause.handle_exit(now, rank, Exit::SUCCESS);
        };
        // In a stop that no death began, the others would wait for this rank until they are killed.
        let is_stopping = self.stopped_at.is_some();
        if is_stopping && stage.is_some() && self.fault.iter().all(|it| it.dead_rank().is_none()) {
            self.announce(rank, fault.to_string());
        }
        // Without the rank that a follower needed, the others would fail one by one.
        let is_follower = matches!(exit, Exit::Code(_)) && self.root_cause.is_follower(rank);
        let is_dispensable = !is_stopping && stage >= Some(Stage::Ready) && !is_follower;
        let left = self.progress.len() - self.losses.len() - 1;
        match self.min_ranks.filter(|_| is_dispensable) {
            Some(least) if left >= least => {
                self.root_cause.handle_exit(now, rank, Exit::SUCCESS);
                self.announce(rank, fault.to_string());
                let notice = format!("{fault}; going on with {}", counted(left, "rank"));
                self.decisions.push(Decision::GoOn(notice));
                self.losses.push(fault);
            }
            Some(least) => {
                self.root_cause.forget_followers();
                self.handle_fault(now, Fault::TooFew { loss: fault.into(), left, least });
            }
            None if matches!(fault, Fault::Failed(..)) => {
                self.root_cause.handle_exit(now, rank, exit)
            }
            None => self.handle_fault(now, fault),
        }
    }

    /// A fault that stops the job, however many ranks are left.
    pub fn handle_fault(&mut self, now: Instant, fault: Fault) {
        self.stop(now, Some(fault), true);
    }

    /// Stops the job, unless it is stopping already. Without `fault`, no rank is the reason. Either
    /// way, an earlier failure that still awaits its verdict becomes the cause.
    pub fn stop(&mut self, now: Instant, fault: Option<Fault>, may_announce: bool) {
        if self.stopped_at.is_some() {
            return;
        }
        let earlier = self.root_cause.verdict(self.timeouts.root_cause).map(|(fault, _)| fault);
        let fault = earlier.or(fault).map(|fault| self.loss_behind(fault));
        // Ranks that survive would take the news for a reason to go on.
        let news = fault.as_ref().filter(|_| may_announce && !self.survives());
        let news = news.and_then(|fault| Some((fault.dead_rank()?, fault.to_string())));
        let is_announced = news.is_some_and(|(rank, reason)| self.announce(rank, reason));
        (self.fault, self.stopped_at) = (fault, Some(now));
        self.decisions.push(Decision::Stop { is_announced });
    }

    /// The grace period is over, and this rank is about to be killed.
    pub fn handle_kill(&mut self, rank: Rank) {
        if matches!(self.fault, Some(Fault::Raised(it)) if it == rank) {
            self.fault = Some(Fault::Stuck(rank));
        }
    }

    /// All ranks have ended. The job fails after all if it did not go on after some loss.
    pub fn handle_end(&mut self) {
        let is_final = |loss: &Fault| {
            let lost = self.progress[loss.rank()?].unwrap_or_default();
            let is_own_error = matches!(loss, Fault::Failed(_, Exit::Code(_)) | Fault::Stuck(_));
            let passed = self.progress.iter().flatten().map(|it| it.has_passed(lost, is_own_error));
            Some(!passed.max()?)
        };
        let index = self.losses.iter().position(|loss| is_final(loss) == Some(true));
        self.fault = index.map(|index| Fault::LostAtEnd(self.losses.remove(index).into()));
    }

    /// Makes the decisions that are due.
    pub fn poll(&mut self, now: Instant) {
        if self.liveness.begin_check(now) && self.stopped_at.is_none() {
            self.check_liveness(now);
        }
        match self.open_verdict().filter(|&(_, at)| now >= at) {
            Some((Fault::Raised(rank), _)) if self.survives() => {
                self.root_cause.forget(rank);
                self.evict(now, rank, Fault::Stuck(rank));
            }
            Some((fault, _)) => self.handle_fault(now, fault),
            None => {}
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.open_verdict().map(|(_, at)| at).into_iter().chain(self.liveness.next_check).min()
    }

    /// Whether the job is not stopping, and no failure awaits its verdict.
    pub fn is_healthy(&self) -> bool {
        self.stopped_at.is_none() && self.fault.is_none() && self.open_verdict().is_none()
    }

    /// Whether the rank has raised an exception, and has yet to exit.
    pub fn is_exiting(&self, rank: Rank) -> bool {
        self.root_cause.is_exiting(rank)
    }

    /// Whether the job is stopping because a rank fell silent. Its host may be out of reach.
    pub fn has_lost_contact(&self) -> bool {
        matches!(self.fault, Some(Fault::Unreachable(_) | Fault::Frozen { .. }))
    }

    /// Whether it is no use waiting for this rank to stop.
    pub fn is_cut_off(&self, now: Instant, rank: Rank) -> bool {
        let is_old = |time: Instant| now >= time + self.timeouts.confirmation;
        self.has_lost_contact()
            && self.stopped_at.is_some_and(is_old)
            && self.liveness.members.get(&rank).is_some_and(|it| is_old(it.last_heartbeat))
    }

    /// What the job has lost, if it has survived anything.
    pub fn summary(&self) -> Option<String> {
        let (all, lost) = (self.progress.len(), self.losses.len());
        let reasons = listed(&self.losses, "; ");
        (lost > 0).then(|| format!("the job went on without {lost} of {all} ranks: {reasons}"))
    }

    /// The verdict that is yet to be acted on, and when to do so. The verdict on a follower awaits
    /// the end of any eviction, which shows whether a rank was lost or is out of reach.
    fn open_verdict(&self) -> Option<(Fault, Instant)> {
        let verdict = self.root_cause.verdict(self.timeouts.root_cause);
        match verdict.filter(|_| self.stopped_at.is_none())? {
            (Fault::Followed { .. }, _) if !self.evictions.is_empty() => None,
            (Fault::Raised(rank), at) if self.survives() => {
                // Its exit handlers may be saving. But the others wait, and must not time out.
                let timeout = self.liveness.members.get(&rank).and_then(|member| member.timeout);
                let wait = self.grace_period.min(timeout.unwrap_or(Duration::MAX));
                Some((Fault::Raised(rank), at + wait))
            }
            verdict => Some(verdict),
        }
    }

    fn check_liveness(&mut self, now: Instant) {
        self.evict_silent(now, 1.0);
        let is_unconfirmed = |since: Instant| now > since + self.timeouts.confirmation;
        if let Some((&rank, _)) = self.evictions.iter().find(|(_, it)| is_unconfirmed(it.0)) {
            self.handle_fault(now, Fault::Unreachable(rank));
        }
    }

    /// Evicts the ranks that have been silent for this share of their timeouts.
    fn evict_silent(&mut self, now: Instant, share: f64) {
        for (rank, silence) in self.liveness.silent(now, share) {
            self.evict(now, rank, Fault::Frozen { rank, silence });
        }
    }

    /// Has a rank killed. That stops the job too, unless it may survive.
    fn evict(&mut self, now: Instant, rank: Rank, why: Fault) {
        if self.evictions.contains_key(&rank) {
            return;
        }
        if self.survives() {
            self.evictions.insert(rank, (now, why));
        } else {
            self.root_cause.forget_followers();
            self.handle_fault(now, why);
        }
        self.decisions.push(Decision::Kill(rank));
    }

    /// If `fault` is a follower's, and a loss or an eviction lies behind it, gives that instead.
    fn loss_behind(&mut self, fault: Fault) -> Fault {
        let Fault::Followed { peer, rank, .. } = fault else { return fault };
        if let Some(index) = self.losses.iter().position(|loss| loss.rank() == Some(peer)) {
            return Fault::Needed(self.losses.remove(index).into(), rank);
        }
        self.evictions.keys().next().map_or(fault, |&rank| Fault::Unreachable(rank))
    }

    /// Returns whether any rank was there to be told.
    fn announce(&mut self, rank: Rank, reason: String) -> bool {
        let (loss, before) = (Loss { rank, reason }, self.decisions.len());
        let others = self.liveness.members.keys().filter(|&&other| other != rank);
        self.decisions.extend(others.map(|&other| Decision::Announce(other, loss.clone())));
        self.announced.push(loss);
        self.decisions.len() > before
    }
}
