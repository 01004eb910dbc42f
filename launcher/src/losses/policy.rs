//! The rules: when bfrun kills a rank, starts one again or stops them all, and what the others hear.

mod going_on;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bluefog_control::{Heartbeat, Loss, Notice, Rank};
use bluefog_membership::Terms;
use signal_hook::consts::SIGKILL;

use super::fault::Fault;
use super::liveness::{Liveness, Stage};
use super::root_cause::RootCause;
use super::survival::{Occupant, Survival};
use crate::options::Options;
use crate::process::Exit;
use crate::timeouts::Timeouts;

/// What the caller is to do.
pub enum Decision {
    Kill(Rank),
    KillIfFrozen(Rank),
    /// Tell this slot's rank of a loss.
    Announce(Rank, Loss),
    /// The job goes on. Show the user this notice.
    GoOn(String),
    /// Stop all ranks. Those that have just heard of a loss should get time to raise.
    Stop {
        is_announced: bool,
    },
}

/// Call a `handle_` method for each event, and `poll` after it and at `poll_deadline`.
#[derive(Default)]
pub struct Policy {
    /// Without it, any loss stops the job.
    survival: Option<Survival>,
    may_restart: bool,
    grace_period: Duration,
    timeouts: Timeouts,
    root_cause: RootCause,
    liveness: Liveness,
    /// The slots whose ranks have been ordered killed while the job goes on, and why.
    kills: BTreeMap<Rank, Fault>,
    announced: Vec<Loss>,
    /// For the caller to take, in order.
    pub decisions: Vec<Decision>,
    /// When the job began to stop, for whatever reason.
    pub stopped_at: Option<Instant>,
    /// Why the job fails, if a rank is the reason. The first fault stands.
    pub fault: Option<Fault>,
}

impl Policy {
    pub fn new(slots: usize, options: &Options, terms: Option<Terms>, timeouts: Timeouts) -> Self {
        Self {
            survival: terms
                .map(|it| Survival::new(it, slots, options.respawn, !options.join.is_empty())),
            may_restart: options.max_restarts > 0,
            grace_period: options.grace_period,
            timeouts,
            root_cause: RootCause::new(slots),
            ..Self::default()
        }
    }

    fn occupant(&mut self, slot: Rank) -> Option<&mut Occupant> {
        self.survival.as_mut().map(|it| &mut it.occupants[slot])
    }

    /// The number under which the user knows the slot's process.
    pub fn rank_in(&self, slot: Rank) -> Rank {
        self.survival.as_ref().and_then(|it| it.occupants[slot].rank).unwrap_or(slot)
    }

    /// A rank waits for all others to call `bf.init()`.
    pub fn handle_arrival(&mut self, slot: Rank) {
        self.root_cause.initialized.insert(slot);
    }

    /// A running rank has begun to send heartbeats, as it does before it waits.
    pub fn handle_attach(&mut self, now: Instant, slot: Rank) {
        self.handle_arrival(slot);
        self.liveness.attach(now, slot);
        let is_back =
            |it: &&mut Occupant| it.is_written_off || it.farewell == Some(Notice::Evicted);
        match self.occupant(slot).filter(is_back) {
            Some(occupant) => *occupant = Occupant { is_newcomer: true, ..Occupant::default() },
            None => self
                .decisions
                .extend(self.announced.iter().map(|it| Decision::Announce(slot, it.clone()))),
        }
    }

    pub fn handle_heartbeat(&mut self, now: Instant, slot: Rank, heartbeat: Heartbeat) {
        if let Some(member) = self.liveness.members.get_mut(&slot) {
            (member.last_heartbeat, member.timeout) = (now, heartbeat.timeout);
            if matches!(self.kills.get(&slot), Some(Fault::Frozen { .. })) {
                self.kills.remove(&slot);
            }
        }
        // A heartbeat may arrive after the exact count that the rank sent as it exited.
        self.occupant(slot)
            .into_iter()
            .for_each(|it| it.progress = it.progress.max(heartbeat.progress));
    }

    pub fn handle_notice(&mut self, now: Instant, slot: Rank, notice: Notice) {
        self.root_cause.handle_notice(now, slot, notice);
        match (notice, self.liveness.members.get_mut(&slot)) {
            (Notice::Ready, Some(it)) => it.stage = Stage::Ready,
            (Notice::Finished, Some(it)) => it.stage = Stage::Finished,
            // A wait may begin before its peer freezes, and so time out before that is killed.
            (Notice::Stalled(_), _) if self.stopped_at.is_none() => self.kill_silent(now, 0.5),
            _ => {}
        }
        match (notice, self.occupant(slot)) {
            (Notice::Progress(progress), Some(it)) => it.progress = it.progress.max(Some(progress)),
            (Notice::Joined(rank, incarnation), Some(it)) => {
                (it.rank, it.incarnation) = (Some(rank), Some(incarnation))
            }
            (Notice::Stopped | Notice::Evicted, Some(it)) => it.farewell = Some(notice),
            (Notice::Left, Some(_)) => self.handle_leave(now, slot),
            (Notice::Finished, Some(_)) => self.handle_finish(slot),
            _ => {}
        }
    }

    pub fn handle_exit(&mut self, now: Instant, slot: Rank, exit: Exit) {
        let (rank, stage) =
            (self.rank_in(slot), self.liveness.members.remove(&slot).map(|it| it.stage));
        // The rank whose exception stopped the job may have been slow to exit. Its code counts.
        if matches!(self.fault, Some(Fault::Raised(it)) if it == rank) && exit != Exit::SUCCESS {
            self.fault = Some(Fault::Failed(rank, exit));
        }
        let killed = self.kills.remove(&slot).filter(|_| exit == Exit::Signal(SIGKILL));
        let (is_ranked, farewell) =
            self.occupant(slot).map_or((true, None), |it| (it.rank.is_some(), it.farewell));
        let fault = match farewell {
            _ if killed.is_some() => killed,
            Some(Notice::Left) => Some(Fault::Left(rank)),
            Some(Notice::Stopped) => Some(Fault::Stopped),
            Some(_) => {
                Some(Fault::Reported { rank, reason: format!("rank {rank} froze or was cut off") })
            }
            None if exit == Exit::SUCCESS => {
                (stage == Some(Stage::Ready)).then_some(Fault::Vanished(rank))
            }
            None if is_ranked => Some(Fault::Failed(rank, exit)),
            None => Some(Fault::Unranked(exit)),
        };
        let Some(fault) = fault else {
            // Others may still be in the last collective, and must not retry it with this rank.
            if self.survival.is_some() && stage.is_some() {
                self.announce(slot, format!("rank {rank} has ended"), false);
            }
            return self.root_cause.handle_exit(now, slot, Exit::SUCCESS);
        };
        // Without the rank that a follower needed, the others would fail one by one.
        let is_follower =
            matches!(fault, Fault::Failed(_, Exit::Code(_))) && self.root_cause.is_follower(slot);
        let is_needed =
            is_follower && self.survival.as_ref().is_some_and(|it| it.was_admitted(slot));
        if self.can_do_without(slot, stage) && !is_needed && !matches!(fault, Fault::Stopped) {
            return self.handle_loss(now, slot, fault);
        }
        // In a stop that no death began, the others would wait for this rank until they are killed.
        let is_news =
            self.survival.is_some() || self.fault.iter().all(|it| it.dead_rank().is_none());
        if self.stopped_at.is_some() && stage.is_some() && is_news {
            self.announce(slot, fault.to_string(), true);
        }
        match fault {
            Fault::Failed(..) => self.root_cause.handle_exit(now, slot, exit),
            _ => self.handle_fault(now, fault),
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
        let earlier = self.root_cause.verdict(self.timeouts.root_cause);
        let earlier = earlier.map(|(fault, _)| fault.renumbered(|slot| self.rank_in(slot)));
        let fault = earlier.or(fault).map(|fault| self.loss_behind(fault));
        // Ranks that survive would take the news for a reason to go on.
        let news = fault.as_ref().filter(|_| may_announce && self.survival.is_none());
        let news = news.and_then(|fault| Some((fault.dead_rank()?, fault.to_string())));
        let is_announced = news.is_some_and(|(rank, reason)| self.announce(rank, reason, true));
        (self.fault, self.stopped_at) = (fault, Some(now));
        self.decisions.push(Decision::Stop { is_announced });
    }

    /// The grace period is over, and this slot's rank is about to be killed.
    pub fn handle_kill(&mut self, slot: Rank) {
        let rank = self.rank_in(slot);
        if matches!(self.fault, Some(Fault::Raised(it)) if it == rank) {
            self.fault = Some(Fault::Stuck(rank));
        }
    }

    /// All ranks have ended. The job fails after all if it did not go on after some loss.
    pub fn handle_end(&mut self) {
        self.fault = self.survival.as_mut().and_then(Survival::take_final_fault);
    }

    /// Makes the decisions that are due.
    pub fn poll(&mut self, now: Instant) {
        if self.liveness.begin_check(now) && self.stopped_at.is_none() {
            self.kill_silent(now, 1.0);
        }
        match self.open_verdict().filter(|&(_, at)| now >= at) {
            Some((Fault::Raised(slot), _)) if self.survival.is_some() => {
                self.root_cause.forget(slot);
                self.kills.insert(slot, Fault::Stuck(self.rank_in(slot)));
                self.decisions.push(Decision::Kill(slot));
            }
            Some(_) => self.stop(now, None, true),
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

    /// Whether the slot's rank has raised an exception, and has yet to exit.
    pub fn is_exiting(&self, slot: Rank) -> bool {
        self.root_cause.is_exiting(slot)
    }

    /// Whether the job is stopping because a rank fell silent. Its host may be out of reach.
    pub fn has_lost_contact(&self) -> bool {
        matches!(self.fault, Some(Fault::Frozen { .. }))
    }

    /// Whether it is no use waiting for this slot's rank to stop.
    pub fn is_cut_off(&self, now: Instant, slot: Rank) -> bool {
        let is_old = |time: Instant| now >= time + self.timeouts.confirmation;
        self.has_lost_contact()
            && self.stopped_at.is_some_and(is_old)
            && self.liveness.members.get(&slot).is_some_and(|it| is_old(it.last_heartbeat))
    }

    /// What the job has lost, if it has survived anything.
    pub fn summary(&self) -> Option<String> {
        self.survival.as_ref()?.summary()
    }

    /// The verdict that is yet to be acted on, and when to do so. The verdict on a follower awaits
    /// the end of a rank that was stuck, since that may be its cause.
    fn open_verdict(&self) -> Option<(Fault, Instant)> {
        let verdict = self.root_cause.verdict(self.timeouts.root_cause);
        match verdict.filter(|_| self.stopped_at.is_none())? {
            (Fault::Followed { .. }, _)
                if self.kills.values().any(|it| matches!(it, Fault::Stuck(_))) =>
            {
                None
            }
            (Fault::Raised(slot), at) if self.survival.is_some() => {
                // Its exit handlers may be saving. But the others wait, and must not time out.
                let timeout = self.liveness.members.get(&slot).and_then(|member| member.timeout);
                let wait = self.grace_period.min(timeout.unwrap_or(Duration::MAX));
                Some((Fault::Raised(slot), at + wait))
            }
            verdict => Some(verdict),
        }
    }

    /// Kills the ranks that have been silent for this share of their timeouts. That stops the job,
    /// unless it may survive. One that the others have evicted is left to come back, if it can. If
    /// they have not, they may lack its vote, and can go on only once it is dead.
    fn kill_silent(&mut self, now: Instant, share: f64) {
        let silent = self.liveness.silent(now, share);
        for &(slot, silence) in &silent {
            let why = Fault::Frozen { rank: self.rank_in(slot), silence };
            let Some(survival) = &self.survival else {
                self.root_cause.forget_followers();
                self.handle_fault(now, why);
                self.decisions.push(Decision::Kill(slot));
                continue;
            };
            let may_return = survival.is_open() && survival.respawns == 0;
            let is_spared = may_return && survival.is_gone(slot);
            if !is_spared && !self.kills.contains_key(&slot) {
                self.kills.insert(slot, why);
                self.decisions.push(Decision::KillIfFrozen(slot));
            }
        }
    }

    /// If `fault` is a follower's, and a loss lies behind it, gives that instead.
    fn loss_behind(&mut self, fault: Fault) -> Fault {
        let Fault::Followed { peer, rank, .. } = fault else { return fault };
        match self.survival.as_mut().and_then(|it| it.take_loss_of(peer)) {
            Some(loss) => Fault::Needed(loss.into(), rank),
            None if peer == rank => Fault::Reported {
                rank,
                reason: format!("rank {rank} lost contact with the job's voters"),
            },
            None => fault,
        }
    }

    /// Returns whether any rank was there to be told.
    fn announce(&mut self, slot: Rank, reason: String, has_failed: bool) -> bool {
        let incarnation = self.occupant(slot).and_then(|it| it.incarnation).filter(|_| has_failed);
        let (loss, before) =
            (Loss { rank: self.rank_in(slot), incarnation, reason }, self.decisions.len());
        let others = self.liveness.members.keys().filter(|&&other| other != slot);
        self.decisions.extend(others.map(|&other| Decision::Announce(other, loss.clone())));
        self.announced.push(loss);
        self.decisions.len() > before
    }
}
