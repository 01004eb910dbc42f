use bluefog_core::ops::{PushSum, Update, Window, Write};
use bluefog_core::{Cause, Fault, Operation};
use proptest::prelude::*;

use super::*;

/// A simulation in which every rank has a window, and every other rank for a neighbour.
struct Job {
    sim: Simulation,
    windows: Vec<Window>,
    len: usize,
}

impl Job {
    /// Rank r's tensor starts as all r + 1, and the slots as zero.
    fn new(size: usize, len: usize, seed: u64) -> Self {
        let window = |rank| {
            Window::new(
                "w",
                vec![rank as f64 + 1.0; len].into(),
                (0..size).filter(|&other| other != rank).collect(),
            )
        };
        let mut job = Self {
            sim: Simulation::new(size, seed),
            windows: (0..size).map(window).collect(),
            len,
        };
        let handles: Vec<_> =
            (0..size).map(|rank| job.start(rank, |window| window.create(true))).collect();
        handles.into_iter().for_each(|handle| job.succeed(handle));
        job
    }

    fn start(&mut self, rank: Rank, build: impl FnOnce(&Window) -> Operation) -> Handle {
        self.sim.start(rank, build(&self.windows[rank]))
    }

    fn succeed(&mut self, handle: Handle) {
        self.sim.wait(handle).expect("the job hangs").unwrap();
    }

    fn run(&mut self, rank: Rank, build: impl FnOnce(&Window) -> Operation) {
        let handle = self.start(rank, build);
        self.succeed(handle);
    }

    fn put(&mut self, from: Rank, to: Rank, value: f64, locks: bool) -> Handle {
        let write = Write {
            adds: false,
            destinations: vec![(to, 1.0)],
            own: 1.0,
            locks,
            push_sum: PushSum::Off,
        };
        let tensor = vec![value; self.len].into();
        self.start(from, |window| window.write(tensor, write))
    }

    /// The one value that fills the result of an operation.
    fn uniform(&mut self, rank: Rank, build: impl FnOnce(&Window, Tensor) -> Operation) -> f64 {
        let output = vec![f64::NAN; self.len].into();
        let handle = self.start(rank, |window| build(window, output));
        let values = values::<f64>(&mut self.sim, handle);
        assert!(values.iter().all(|&value| value == values[0]), "half written: {values:?}");
        values[0]
    }

    fn slot(&mut self, rank: Rank, source: Rank) -> f64 {
        self.uniform(rank, |window, output| window.read(source, output, false, drop))
    }

    fn tensor(&mut self, rank: Rank) -> f64 {
        self.uniform(rank, |window, output| window.update(scaling(1.0), Some(output)))
    }

    fn collecting(&self, rank: Rank, locks: bool, push_sum: PushSum) -> Update {
        let sources =
            (0..self.windows.len()).filter(|&other| other != rank).map(|other| (other, 1.0));
        Update { own: 1.0, sources: sources.collect(), resets: true, locks, push_sum }
    }
}

fn scaling(own: f64) -> Update {
    Update { own, sources: Vec::new(), resets: false, locks: false, push_sum: PushSum::Off }
}

/// Elements, on both sides of the simulated link's chunk boundaries.
fn len() -> impl Strategy<Value = usize> {
    1..60usize
}

proptest! {
    #[test]
    fn push_sum_conserves_mass(size in 2..6usize, len in len(), seed: u64, script in prop::collection::vec(any::<(usize, u8, bool)>(), 0..60)) {
        let (mut job, mut handles) = (Job::new(size, len, seed), Vec::new());
        for (rank, chosen, locks) in script {
            let rank = rank % size;
            let destinations: Vec<_> = (0..size).filter(|&other| other != rank && chosen >> other & 1 == 1).map(|other| (other, 0.125)).collect();
            if destinations.is_empty() {
                let update = job.collecting(rank, locks, PushSum::On);
                handles.push(job.start(rank, |window| window.update(update, None)));
                continue;
            }
            // A rank's calls run in order, so the copy is sent and then the tensor is scaled.
            let own = 1.0 - 0.125 * destinations.len() as f64;
            let copy = vec![job.tensor(rank); len].into();
            let write = Write { adds: true, destinations, own, locks, push_sum: PushSum::On };
            handles.push(job.start(rank, |window| window.write(copy, write)));
            handles.push(job.start(rank, |window| window.update(scaling(own), None)));
        }
        handles.into_iter().for_each(|handle| job.succeed(handle));
        let (mut mass, mut p) = (0.0, 0.0);
        for rank in 0..size {
            let update = job.collecting(rank, false, PushSum::On);
            job.run(rank, |window| window.update(update, None));
            (mass, p) = (mass + job.tensor(rank), p + job.windows[rank].p());
        }
        prop_assert!((mass - (size * (size + 1) / 2) as f64).abs() < 1e-12, "{mass}");
        prop_assert!((p - size as f64).abs() < 1e-12, "{p}");
        assert_nothing_is_left(&mut job.sim);
    }

    #[test]
    fn a_slot_is_never_seen_half_written_and_puts_land_in_order(len in len(), seed: u64) {
        let (mut job, mut seen) = (Job::new(3, len, seed), [0.0; 3]);
        for value in 1..20 {
            for source in [1, 2] {
                job.put(source, 0, value.into(), false);
                let now = job.slot(0, source);
                prop_assert!(now >= seen[source]);
                seen[source] = now;
            }
        }
        assert_nothing_is_left(&mut job.sim);
        prop_assert_eq!([job.slot(0, 1), job.slot(0, 2)], [19.0; 2]);
    }

    #[test]
    fn a_put_that_has_ended_is_visible(len in len(), seed: u64) {
        let mut job = Job::new(2, len, seed);
        let put = job.put(0, 1, 7.0, false);
        job.succeed(put);
        prop_assert_eq!(job.windows[1].versions(), [(0, 1)]);
        prop_assert_eq!(job.slot(1, 0), 7.0);
    }

    #[test]
    fn a_get_sees_the_tensor_between_two_updates(size in 2..5usize, len in len(), seed: u64) {
        let mut job = Job::new(size, len, seed);
        let sources = |rank| (0..size).filter(|&other| other != rank).map(|other| (other, 0.5)).collect();
        for rank in (0..size).cycle().take(4 * size) {
            job.start(rank, |window| window.get(sources(rank), seed % 2 == 0, true));
            job.start(rank, |window| window.update(scaling(2.0), None));
        }
        assert_nothing_is_left(&mut job.sim);
        let doublings = (job.slot(0, 1) / (0.5 * 2.0)).log2();
        prop_assert!([0.0, 1.0, 2.0, 3.0, 4.0].contains(&doublings));
    }

    #[test]
    fn a_mutex_holds_back_the_other_end_until_it_is_released(len in len(), seed: u64) {
        let mut job = Job::new(2, len, seed);
        job.run(1, |window| window.lock_own(vec![0]));
        let put = job.put(0, 1, 3.0, true);
        job.sim.settle();
        prop_assert!(!put.is_done());
        prop_assert_eq!(job.slot(1, 0), 0.0);
        job.run(1, |window| window.unlock_own(vec![0]));
        // The put was waiting, so it comes before the next holder.
        job.run(1, |window| window.lock_own(vec![0]));
        prop_assert_eq!(job.slot(1, 0), 3.0);
    }

    #[test]
    fn ranks_that_take_many_mutexes_do_not_deadlock(size in 2..6usize, seed: u64, script in prop::collection::vec(any::<(usize, bool)>(), 0..30)) {
        let mut job = Job::new(size, 1, seed);
        let mut programs = vec![Vec::new(); size];
        for (rank, own) in script {
            programs[rank % size].extend([(own, false), (own, true)]);
        }
        // Each rank makes blocking calls, from the end of its program.
        let mut calls: Vec<Option<Handle>> = (0..size).map(|_| None).collect();
        while programs.iter().any(|program| !program.is_empty()) {
            job.sim.settle();
            let is_free = |&rank: &Rank| !programs[rank].is_empty() && calls[rank].as_ref().is_none_or(Handle::is_done);
            let free: Vec<_> = (0..size).filter(is_free).collect();
            prop_assert!(!free.is_empty(), "deadlock");
            for rank in free {
                let others = (0..size).rev().filter(|&other| other != rank).collect();
                calls[rank] = Some(job.start(rank, |window| match programs[rank].pop().unwrap() {
                    (true, true) => window.lock_own(others),
                    (true, false) => window.unlock_own(others),
                    (false, locks) => window.lock_remote(others, locks),
                }));
            }
        }
        assert_nothing_is_left(&mut job.sim);
    }

    #[test]
    fn an_abandoned_call_leaves_the_slot_whole_and_the_mutex_free(len in len(), locks: bool, seed: u64) {
        let mut job = Job::new(2, len, seed);
        let put = job.put(0, 1, 3.0, locks);
        job.sim.act(0, |engine| engine.abandon(&put));
        let lock = job.start(0, |window| window.lock_remote(vec![1], true));
        job.sim.act(0, |engine| engine.abandon(&lock));
        job.run(0, |window| window.lock_remote(vec![1], false));
        job.run(1, |window| window.lock_own(vec![0]));
        prop_assert!([0.0, 3.0].contains(&job.slot(1, 0)));
        assert_nothing_is_left(&mut job.sim);
    }

    #[test]
    fn an_abort_keeps_the_windows_and_frees_their_mutexes(len in len(), culprit in 0..3usize, seed: u64) {
        let mut job = Job::new(3, len, seed);
        let put = job.put(0, 2, 7.0, false);
        job.succeed(put);
        job.run(0, |window| window.lock_remote(vec![1], true));
        job.run(2, |window| window.lock_own(vec![1]));
        let waiting = [job.start(1, |window| window.lock_own(vec![0])), job.put(1, 2, 3.0, true)];
        job.sim.act(culprit, |engine| engine.abort("typo", ""));
        job.sim.settle();
        assert!(waiting.iter().all(Handle::is_done));
        job.run(1, |window| window.unlock_own(vec![0]));
        (0..3).for_each(|rank| job.sim.act(rank, |engine| _ = engine.resume()));
        job.run(1, |window| window.lock_own(vec![0, 2]));
        job.run(1, |window| window.lock_remote(vec![0, 2], true));
        prop_assert_eq!(job.slot(2, 0), 7.0);
        assert_nothing_is_left(&mut job.sim);
    }

    #[test]
    fn freeing_drains_the_puts_of_all_ranks(len in len(), seed: u64) {
        let mut job = Job::new(3, len, seed);
        let mut handles: Vec<_> = (0..9).map(|turn| job.put(turn % 3, (turn + 1) % 3, 1.0, false)).collect();
        handles.extend((0..3).map(|rank| job.start(rank, Window::free)));
        handles.into_iter().for_each(|handle| job.succeed(handle));
        let late = job.put(0, 1, 1.0, false);
        prop_assert_eq!(error(&mut job.sim, late).cause(), Cause::Arguments);
        assert_nothing_is_left(&mut job.sim);
    }

    #[test]
    fn windows_survive_an_epoch_and_a_closed_one_answers(len in len(), seed: u64) {
        let mut job = Job::new(2, len, seed);
        job.sim.act(1, |engine| engine.next_epoch());
        let put = job.put(0, 1, 5.0, false);
        job.succeed(put);
        job.windows[1].close();
        let put = job.put(0, 1, 6.0, false);
        prop_assert_eq!(error(&mut job.sim, put).fault, Fault::NoWindow { rank: 1 });
        assert_nothing_is_left(&mut job.sim);
    }
}
