//! The watchdog of a long wait: it probes for the cause, logs that, and at last gives up.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use bluefog_engine::{Engine, Handle, LAST_EPOCH};
use bluefog_membership::ViewNumber;

/// When a wait first looks for a deadlock, and first says whom it waits for.
const FIRST_PROBE: Duration = Duration::from_secs(1);
const FIRST_REPORT: Duration = Duration::from_secs(60);
/// How long the ranks get to answer a probe.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
/// A longer gap between two looks means that this process was suspended, and does not count.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The program that waits. It is consulted about 20 times a second, on the waiting thread.
pub trait Waiter {
    /// What ends the wait early.
    type Interruption;

    /// An error ends the wait. Otherwise this gives whether no other thread could make a call
    /// meanwhile, without which a deadlock is never certain.
    fn check(&mut self) -> Result<bool, Self::Interruption>;

    /// Where in the program it waits, as in "train.py:12".
    fn location(&mut self) -> Result<Option<String>, Self::Interruption> {
        Ok(None)
    }

    /// In a [`TimedJob`](crate::simulation::TimedJob), lets the other ranks run until this one's
    /// next turn. Returns whether that turn has come only because no rank can go on.
    fn pass_turn(&mut self) -> Result<bool, Self::Interruption> {
        Ok(true)
    }
}

/// Waits for as long as it may.
pub(super) struct Uninterrupted;

impl Waiter for Uninterrupted {
    type Interruption = Infallible;

    fn check(&mut self) -> Result<bool, Infallible> {
        Ok(false)
    }
}

/// One wait, from its first tick on.
pub(super) struct Watchdog {
    limit: Duration,
    last_look: Instant,
    waited: Duration,
    next_report: Duration,
    /// How long it had waited at the last probe.
    probed: Duration,
    was_deadlock: bool,
    view: ViewNumber,
    /// At the last report.
    total_calls: Option<u64>,
}

impl Watchdog {
    pub fn new(limit: Duration, view: ViewNumber) -> Self {
        let (waited, probed, was_deadlock, total_calls) = Default::default();
        let (last_look, next_report) = (Instant::now(), FIRST_REPORT.min(limit / 2));
        Self { limit, last_look, waited, next_report, probed, was_deadlock, view, total_calls }
    }

    /// Returns a line to log, if one is due.
    pub fn look(&mut self, engine: &mut Engine, handle: &Handle) -> Option<String> {
        let view = engine.view().number();
        if view != self.view {
            // It may have been the lost rank that it waited for.
            *self = Self::new(self.limit, view);
        }
        let now = Instant::now();
        self.waited += (now - std::mem::replace(&mut self.last_look, now)).min(LONGEST_GAP);
        let probe_time = self.next_report - REPLY_TIMEOUT.min(self.limit / 4);
        // A probe discards the findings of the last, so none may begin while replies are due.
        let times = [FIRST_PROBE.min(probe_time), probe_time];
        if times.iter().any(|&time| self.probed < time && time <= self.waited) {
            self.probed = self.waited;
            engine.send_probe(handle);
            return None;
        }
        let diagnosis = engine.diagnose(handle)?;
        let (call, awaited) = (&diagnosis.call, &diagnosis.awaited);
        // One more tick lets the replies come that explain a deadlock.
        let had_found = std::mem::replace(&mut self.was_deadlock, diagnosis.is_deadlock);
        let how = match self.next_report {
            _ if had_found && diagnosis.is_deadlock => "is in a deadlock, as it waits".into(),
            time if self.waited < time => return None,
            // Others may work for as long as they like.
            _ if engine.waits_for_workers() && self.total_calls != Some(diagnosis.total_calls) => {
                *self = Self::new(self.limit, view);
                self.total_calls = Some(diagnosis.total_calls);
                return None;
            }
            // And one may go on by itself, as when it evaluates the final model.
            time if engine.epoch() == LAST_EPOCH => {
                self.next_report = time.saturating_mul(2);
                return Some(format!("has ended, and has waited {time:?} for {awaited}"));
            }
            time if time >= self.limit => format!("has reached BLUEFOG_TIMEOUT, waiting {time:?}"),
            time => {
                self.next_report = time.saturating_mul(2).min(self.limit);
                return Some(format!("has waited {time:?} in {call} for {awaited}"));
            }
        };
        engine.give_up(handle, diagnosis.into_fault(&how));
        None
    }
}
