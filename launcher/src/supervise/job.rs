//! The life of a job's processes, as a state machine: it starts the ranks, carries out what the
//! [`Policy`] for lost ranks decides, and stops the job. It does no I/O and reads no clock.
//!
//! A `Rank` here numbers a wrapper's *slot*. The job gives a newcomer a rank of its own choice.
//!
//! A stop has three steps. The ranks hear of any death, then get a signal, and are killed once the
//! grace period is over.

use std::ops::Range;
use std::time::{Duration, Instant};
use std::{io, mem};

use bluefog_control::{Heartbeat, Loss, News, Notice, Rank};
use bluefog_membership::Terms;
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

use super::error::JobError;
use crate::losses::{Decision, Fault, Policy};
use crate::options::Options;
use crate::process::Exit;
use crate::protocol::{Order, Report};
use crate::timeouts::Timeouts;
use crate::words::listed;

/// How long mpirun gets to exit, once its wrappers have been released or it has begun to abort.
const MPIRUN_EXIT: Duration = Duration::from_secs(3);
/// How long bfrun waits for the last output of killed ranks.
const KILLED_OUTPUT: Duration = Duration::from_secs(1);
/// A signal that is repeated sooner than this is one signal, which a script has passed on as well.
const DUPLICATE_SIGNAL: Duration = Duration::from_millis(50);
/// The same for one that several hosts report.
const SHARED_SIGNAL: Duration = Duration::from_secs(2);

pub enum Event {
    WrapperConnected(Rank),
    Report(Rank, Report),
    WrapperDisconnected(Rank),
    /// The library in a rank has connected, from the process with this id.
    Attached(Rank, i32),
    Heartbeat(Rank, Heartbeat),
    Notice(Rank, Notice),
    News(Box<News>),
    /// The library in a rank has begun to wait for the others.
    Arrived(Rank),
    /// An agent has seen its wrapper's process end, which may never have connected.
    WrapperEnded(Rank),
    AgentConnected,
    /// bfrun has got a signal.
    Signal(i32),
    /// The agent on the host with these ranks has.
    HostSignalled(String, Range<Rank>, i32),
    /// bfrun itself cannot go on.
    Failed(JobError),
    MpirunEnded(Exit),
    /// The agent of the host with these ranks has ended, or is out of reach.
    HostLost(String, Range<Rank>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// For the rank's wrapper.
    Order(Rank, Order),
    /// For the library in the rank.
    Announce(Rank, Loss),
    /// Have the wrapper run its program again.
    Respawn(Rank),
    /// For the user.
    Notice(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Wrapper {
    Expected,
    Running,
    /// Its rank has ended, but descendants and output may remain.
    CleaningUp,
    CleanedUp,
    Released,
}

/// When each timer fires, if it is set.
#[derive(Default)]
struct Timers {
    terminate: Option<Instant>,
    /// Tell the user which ranks the stop is waiting for.
    remind: Option<Instant>,
    kill: Option<Instant>,
    /// Stop waiting for wrappers and mpirun.
    give_up: Option<Instant>,
}

/// Call `handle` for each event, and `poll` after it and at `poll_deadline`, until `is_over`.
pub struct Job<'a> {
    options: &'a Options,
    timeouts: Timeouts,
    uses_mpirun: bool,
    /// The last signal that was passed on to the ranks: when, and whether a host had reported it.
    passed_on: Option<(i32, Instant, bool)>,
    wrappers: Vec<Wrapper>,
    timers: Timers,
    actions: Vec<Action>,
    /// Why the job is stopping, unless the policy has a fault.
    error: Option<JobError>,
    pub policy: Policy,
    pub signalled_at: Option<Instant>,
}

impl<'a> Job<'a> {
    pub fn new(
        ranks: usize,
        options: &'a Options,
        terms: Option<Terms>,
        timeouts: Timeouts,
        uses_mpirun: bool,
    ) -> Self {
        Self {
            options,
            timeouts,
            uses_mpirun,
            passed_on: None,
            wrappers: vec![Wrapper::Expected; ranks],
            timers: Timers::default(),
            actions: Vec::new(),
            error: None,
            policy: Policy::new(ranks, options, terms, timeouts),
            signalled_at: None,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match event {
            Event::WrapperConnected(rank) if self.policy.stopped_at.is_none() => {
                self.wrappers[rank] = Wrapper::Running;
                self.order([rank], Order::Start);
            }
            Event::Report(rank, report) => self.handle_report(now, rank, report),
            Event::WrapperDisconnected(rank) => {
                if self.wrappers[rank] == Wrapper::Running {
                    self.policy.handle_killed_wrapper(now, rank);
                }
                self.policy.take_respawn(rank);
                if matches!(self.wrappers[rank], Wrapper::Running | Wrapper::CleaningUp) {
                    self.wrappers[rank] = Wrapper::CleanedUp;
                }
            }
            Event::Attached(rank, pid) if self.wrappers[rank] == Wrapper::Running => {
                self.order([rank], Order::Attached(pid));
                self.policy.handle_attach(now, rank);
            }
            Event::WrapperEnded(rank) if self.wrappers[rank] == Wrapper::Expected => {
                self.policy.handle_fault(now, Fault::WrapperKilled(rank));
            }
            Event::Arrived(rank) => self.policy.handle_arrival(rank),
            Event::Heartbeat(rank, heartbeat) => self.policy.handle_heartbeat(now, rank, heartbeat),
            Event::Notice(rank, notice) => self.policy.handle_notice(now, rank, notice),
            Event::News(news) => self.policy.handle_news(now, *news),
            Event::Signal(signal @ (SIGUSR1 | SIGUSR2)) => self.pass_on(now, signal, false),
            Event::HostSignalled(.., signal @ (SIGUSR1 | SIGUSR2)) => {
                self.pass_on(now, signal, true)
            }
            Event::Signal(signal) => self.handle_signal(now, signal),
            // That is the notice that a spot machine gives, and concerns only its own ranks.
            Event::HostSignalled(_, ranks, SIGTERM)
                if self.policy.goes_on_without(ranks.clone()) =>
            {
                self.order(
                    self.running().into_iter().filter(|it| ranks.contains(it)),
                    Order::Signal(SIGTERM),
                );
            }
            Event::HostSignalled(host, _, signal) => {
                self.stop(now, JobError::HostSignalled { host, signal })
            }
            Event::Failed(error) => self.stop(now, error),
            Event::MpirunEnded(exit) => {
                if exit != Exit::SUCCESS || !self.all_are(Wrapper::Released) {
                    self.stop(now, JobError::Mpirun(None));
                }
                if let Some(JobError::Mpirun(its_exit)) = &mut self.error {
                    *its_exit = Some(exit);
                }
                self.give_up_by(now);
            }
            Event::HostLost(host, ranks) if !self.all_are(Wrapper::Released) => {
                self.policy.handle_lost_host(now, host, ranks.clone());
                if self.policy.stopped_at.is_none() {
                    self.wrappers[ranks].fill(Wrapper::Released);
                }
            }
            // The first three come too late: the job is stopping or over, or the rank has ended.
            Event::WrapperConnected(_) | Event::HostLost(..) | Event::Attached(..) => {}
            Event::WrapperEnded(_) | Event::AgentConnected => {}
        }
    }

    pub fn poll(&mut self, now: Instant) -> Vec<Action> {
        self.policy.poll(now);
        self.apply_decisions(now);
        if self.policy.is_healthy() {
            self.release(now);
        }
        self.advance_stop(now);
        mem::take(&mut self.actions)
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let Timers { terminate, remind, kill, give_up } = self.timers;
        [self.policy.poll_deadline(), terminate, remind, kill, give_up].into_iter().flatten().min()
    }

    pub fn is_over(&self, now: Instant) -> bool {
        let is_busy = |rank: Rank| {
            matches!(self.wrappers[rank], Wrapper::Running | Wrapper::CleaningUp)
                && !self.policy.is_cut_off(now, rank)
        };
        // A job that succeeds, or that mpirun ends, is over only when it gives up.
        let goes_on =
            self.policy.fault.is_none() && matches!(self.error, None | Some(JobError::Mpirun(_)));
        self.timers.give_up.is_some_and(|at| now >= at)
            || !(goes_on || (0..self.wrappers.len()).any(is_busy))
    }

    /// The ranks that have started, and whose end no wrapper has reported.
    fn running(&self) -> Vec<Rank> {
        (0..self.wrappers.len()).filter(|&rank| self.wrappers[rank] == Wrapper::Running).collect()
    }

    /// The ranks whose output may be incomplete.
    pub fn unfinished(&self) -> Vec<Rank> {
        let is_finished =
            |rank: Rank| matches!(self.wrappers[rank], Wrapper::CleanedUp | Wrapper::Released);
        (0..self.wrappers.len()).filter(|&rank| !is_finished(rank)).collect()
    }

    pub fn into_outcome(self) -> Result<(), JobError> {
        self.policy.fault.map(JobError::Fault).or(self.error).map_or(Ok(()), Err)
    }

    fn handle_report(&mut self, now: Instant, rank: Rank, report: Report) {
        if self.wrappers[rank] == Wrapper::Released {
            return; // Its host has been given up.
        }
        self.wrappers[rank] = Wrapper::CleaningUp;
        match report {
            Report::Ended(exit) => self.policy.handle_exit(now, rank, exit),
            Report::NotStarted(errno) => {
                let program = self.options.command[0].clone();
                let source = io::Error::from_raw_os_error(errno);
                self.stop(now, JobError::CannotRun { rank, program, source });
            }
            Report::Aborted => {
                self.stop(now, JobError::Mpirun(None));
                self.give_up_by(now + MPIRUN_EXIT + KILLED_OUTPUT);
            }
            Report::CleanedUp if self.policy.take_respawn(rank) => {
                self.wrappers[rank] = Wrapper::Running;
                self.actions.push(Action::Respawn(rank));
            }
            Report::CleanedUp => self.wrappers[rank] = Wrapper::CleanedUp,
            Report::Suspended => unreachable!("the connections take this"),
        }
    }

    /// Slurm sends a warning to bfrun, to some hosts or to all, and every rank should get it once.
    fn pass_on(&mut self, now: Instant, signal: i32, is_reported: bool) {
        let is_echo = self.passed_on.is_some_and(|(earlier, at, was_reported)| {
            earlier == signal && now < at + SHARED_SIGNAL && (is_reported || was_reported)
        });
        if !is_echo {
            self.passed_on = Some((signal, now, is_reported));
            self.order(self.running(), Order::Signal(signal));
        }
    }

    fn handle_signal(&mut self, now: Instant, signal: i32) {
        let is_urgent = match self.signalled_at {
            // A terminal that closes sends SIGHUP, and so does its shell.
            Some(first) => now >= first + DUPLICATE_SIGNAL && signal != SIGHUP,
            None => signal == SIGINT && self.policy.stopped_at.is_some(),
        };
        self.signalled_at.get_or_insert(now);
        self.stop(now, JobError::Signalled(signal));
        self.timers.terminate.iter_mut().for_each(|at| *at = now);
        self.timers.kill.iter_mut().filter(|_| is_urgent).for_each(|at| *at = now);
        self.give_up_by(self.timers.kill.unwrap_or(now) + KILLED_OUTPUT);
    }

    /// Stops the job for a reason other than a rank's fault. The first reason stands.
    fn stop(&mut self, now: Instant, error: JobError) {
        if self.policy.stopped_at.is_none() {
            self.policy.stop(now, None, !matches!(error, JobError::Signalled(_)));
            self.error = Some(error);
            self.apply_decisions(now);
        }
    }

    fn apply_decisions(&mut self, now: Instant) {
        for decision in mem::take(&mut self.policy.decisions) {
            match decision {
                Decision::Kill(rank) => self.order([rank], Order::Kill),
                Decision::KillIfFrozen(rank) => self.order([rank], Order::KillIfFrozen),
                Decision::Announce(rank, loss) => self.actions.push(Action::Announce(rank, loss)),
                Decision::GoOn(notice) => self.actions.push(Action::Notice(notice)),
                Decision::Stop { is_announced } => {
                    let signal_at = if is_announced { now + self.timeouts.raise } else { now };
                    self.timers.terminate = Some(signal_at);
                    self.timers.remind = Some(signal_at + self.timeouts.reminder);
                    self.timers.kill = Some(signal_at + self.options.grace_period);
                }
            }
        }
    }

    /// Takes the steps of a stop that are due.
    fn advance_stop(&mut self, now: Instant) {
        if self.timers.terminate.take_if(|at| now >= *at).is_some() {
            // A signal would only cut short the exit handlers of a rank that has raised.
            let mut ranks = self.running();
            ranks.retain(|&rank| !self.policy.is_exiting(rank));
            let is_ctrl_c = matches!(self.error, Some(JobError::Signalled(SIGINT)));
            self.order(ranks.clone(), Order::Signal(if is_ctrl_c { SIGINT } else { SIGTERM }));
            self.order(ranks, Order::Signal(SIGCONT)); // A suspended rank would see no signal.
        }
        if self.timers.kill.take_if(|at| now >= *at).is_some() {
            let grace = self.options.grace_period;
            if self.policy.stopped_at.is_some_and(|at| now >= at + grace)
                && let Some(ranks) = self.awaited(now)
            {
                let text = format!("killing {ranks} after {} s (--grace-period)", grace.as_secs());
                self.actions.push(Action::Notice(text));
            }
            self.running().into_iter().for_each(|rank| self.policy.handle_kill(rank));
            self.order(self.running(), Order::Kill);
            if self.policy.has_lost_contact() {
                self.give_up_by(now + KILLED_OUTPUT);
            }
        }
        if self.timers.remind.take_if(|at| now >= *at).is_some()
            && let Some((kill_at, ranks)) = self.timers.kill.zip(self.awaited(now))
        {
            let seconds = (kill_at - now).as_secs_f32();
            self.actions.push(Action::Notice(format!(
                "waiting up to {seconds:.0} s more for {ranks} to exit; Ctrl-C ends the wait"
            )));
        }
    }

    /// The ranks that still run and can be reached, in words.
    fn awaited(&self, now: Instant) -> Option<String> {
        let mut ranks = self.running();
        ranks.retain(|&rank| !self.policy.is_cut_off(now, rank));
        ranks.iter_mut().for_each(|slot| *slot = self.policy.rank_in(*slot));
        let plural = if ranks.len() > 1 { "s" } else { "" };
        (!ranks.is_empty()).then(|| format!("rank{plural} {}", listed(&ranks, ", ")))
    }

    /// Lets the wrappers of the ranks that have ended go. An mpirun then sees who skipped
    /// `MPI_Finalize`.
    fn release(&mut self, now: Instant) {
        for (rank, wrapper) in self.wrappers.iter_mut().enumerate() {
            if *wrapper == Wrapper::CleanedUp {
                *wrapper = Wrapper::Released;
                self.actions.push(Action::Order(rank, Order::Release));
            }
        }
        let is_done =
            |slot: Rank| self.wrappers[slot] == Wrapper::Released || self.policy.is_discarded(slot);
        if (0..self.wrappers.len()).all(is_done) {
            self.policy.handle_end();
            // A rank that the job has done without may be behind a cut link.
            let wait = match self.all_are(Wrapper::Released) {
                true => MPIRUN_EXIT * u32::from(self.uses_mpirun),
                false => self.timeouts.confirmation,
            };
            self.give_up_by(now + wait);
        }
    }

    fn order(&mut self, ranks: impl IntoIterator<Item = Rank>, order: Order) {
        self.actions.extend(ranks.into_iter().map(|rank| Action::Order(rank, order.clone())));
    }

    fn all_are(&self, state: Wrapper) -> bool {
        self.wrappers.iter().all(|&it| it == state)
    }

    fn give_up_by(&mut self, time: Instant) {
        self.timers.give_up = Some(self.timers.give_up.map_or(time, |at| at.min(time)));
    }
}

#[cfg(test)]
mod tests;
