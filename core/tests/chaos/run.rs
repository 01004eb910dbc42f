//! One seeded run: every rank plays the same program, as far as its data lasts.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bluefog_core::ops::Window;
use bluefog_core::simulation::Simulation;
use bluefog_core::{Cause, Error, Fault, Handle, Machines, Outcome, Rank, View};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::calls::{Call, Kind, Ranks, Standpoint, contributors, gathered, marked};
use crate::seeds::Tally;

/// What the runs must have met, apart from a kill in each kind of call.
pub const EVENTS: [&str; 9] = [
    "256 ranks",
    "two kills at once",
    "kill of rank 0",
    "kill that ends the job",
    "drain with no call",
    "drain with a call in flight",
    "mix cut in mid-transfer",
    "collective that kept a dead rank's part",
    "broadcast without its root",
];

/// A place in the program: the epoch, and the call's index there.
type Place = (usize, usize);

/// A rank, and the ranks in its result unless the call has failed.
type Got = (Rank, Option<Vec<Rank>>);

struct Started {
    place: Place,
    handle: Handle,
    sources: Vec<Rank>,
}

struct Run {
    sim: Simulation,
    rng: SmallRng,
    size: usize,
    survives: bool,
    first_view: Arc<View>,
    machines: Arc<Machines>,
    windows: Vec<Window>,
    /// Each epoch ends in a drain.
    program: Vec<Vec<Call>>,
    /// For each epoch and rank, how many calls it makes before that.
    stamina: Vec<Vec<usize>>,
    /// For each rank, the calls to come, and those that it has yet to wait for.
    ahead: Vec<VecDeque<Place>>,
    started: Vec<VecDeque<Started>>,
    killed: Ranks,
    /// What each rank has got from each collective.
    results: HashMap<Place, Vec<Got>>,
    tally: Tally,
}

fn draw_epoch(rng: &mut SmallRng, size: usize, epoch: usize, is_long: bool) -> Vec<Call> {
    let mut calls = Vec::new();
    for index in 0..rng.random_range(0..if size > 32 { 3 } else { 7 }) {
        let kind = *Kind::ALL[..12].choose(rng).unwrap();
        let name = rng.random_bool(0.3).then(|| format!("{epoch}.{}", index % 2));
        // A long collective takes its path for large tensors.
        let repeats =
            if is_long && rng.random() { 8200 / size + 1 } else { rng.random_range(1..6) };
        let (number, in_place) = (rng.random_range(0..size), rng.random());
        calls.push(Call { kind, name, number, repeats, in_place });
        if kind == Kind::Lock {
            calls.push(Call { kind: Kind::Unlock, ..calls[calls.len() - 1].clone() });
        }
    }
    calls.push(Call { kind: Kind::Drain, name: None, number: 0, repeats: 0, in_place: false });
    calls
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let size: usize = match seed % 300 {
            299 => 256,
            rest if rest % 30 == 29 => rng.random_range(17..65),
            _ => rng.random_range(2..10),
        };
        let is_long = size <= 32 && rng.random_ratio(1, 3);
        let chunk = if is_long { 8192 } else { Simulation::CHUNK * size.div_ceil(8) };
        let (mut sim, survives) = (Simulation::with_chunk(size, seed, chunk), rng.random_bool(0.8));
        sim.set_survival(survives);
        let window = |rank| Window::new("w", marked(rank, size, 3), vec![(rank + size - 1) % size]);
        let windows: Vec<_> = (0..size).map(window).collect();
        windows.iter().enumerate().for_each(|(rank, it)| drop(sim.start(rank, it.create(false))));
        sim.settle();
        let program: Vec<_> =
            (0..2).map(|epoch| draw_epoch(&mut rng, size, epoch, is_long)).collect();
        let mut stamina = Vec::new();
        for calls in &program {
            let (all, share) = (calls.len() - 1, *[0.0, 0.2, 0.8].choose(&mut rng).unwrap());
            let draw =
                |_| match if rng.random_bool(share) { rng.random_range(0..=all) } else { all } {
                    count if calls[count].kind == Kind::Unlock => count + 1,
                    count => count,
                };
            stamina.push((0..size).map(draw).collect::<Vec<_>>());
        }
        let places = |rank: Rank| {
            let of_epoch = |epoch: usize| {
                let indices = (0..stamina[epoch][rank]).chain([program[epoch].len() - 1]);
                indices.map(move |index| (epoch, index))
            };
            (0..program.len()).flat_map(of_epoch).collect()
        };
        let per_machine = rng.random_range(1..4);
        let labels: Vec<_> = (0..size).map(|rank| rank / per_machine).collect();
        Self {
            ahead: (0..size).map(places).collect(),
            started: (0..size).map(|_| VecDeque::new()).collect(),
            machines: Arc::new(Machines::new(&labels)),
            first_view: sim.engines[0].view(),
            killed: Ranks::new(),
            results: HashMap::new(),
            tally: Tally::new(),
            sim,
            rng,
            size,
            survives,
            windows,
            program,
            stamina,
        }
    }

    fn call(&self, (epoch, index): Place) -> &Call {
        &self.program[epoch][index]
    }

    fn count(&mut self, event: &str, has_happened: bool) {
        if has_happened {
            *self.tally.entry(event.into()).or_default() += 1;
        }
    }

    /// Lets the rank's program take a step. Returns false if it waits, or has ended.
    fn play(&mut self, rank: Rank) -> bool {
        if let Some(index) = self.started[rank].iter().position(|it| it.handle.is_done()) {
            let Started { place, handle, sources } = self.started[rank].remove(index).unwrap();
            self.check(rank, place, &sources, handle.into_result().ok().unwrap());
            return true;
        }
        let Some(&place) = self.ahead[rank].front() else { return false };
        let is_blocking = |it: &Started| self.call(it.place).is_blocking_on(rank);
        if self.started[rank].len() > 1 || self.started[rank].iter().any(is_blocking) {
            return false;
        }
        self.ahead[rank].pop_front();
        let call = self.call(place).clone();
        let view =
            if self.survives { self.sim.engines[rank].view() } else { self.first_view.clone() };
        let (machines, window) = (&self.machines, self.windows.get(rank));
        let at = Standpoint { rank, size: self.size, view, machines, window };
        let sources = call.weights(&at).sources.iter().map(|edge| edge.0).collect();
        let handle = self.sim.start(rank, call.operation(&at));
        if call.is_blocking_on(rank) {
            self.sim.engines[rank].set_blocked(Some((&handle, true)));
        }
        let is_drain = call.kind == Kind::Drain;
        self.count(
            "drain with no call",
            is_drain && place.1 > 0 && self.stamina[place.0][rank] == 0,
        );
        let is_busy = self.started[rank].iter().any(|it| !it.handle.is_done());
        self.count("drain with a call in flight", is_drain && is_busy);
        self.started[rank].push_back(Started { place, handle, sources });
        true
    }

    fn kill(&mut self) {
        let living: Vec<_> = (0..self.size).filter(|rank| !self.killed.contains(rank)).collect();
        let Some(&rank) = living.choose(&mut self.rng).filter(|_| living.len() > 1) else { return };
        for started in std::mem::take(&mut self.started[rank]) {
            self.count(
                &format!("kill in {:?}", self.call(started.place).kind),
                !started.handle.is_done(),
            );
        }
        self.count("kill of rank 0", rank == 0);
        self.ahead[rank].clear();
        self.killed.insert(rank);
        self.sim.kill(rank);
    }

    /// Whether a rank makes that call, unless it is killed first.
    fn makes(&self, rank: Rank, (epoch, index): Place) -> bool {
        index < self.stamina[epoch][rank] || index == self.program[epoch].len() - 1
    }

    fn check(
        &mut self,
        rank: Rank,
        place: Place,
        sources: &[Rank],
        result: Result<Outcome, Error>,
    ) {
        let call = self.call(place).clone();
        let found = match result {
            Ok(outcome) => Some(self.check_value(rank, place, sources, outcome)),
            Err(Error { fault: Fault::Needed { rank: root }, .. }) => {
                assert_eq!((call.kind, root), (Kind::Broadcast, call.number));
                assert!(self.killed.contains(&root) || !self.makes(root, place));
                self.count("broadcast without its root", true);
                None
            }
            Err(error) => {
                let Cause::PeerLost(peer) = error.cause() else { panic!("{error}") };
                let has_followed =
                    matches!(error.fault, Fault::Ended { .. }) && !self.killed.is_empty();
                assert!(!self.survives && (self.killed.contains(&peer) || has_followed), "{error}");
                self.count("kill that ends the job", true);
                return self.ahead[rank].clear();
            }
        };
        if call.kind.is_collective() {
            self.results.entry(place).or_default().push((rank, found));
        }
    }

    /// Gives the ranks that are in the result.
    fn check_value(
        &mut self,
        rank: Rank,
        place: Place,
        sources: &[Rank],
        outcome: Outcome,
    ) -> Vec<Rank> {
        let (call, size) = (self.call(place).clone(), self.size);
        let Some(tensor) = outcome else { return Vec::new() };
        let makers: Ranks = (0..size).filter(|&rank| self.makes(rank, place)).collect();
        let values: Vec<f64> = tensor.to_vec().unwrap_or_default();
        let [always, ever] = match call.kind {
            Kind::Drain => {
                let last = tensor.to_vec::<u64>().unwrap()[0] as Rank;
                let counted = |rank: Rank| {
                    let calls = &self.program[place.0][..self.stamina[place.0][rank]];
                    calls.iter().filter(|call| (call.kind as u8) <= Kind::Barrier as u8).count()
                };
                assert!(
                    (0..size).all(|it| counted(it) <= counted(last) || self.killed.contains(&it))
                );
                return vec![last];
            }
            Kind::Allgather | Kind::NeighborGather => {
                let ranks = gathered(&values, size, call.repeats);
                assert!(call.kind != Kind::Allgather || ranks.is_sorted());
                [ranks.iter().copied().collect(), ranks.into_iter().collect()]
            }
            // While machines differ about who drains, some shards may cross and others not.
            Kind::Sharded => contributors(&values, size, false),
            _ => contributors(&values, size, self.killed.is_empty() || call.kind.is_collective()),
        };
        let due: Ranks = match call.kind {
            Kind::Allreduce | Kind::Allgather => makers.clone(),
            Kind::Broadcast => [call.number].into(),
            // After a loss, an edge may be missing from the graph of its other end.
            Kind::Gossip | Kind::NeighborGather if self.killed.is_empty() => {
                sources.iter().copied().filter(|rank| makers.contains(rank)).collect()
            }
            Kind::NeighborGather => Ranks::new(),
            _ => [rank].into(),
        };
        assert!(due.difference(&always).all(|it| self.killed.contains(it)), "{due:?} {always:?}");
        assert!(call.kind == Kind::Update || ever.is_subset(&makers), "{ever:?} {makers:?}");
        if call.kind == Kind::Allreduce {
            let weight = 1.0 / ever.len() as f64;
            assert!(values.iter().all(|&x| x == 0.0 || x == weight), "{values:?}");
        }
        assert!(always == ever || !call.kind.is_collective());
        self.count("mix cut in mid-transfer", always != ever);
        let has_dead_part = call.kind == Kind::Allreduce && !ever.is_disjoint(&self.killed);
        self.count("collective that kept a dead rank's part", has_dead_part);
        ever.into_iter().collect()
    }

    /// A rank that waits asks why. The program has no deadlock, so none may be found.
    fn send_probe(&mut self, rank: Rank) {
        if let Some(Started { handle, .. }) = self.started[rank].back() {
            assert!(self.sim.engines[rank].diagnose(handle).is_none_or(|it| !it.is_deadlock));
            self.sim.act(rank, |engine| engine.send_probe(handle));
        }
    }

    /// Returns how many moments it took. A rank is killed at each of `kills`.
    fn finish(&mut self, kills: &[usize]) -> usize {
        for moment in 0.. {
            kills.iter().filter(|&&kill| kill == moment).for_each(|_| self.kill());
            let rank = self.rng.random_range(0..self.size);
            if self.rng.random_ratio(1, 50 * self.size as u32) {
                self.send_probe(rank);
            }
            let has_played = self.rng.random_ratio(1, 3) && self.play(rank);
            if !has_played && !self.sim.step() && !(0..self.size).any(|rank| self.play(rank)) {
                return moment;
            }
        }
        unreachable!("the moments do not run out")
    }

    fn check_end(&self) {
        for (rank, started) in self.started.iter().enumerate() {
            if let Some(Started { place, handle, .. }) = started.front() {
                let diagnosis = self.sim.engines[rank].diagnose(handle);
                panic!("rank {rank} hangs at {place:?}, {:?}: {diagnosis:?}", self.call(*place));
            }
        }
        for (place, results) in &self.results {
            let mut living = results.iter().filter(|(rank, _)| !self.killed.contains(rank));
            let first = living.next();
            assert!(
                living.all(|it| Some(&it.1) == first.map(|it| &it.1)),
                "{place:?}: {results:?}"
            );
        }
        assert!(self.sim.backlog() == 0 || !self.survives && !self.killed.is_empty());
    }
}

/// Plays the program without kills, to learn its length, and again with kills anywhere in it.
pub fn run(seed: u64) -> Tally {
    let mut quiet = Run::new(seed);
    let length = quiet.finish(&[]);
    quiet.check_end();
    let mut kills: Vec<_> = (0..1 + seed % 3).map(|_| quiet.rng.random_range(0..length)).collect();
    let is_double = kills.len() > 1 && quiet.size > 2 && quiet.rng.random();
    if is_double {
        kills[1] = kills[0];
    }
    let mut run = Run::new(seed);
    run.finish(&kills);
    run.check_end();
    assert!(!run.killed.is_empty(), "no kill has fired");
    run.count("two kills at once", is_double && run.killed.len() > 1);
    run.count("256 ranks", run.size == 256);
    run.tally
}
