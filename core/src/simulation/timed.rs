//! A job in simulated time, whose ranks' programs run one at a time.
//!
//! The owner runs a rank's program until that waits. It then calls [`TimedJob::pause`], and asks
//! [`TimedJob::next_turn`] whose turn it is. Time passes only there, as messages arrive. Nothing
//! depends on the real clock, so the same seed gives the same run.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_engine::{Engine, Limits, RankContext};
use bluefog_links::{Doorbells, Links, Network, Sent};
use crossbeam_utils::atomic::AtomicCell;

use super::delays::{Conditions, Delays, duration};
use crate::{Communicator, Fault, Job, Pool, Rank, SetupError, View};

/// Those of the TCP link on a long path.
const LIMITS: Limits = Limits { inline: 64 << 10, chunk: 64 << 10, window: 128 << 20 };

/// Why a rank's program is to run now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Its pause is over, and so is the call that it waits for, if any.
    Ready,
    /// It waits, but so do all others, and no message is on its way.
    Stalled,
    /// It has died, and must only [end](TimedJob::end).
    Killed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Running,
    Paused,
    /// Its pause is over, but its call is not.
    Blocked,
    /// Its program has returned. It still answers its peers.
    Ended,
    Dead,
}

enum Event {
    Arrival(Sent),
    EndOfPause(Rank),
    Death(Rank),
    NewsOfDeath(Rank),
}

/// All ranks of a simulated job. Each program starts as if after a pause of no time.
pub struct TimedJob {
    jobs: Vec<Arc<Job>>,
    status: Vec<Status>,
    /// How many programs have yet to end or die.
    living: usize,
    network: Network,
    delays: Delays,
    latency: Duration,
    now: Arc<AtomicCell<Duration>>,
    /// By time, and then in the order in which they were planned.
    events: BTreeMap<(Duration, u64), Event>,
    planned: u64,
    turns: VecDeque<(Rank, Turn)>,
}

impl TimedJob {
    /// `deaths` has ranks, each with a time in seconds. If there are any, the job survives them.
    pub fn new(
        size: usize,
        conditions: Conditions,
        deaths: &[(Rank, f64)],
        seed: u64,
    ) -> Result<Self, SetupError> {
        let (network, pool, start) = (Network::unbounded(), Pool::default(), Instant::now());
        let now = Arc::new(AtomicCell::new(Duration::ZERO));
        let join = |rank| {
            let (now, link) = (now.clone(), Box::new(network.link(rank, LIMITS)));
            let context =
                RankContext::new(rank, View::first(size), pool.clone(), move || start + now.load());
            let doorbells = Arc::new(Box::<Doorbells>::default());
            let communicator = Communicator::without_thread(context, Links { link, doorbells })?;
            communicator.set_survival(!deaths.is_empty());
            Ok(Arc::new(Job::of(communicator)))
        };
        let mut job = Self {
            jobs: (0..size).map(join).collect::<Result<_, SetupError>>()?,
            status: vec![Status::Paused; size],
            living: size,
            network,
            delays: Delays::new(size, conditions, seed),
            latency: duration(conditions.latency),
            now,
            events: BTreeMap::new(),
            planned: 0,
            turns: VecDeque::new(),
        };
        (0..size).for_each(|rank| job.plan(Duration::ZERO, Event::EndOfPause(rank)));
        deaths.iter().for_each(|&(rank, time)| job.plan(duration(time), Event::Death(rank)));
        Ok(job)
    }

    /// By rank. A wait on one of them must have a [`Waiter`](crate::Waiter) that passes the turn.
    pub fn jobs(&self) -> &[Arc<Job>] {
        &self.jobs
    }

    /// The simulated time since the start.
    pub fn now(&self) -> Duration {
        self.now.load()
    }

    /// How many messages have been lost, and so sent again.
    pub fn messages_lost(&self) -> u64 {
        self.delays.lost
    }

    /// The rank whose turn it is gives that up, for at least this many seconds.
    pub fn pause(&mut self, rank: Rank, seconds: f64) {
        self.status[rank] = Status::Paused;
        self.plan(self.now() + duration(seconds), Event::EndOfPause(rank));
        self.work(rank);
    }

    /// The program of that rank has ended.
    pub fn end(&mut self, rank: Rank) {
        if self.status[rank] != Status::Dead {
            (self.status[rank], self.living) = (Status::Ended, self.living - 1);
            self.engine(rank, Engine::retire);
            self.work(rank);
        }
    }

    /// Lets time pass until some program can run. `None` once all have ended.
    pub fn next_turn(&mut self) -> Option<(Rank, Turn)> {
        while self.turns.is_empty() && self.living > 0 {
            if let Some(((time, _), event)) = self.events.pop_first() {
                self.now.store(time);
                self.handle(event);
            } else {
                let rank = self.status.iter().position(|&it| it == Status::Blocked)?;
                self.give_turn(rank, Turn::Stalled);
            }
        }
        self.turns.pop_front()
    }

    fn plan(&mut self, time: Duration, event: Event) {
        self.planned += 1;
        self.events.insert((time, self.planned), event);
    }

    fn engine<T>(&self, rank: Rank, action: impl FnOnce(&mut Engine) -> T) -> T {
        self.jobs[rank].communicator().driver.inspect(action)
    }

    fn give_turn(&mut self, rank: Rank, turn: Turn) {
        self.status[rank] = if turn == Turn::Killed { Status::Dead } else { Status::Running };
        self.turns.push_back((rank, turn));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival(sent) => {
                self.network.deliver_sent(sent);
                self.work(sent.to);
            }
            Event::EndOfPause(rank) if self.status[rank] == Status::Paused => {
                self.status[rank] = Status::Blocked;
                self.work(rank);
            }
            Event::Death(rank) if matches!(self.status[rank], Status::Paused | Status::Blocked) => {
                self.living -= 1;
                self.network.lose_from(rank);
                self.engine(rank, |engine| engine.fail(Fault::Absent { rank }));
                self.give_turn(rank, Turn::Killed);
                self.plan(self.now() + self.latency, Event::NewsOfDeath(rank));
            }
            Event::NewsOfDeath(dead) => {
                let reason = format!("rank {dead} was killed");
                for rank in 0..self.jobs.len() {
                    self.engine(rank, |engine| engine.lose(dead, &reason));
                    self.work(rank);
                }
            }
            Event::EndOfPause(_) | Event::Death(_) => {}
        }
    }

    /// Lets a rank's engine do all that it can, and plans the arrival of what it sends.
    fn work(&mut self, rank: Rank) {
        if self.status[rank] == Status::Dead {
            return;
        }
        let is_held_up = self.engine(rank, |engine| {
            while engine.progress() {}
            engine.is_held_up()
        });
        for sent in self.network.take_sent() {
            let arrival = self.delays.arrival(sent, self.now());
            self.plan(arrival, Event::Arrival(sent));
        }
        if self.status[rank] == Status::Blocked && !is_held_up {
            self.give_turn(rank, Turn::Ready);
        }
    }
}

impl Drop for TimedJob {
    /// A job that outlives its simulation gives errors, since nothing drives it.
    fn drop(&mut self) {
        for rank in 0..self.jobs.len() {
            self.engine(rank, |engine| engine.fail(Fault::Ended { rank }));
        }
    }
}
