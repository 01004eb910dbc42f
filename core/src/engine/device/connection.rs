//! The messages about NCCL that belong to no running call.

use std::time::Instant;

use crate::Fault;
use crate::engine::{Desk, Engine};
use crate::gpu::Stage;
use crate::link::Frame;
use crate::wire::{Body, Key, Message, Via};

impl Desk {
    /// Strikes the ticket from a claim that this rank has yet to reach. Otherwise our own claim, or
    /// a refusal, is on its way to the peer, and is the answer.
    pub(in crate::engine) fn revoke(&mut self, request: &Frame) {
        let Message { key, step, .. } = request.message;
        for frame in self.early.get_mut(&key).into_iter().flatten() {
            if let Body::Claim(claim) = &mut frame.message.body
                && (frame.from, frame.message.step) == (request.from, step)
            {
                claim.via = Via::Staging;
                self.outbox.send(request.from, Message { key, step, body: Body::Revoked });
            }
        }
    }
}

impl Engine {
    /// Whether a GPU is still working for this rank, or for its peers.
    pub fn uses_gpus(&self) -> bool {
        self.place.gpus.connection.stage() == Stage::Joining
            || self.tasks.values().any(|task| task.uses_gpu())
    }

    /// The same, but not counting calls that only wait for a peer.
    pub fn keeps_gpus_busy(&self) -> bool {
        self.tasks.values().any(|task| task.keeps_gpu_busy())
    }

    /// Takes part if a peer has begun a new communicator, although this rank may have no call.
    pub(in crate::engine) fn follow_into_nccl(&mut self) {
        let Some(reconnect) = self.place.reconnect.get() else { return };
        let key = Key::of_connection(self.place.gpus.connection.attempt());
        if self.desk.early.contains_key(&key)
            && let Some(operation) = reconnect()
        {
            self.start(operation);
        }
    }

    /// Tells all ranks of this one's failures, and keeps the time. Returns whether it sent anything.
    pub(in crate::engine) fn tend_nccl(&mut self) -> bool {
        let connection = &self.place.gpus.connection;
        if !self.desk.turns.is_empty() {
            let now = Instant::now();
            connection.tend(now);
            self.desk.turns.tend(now);
        }
        let failures = connection.take_unannounced();
        for (attempt, fault) in &failures {
            let body = Body::NcclFailure(fault.clone());
            self.tell_all(&Message::about(Key::of_connection(*attempt), body));
        }
        !failures.is_empty()
    }

    pub(in crate::engine) fn hear_nccl_failure(&mut self, attempt: u64, fault: Fault) {
        self.place.gpus.connection.hear_failure(attempt, &fault);
        let key = Key::of_connection(attempt);
        self.desk.early.remove(&key);
        if let Some(&id) = self.desk.holders.get(&key) {
            self.with_task(id, |task, desk| task.abandon(desk, fault));
        }
        self.follow_into_nccl();
    }

    /// NCCL would wait for ever for a peer whose link has failed.
    pub(in crate::engine) fn lose_nccl(&mut self, fault: &Fault) {
        let connection = &self.place.gpus.connection;
        let is_news = matches!(fault, Fault::Link { .. });
        if is_news && matches!(connection.stage(), Stage::Joining | Stage::Ready) {
            connection.fail(connection.attempt(), fault);
        }
    }
}
