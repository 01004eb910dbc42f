//! Finds the rank whose failure came first, not counting followers.
//!
//! A follower often exits before the rank that caused its error does. So a *verdict* on a follower
//! becomes final only after a wait, in which the real cause can still show up.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use bluefog_control::{Notice, Rank};

use super::fault::Fault;
use crate::process::Exit;

#[derive(Default)]
pub struct RootCause {
    running: HashSet<Rank>,
    /// The ranks that have called `bf.init()`.
    pub initialized: HashSet<Rank>,
    /// The first rank that exited with 0 without calling it.
    absent: Option<(Rank, Instant)>,
    /// The followers, each with the first peer that it lost, and whether that one only stalled.
    lost: HashMap<Rank, (Rank, bool)>,
    /// Oldest first.
    failures: Vec<Failure>,
}

struct Failure {
    rank: Rank,
    at: Instant,
    /// `None` while the rank is on its way out.
    exit: Option<Exit>,
}

impl RootCause {
    pub fn new(ranks: usize) -> Self {
        Self { running: (0..ranks).collect(), ..Self::default() }
    }

    pub fn handle_notice(&mut self, now: Instant, rank: Rank, notice: Notice) {
        if !self.running.contains(&rank) {
            return; // From a process that the rank left behind.
        }
        match notice {
            Notice::Recovered => _ = self.lost.remove(&rank),
            Notice::Failing => self.record(now, rank, None),
            _ if self.failure_of(rank).is_some() => {} // It failed by itself.
            Notice::LostPeer(peer) => _ = self.lost.entry(rank).or_insert((peer, false)),
            Notice::Stalled(peer) => _ = self.lost.entry(rank).or_insert((peer, true)),
            _ => {}
        }
    }

    /// The slot runs another process now.
    pub fn restart(&mut self, rank: Rank) {
        self.running.insert(rank);
        self.lost.remove(&rank);
    }

    pub fn is_follower(&self, rank: Rank) -> bool {
        self.lost.contains_key(&rank)
    }

    /// Whether the rank has raised, and is on its way out.
    pub fn is_exiting(&self, rank: Rank) -> bool {
        self.failures.iter().any(|it| it.rank == rank && it.exit.is_none())
    }

    /// The rank's failure is being dealt with.
    pub fn forget(&mut self, rank: Rank) {
        self.failures.retain(|failure| failure.rank != rank);
    }

    /// A cause has been found that explains the failures of all followers.
    pub fn forget_followers(&mut self) {
        self.failures.retain(|failure| !self.lost.contains_key(&failure.rank));
    }

    pub fn handle_exit(&mut self, now: Instant, rank: Rank, exit: Exit) {
        self.running.remove(&rank);
        if exit != Exit::SUCCESS {
            return self.record(now, rank, Some(exit));
        }
        self.forget(rank);
        if !self.initialized.contains(&rank) {
            self.absent.get_or_insert((rank, now));
        }
    }

    /// The first cause, as far as is known, and the time from which it is final. That is `wait`
    /// later for a follower, and for a rank that has raised but not exited.
    pub fn verdict(&self, wait: Duration) -> Option<(Fault, Instant)> {
        self.failure(wait).or_else(|| {
            let ((rank, at), waiting) = self.absent.zip(self.initialized.iter().min())?;
            Some((Fault::NoInit { rank, waiting: *waiting }, at))
        })
    }

    fn failure(&self, wait: Duration) -> Option<(Fault, Instant)> {
        let is_follower = |rank: &Rank| self.lost.contains_key(rank);
        let origin = self.failures.iter().find(|it| !is_follower(&it.rank));
        let Failure { rank, at, exit } = *origin.or(self.failures.first())?;
        let fault = match (self.lost.get(&rank), exit) {
            (Some(&(peer, is_stall)), _) => Fault::Followed { peer, is_stall, rank, exit },
            (None, Some(exit)) => Fault::Failed(rank, exit),
            (None, None) => Fault::Raised(rank),
        };
        let is_final = exit.is_some() && (origin.is_some() || self.running.iter().all(is_follower));
        Some((fault, if is_final { at } else { at + wait }))
    }

    fn failure_of(&mut self, rank: Rank) -> Option<&mut Failure> {
        self.failures.iter_mut().find(|it| it.rank == rank)
    }

    fn record(&mut self, at: Instant, rank: Rank, exit: Option<Exit>) {
        match self.failure_of(rank) {
            Some(failure) => failure.exit = exit,
            None => self.failures.push(Failure { rank, at, exit }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Step::*;

    enum Step {
        Inits(Rank),
        Lost(Rank, Rank),
        Raises(Rank),
        Exits(Rank, u8),
    }

    /// The verdict on three ranks, and whether it is final at once.
    fn verdict(steps: &[Step]) -> Option<(String, bool)> {
        let (mut ranks, now) = (RootCause::new(3), Instant::now());
        for step in steps {
            match *step {
                Inits(rank) => _ = ranks.initialized.insert(rank),
                Lost(rank, peer) => ranks.handle_notice(now, rank, Notice::LostPeer(peer)),
                Raises(rank) => ranks.handle_notice(now, rank, Notice::Failing),
                Exits(rank, code) => ranks.handle_exit(now, rank, Exit::Code(code)),
            }
        }
        let (error, final_at) = ranks.verdict(Duration::from_secs(2))?;
        Some((error.to_string(), final_at == now))
    }

    #[test]
    fn the_first_failure_that_follows_no_other_is_the_cause() {
        let first = "rank 1 exited with code 7";
        let follower = "rank 1 left rank 0 waiting for a call";
        let raised = "rank 1 raised an exception";
        let cases: [(&[Step], _, _); 9] = [
            (&[Exits(1, 7), Exits(0, 1)], first, true),
            (&[Lost(0, 1), Exits(0, 1), Exits(1, 7)], first, true),
            (&[Raises(1), Exits(0, 1), Exits(1, 7)], first, true),
            (&[Raises(1), Lost(1, 0), Exits(1, 7)], first, true),
            (&[Raises(1), Exits(0, 1)], raised, false),
            (&[Lost(0, 1), Exits(0, 1)], follower, false),
            (&[Exits(1, 0), Exits(2, 0), Lost(0, 1), Raises(0)], follower, false),
            (&[Lost(0, 1), Raises(0), Exits(1, 7)], first, true),
            (&[Exits(1, 0), Lost(0, 1), Exits(0, 1), Lost(2, 0)], follower, true),
        ];
        for (steps, cause, is_final) in cases {
            assert_eq!(verdict(steps), Some((cause.into(), is_final)));
        }
    }

    #[test]
    fn either_all_ranks_call_init_or_none() {
        let absent = Some(("rank 1 exited without calling bf.init()".into(), true));
        assert_eq!(verdict(&[Exits(1, 0), Exits(2, 0), Inits(0)]), absent);
        assert_eq!(verdict(&[Inits(0), Exits(1, 0)]), absent);
        assert_eq!(verdict(&[Exits(1, 0), Exits(0, 0)]), None);
        assert_eq!(verdict(&[Inits(0), Inits(1), Exits(1, 0)]), None);
    }

    #[test]
    fn notices_do_not_fail_a_rank_that_exits_with_0() {
        assert_eq!(verdict(&[Lost(0, 1), Raises(0), Exits(0, 0)]), None);
        assert_eq!(verdict(&[Exits(0, 0), Raises(0)]), None);
    }
}
