//! A whole job in one thread, with messages delayed and reordered across edges by a seed.
//! Ranks can be killed, and each of the others then hears of that at a moment of its own.

use std::sync::Arc;
use std::time::Instant;

use bluefog_engine::{Diagnosis, Engine, Error, Handle, Limits, Operation, Outcome, RankContext};
use bluefog_links::Network;
pub use bluefog_links::Traffic;
use bluefog_membership::{Rank, View};
use bluefog_tensor::Pool;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Runs the real engine of every rank over simulated links. The same seed gives the same run.
pub struct Simulation {
    engines: Vec<Engine>,
    network: Network,
    rng: SmallRng,
    /// Ranks that may have something to do.
    awake: Vec<Rank>,
    is_awake: Vec<bool>,
    /// In the order of their deaths.
    killed: Vec<Rank>,
    /// One entry for each rank and death of which it has yet to hear.
    untold: Vec<Rank>,
}

impl Simulation {
    /// The size of a chunk. It is tiny, so that short tensors meet every boundary.
    pub const CHUNK: usize = 64;

    /// A job of `size` ranks.
    pub fn new(size: usize, seed: u64) -> Self {
        Self::with_chunk(size, seed, Self::CHUNK)
    }

    /// The same with another chunk size, which is rounded up to a multiple of 32 bytes.
    pub fn with_chunk(size: usize, seed: u64, chunk: usize) -> Self {
        let chunk = chunk.max(1).next_multiple_of(32);
        Self::with_limits(size, seed, Limits { inline: chunk / 2, chunk, window: 3 * chunk })
    }

    fn with_limits(size: usize, seed: u64, limits: Limits) -> Self {
        let (network, pool) = (Network::default(), Pool::default());
        let engine = |rank| {
            let context = RankContext::new(rank, size, pool.clone(), Instant::now);
            Engine::new(context, Box::new(network.link(rank, limits)), None)
        };
        let engines = (0..size).map(engine).collect();
        Self {
            engines,
            network,
            rng: SmallRng::seed_from_u64(seed),
            awake: Vec::new(),
            is_awake: vec![false; size],
            killed: Vec::new(),
            untold: Vec::new(),
        }
    }

    /// Starts an operation on one rank, then lets a random amount of time pass.
    pub fn start(&mut self, rank: Rank, operation: Operation) -> Handle {
        self.act(rank, |engine| engine.start(operation))
    }

    /// As [`Communicator::abandon`](crate::Communicator::abandon).
    pub fn abandon(&mut self, rank: Rank, handle: &Handle) {
        self.act(rank, |engine| engine.abandon(handle));
    }

    /// As [`Communicator::next_epoch`](crate::Communicator::next_epoch).
    pub fn next_epoch(&mut self, rank: Rank) {
        self.act(rank, |engine| engine.begin_epoch(engine.epoch() + 1));
    }

    /// As [`Communicator::abort`](crate::Communicator::abort), but without waiting.
    pub fn abort(&mut self, rank: Rank, reason: &str) {
        self.act(rank, |engine| engine.abort(reason, ""));
    }

    /// As [`Communicator::resume`](crate::Communicator::resume), after whatever aborts there are.
    pub fn resume(&mut self, rank: Rank) {
        self.act(rank, Engine::resume);
    }

    /// As [`Communicator::set_survival`](crate::Communicator::set_survival), on all ranks.
    pub fn set_survival(&mut self, survives: bool) {
        self.engines.iter_mut().for_each(|engine| engine.set_survival(survives));
    }

    /// Stops a rank for good. What it has sent may or may not arrive.
    pub fn kill(&mut self, rank: Rank) {
        if self.rng.random() {
            self.network.lose_from(rank);
        }
        self.killed.push(rank);
        self.untold.extend(0..self.engines.len());
    }

    /// As [`Communicator::view`](crate::Communicator::view).
    pub fn view(&self, rank: Rank) -> Arc<View> {
        self.engines[rank].view()
    }

    /// Says that the rank's program, which has one thread, waits for this call.
    pub fn block(&mut self, rank: Rank, handle: &Handle) {
        self.engines[rank].set_blocked(Some((handle, true)));
    }

    /// Has the rank ask why a call waits, as a long wait does.
    pub fn send_probe(&mut self, rank: Rank, handle: &Handle) {
        self.act(rank, |engine| engine.send_probe(handle));
    }

    /// What it has found so far; `None` if the call has ended.
    pub fn diagnose(&self, rank: Rank, handle: &Handle) -> Option<Diagnosis> {
        self.engines[rank].diagnose(handle)
    }

    fn act<T>(&mut self, rank: Rank, action: impl FnOnce(&mut Engine) -> T) -> T {
        let result = action(&mut self.engines[rank]);
        self.wake(rank);
        let scale = self.rng.random_range(0..7);
        for _ in 0..self.rng.random_range(0..1 << scale) {
            self.step();
        }
        result
    }

    /// Runs until nothing more can happen.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Runs until the operation has ended. `None` means that it never would.
    pub fn wait(&mut self, handle: Handle) -> Option<Result<Outcome, Error>> {
        while !handle.is_done() && self.step() {}
        handle.into_result().ok()
    }

    /// What has been sent so far.
    pub fn traffic(&self) -> Traffic {
        self.network.traffic()
    }

    /// How many calls and messages the living ranks still hold, in all.
    pub fn backlog(&self) -> usize {
        let living = self.engines.iter().enumerate().filter(|it| !self.killed.contains(&it.0));
        living.map(|(_, engine)| engine.backlog()).sum()
    }

    fn wake(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.is_awake[rank], true) {
            self.awake.push(rank);
        }
    }

    /// Tells some rank of the next death, if any has yet to hear of one.
    fn tell(&mut self) -> bool {
        if self.untold.is_empty() {
            return false;
        }
        let rank = self.untold.swap_remove(self.rng.random_range(0..self.untold.len()));
        if !self.killed.contains(&rank) {
            let dead = self.killed[self.engines[rank].view().lost().len()];
            self.engines[rank].lose(dead, &format!("rank {dead} was killed"));
            self.wake(rank);
        }
        true
    }

    /// Delivers one message or announcement, or lets one rank work. Returns false if none of that
    /// is possible.
    pub fn step(&mut self) -> bool {
        if !self.untold.is_empty() && self.rng.random_ratio(1, 16) {
            return self.tell();
        }
        if (self.awake.is_empty() || self.rng.random())
            && let Some(receiver) = self.network.deliver(&mut self.rng)
        {
            self.wake(receiver);
            return true;
        }
        if self.awake.is_empty() {
            return self.tell();
        }
        let index = self.rng.random_range(0..self.awake.len());
        let rank = self.awake[index];
        if self.killed.contains(&rank) || !self.engines[rank].progress() {
            self.is_awake[self.awake.swap_remove(index)] = false;
        }
        for sender in self.network.take_unblocked() {
            self.wake(sender);
        }
        true
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod poll_interval;
