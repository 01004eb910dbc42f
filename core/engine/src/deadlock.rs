//! Finding out why a call waits, and whether it always will.
//!
//! A probe goes to each peer that has not yet made the call that this rank waits in. Such a peer
//! either computes, which ends the trail, or waits in another call, and passes the probe on in the
//! same way. One that comes back has found a deadlock (Chandy, Misra and Haas, 1983).

use crate::diagnosis::{BREADTH, Diagnosis, Findings};
use crate::task::Task;
use crate::tasks::Tasks;
use crate::wire::{Activity, Body, Key, Message, Probe, ProbeReply};
use crate::{Frame, Rank};

/// The call in which the program waits.
#[derive(Clone, Copy)]
pub(crate) struct Blocked {
    pub id: u64,
    /// Whether the program has no other thread, which could make another call meanwhile.
    pub is_alone: bool,
}

#[derive(Default)]
pub(crate) struct DeadlockDetector {
    pub blocked: Option<Blocked>,
    probes_sent: u64,
}

impl DeadlockDetector {
    /// Asks why task `id` waits. This discards what an earlier probe has found.
    pub fn send_probe(&mut self, tasks: &mut Tasks, id: u64) {
        self.probes_sent += 1;
        let probe = Probe { origin: tasks.state.rank, serial: self.probes_sent };
        if let Some(task) = tasks.running.get_mut(&id) {
            let (serial, step) = (probe.serial, task.transfer.step);
            task.findings = Some(Box::new(Findings { serial, step, ..Findings::default() }));
            forward(tasks, id, probe);
        }
    }

    /// Tells the origin what this rank is doing, and sends the probe on if a call holds this rank up.
    pub fn on_probe(&self, tasks: &mut Tasks, frame: &Frame, probe: Probe) {
        let (Message { key, step, .. }, rank) = (&frame.message, tasks.state.rank);
        let mut early = tasks.state.early.get(key).into_iter().flatten();
        let is_unreached = early.any(|it| (it.from, it.message.step) == (frame.from, *step));
        let holder = tasks.state.holders.get(key).and_then(|id| tasks.running.get_key_value(id));
        let blocked = self.blocked.and_then(|blocked| tasks.running.get_key_value(&blocked.id));
        let awaited = |task: &Task| task.transfer.awaited().map(|it| it.0).take(BREADTH).collect();
        let (activity, obstacle) = match (holder, blocked) {
            (Some((&id, task)), _) => {
                // A header from a later view waits only for news that is on its way.
                let is_same_view = step.snapshot == task.transfer.step.snapshot;
                (Activity::InCall(awaited(task)), is_same_view.then_some(id))
            }
            (None, _) if !is_unreached => (Activity::InCall(Vec::new()), None),
            (None, Some((&id, task))) => {
                let is_alone = self.blocked.is_some_and(|blocked| blocked.is_alone);
                (Activity::Waiting(task.title(), awaited(task)), is_alone.then_some(id))
            }
            (None, None) => (Activity::Computing, None),
        };
        let is_telling = frame.from == probe.origin || !matches!(activity, Activity::InCall(_));
        if is_telling && probe.origin != rank && probe.origin < tasks.context.size() {
            let calls = tasks.state.outbox.meter.stats.calls;
            let reply = Body::ProbeReply(ProbeReply { serial: probe.serial, calls, activity });
            tasks.state.outbox.send(probe.origin, Message::about(Key::of_epoch(0), reply));
        }
        let Some(id) = obstacle.filter(|_| is_unreached) else { return };
        let findings = tasks.running.get_mut(&id).and_then(|task| task.findings.as_mut());
        match findings.filter(|findings| (rank, findings.serial) == (probe.origin, probe.serial)) {
            Some(findings) => findings.is_circular = true,
            None => forward(tasks, id, probe),
        }
    }
}

/// Sends a probe to each peer that task `id` waits for, unless it has done so before.
fn forward(tasks: &mut Tasks, id: u64, probe: Probe) {
    let Some(task) = tasks.running.get_mut(&id) else { return };
    if task.probes.insert(probe.origin, probe.serial) != Some(probe.serial) {
        for (peer, key) in task.transfer.awaited() {
            let message = Message { key, step: task.transfer.step, body: Body::Probe(probe) };
            tasks.state.outbox.send(peer, message);
        }
    }
}

pub(crate) fn on_probe_reply(tasks: &mut Tasks, rank: Rank, reply: ProbeReply) {
    let ProbeReply { serial, calls, activity } = reply;
    let mut all = tasks.running.values_mut().filter_map(|task| task.findings.as_mut());
    if let Some(findings) = all.find(|findings| findings.serial == serial) {
        let is_new = findings.replies.insert(rank, activity).is_none();
        findings.total_calls = findings.total_calls.wrapping_add(calls * u64::from(is_new));
    }
}

/// What the last probe has found so far; `None` if the task has ended.
pub(crate) fn diagnose(tasks: &Tasks, id: u64) -> Option<Diagnosis> {
    let task = tasks.running.get(&id)?;
    let peers = task.transfer.awaited().map(|(peer, _)| peer).collect();
    let findings = task.findings.as_deref().filter(|findings| findings.step == task.transfer.step);
    Some(Diagnosis::new(tasks.state.rank, task.title(), peers, findings))
}
