//! A whole job in one thread, with messages delayed and reordered across edges by a seed.
//! Ranks can be killed, and each of the others then hears of that at a moment of its own.

use std::time::Instant;

use crate::{Pool, Rank, View};
use bluefog_engine::{Engine, Error, Handle, Limits, Operation, Outcome, RankContext};
use bluefog_links::Network;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Runs the real engine of every rank over simulated links. The same seed gives the same run.
pub struct Simulation {
    /// By rank. Use [`act`](Self::act) for anything that gives an engine work.
    pub engines: Vec<Engine>,
    /// The messages in flight.
    pub network: Network,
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

    /// The same with any limits for the links.
    pub fn with_limits(size: usize, seed: u64, limits: Limits) -> Self {
        let (network, pool) = (Network::default(), Pool::default());
        let engine = |rank| {
            let context = RankContext::new(rank, View::first(size), pool.clone(), Instant::now);
            Engine::new(context, Box::new(network.link(rank, limits)), None)
        };
        let engines = (0..size).map(engine).collect();
        let (rng, (awake, killed, untold)) = (SmallRng::seed_from_u64(seed), Default::default());
        Self { engines, network, rng, awake, is_awake: vec![false; size], killed, untold }
    }

    /// Starts an operation on one rank, then lets a random amount of time pass.
    pub fn start(&mut self, rank: Rank, operation: Operation) -> Handle {
        self.act(rank, |engine| engine.start(operation))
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

    /// Does something to a rank's engine, then lets a random amount of time pass.
    pub fn act<T>(&mut self, rank: Rank, action: impl FnOnce(&mut Engine) -> T) -> T {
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
