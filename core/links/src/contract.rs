//! One set of tests for every link. Each scenario is what one rank of three does.

use std::thread;
use std::time::{Duration, Instant};

use bluefog_engine::wire::{Body, Key, Message};
use bluefog_engine::{Fault, Frame, Link, Rank};
use bluefog_tensor::{Alias, Region};

/// How many ranks the job must have.
pub const RANKS: usize = 3;

struct End<'a> {
    link: &'a mut dyn Link,
    rank: Rank,
    /// Frames that came while it was sending, or from a rank that was ahead.
    inbox: Vec<Frame>,
    deadline: Instant,
}

fn message(tag: u64, count: usize) -> Message {
    // Headers of many lengths, up to the longest.
    let body = Body::Reject(Fault::Rejected { rank: 0, reason: "x".repeat(count * 37 % 1025) });
    Message::about(Key { epoch: 0, tag, count: count as u64 }, body)
}

fn pattern(from: Rank, count: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| (i * 31 + i / 256 + count * 7 + from) as u8).collect()
}

impl End<'_> {
    fn pump(&mut self) {
        match self.link.receive().unwrap() {
            Some(frame) => self.inbox.push(frame),
            None => thread::yield_now(),
        }
        assert!(Instant::now() < self.deadline, "rank {} is stuck", self.rank);
    }

    fn send(&mut self, peer: Rank, tag: u64, count: usize, len: usize) {
        let payload = Region::from_vec(pattern(self.rank, count, len));
        while !self.link.try_send(peer, &message(tag, count), Some(&payload)).unwrap() {
            self.pump();
        }
        // The link must have taken a copy.
        payload.write(&vec![0; len]);
    }

    /// The next frame from `peer`, checked.
    fn expect(&mut self, peer: Rank, tag: u64, count: usize, len: usize) -> Frame {
        loop {
            if let Some(index) = self.inbox.iter().position(|frame| frame.from == peer) {
                let frame = self.inbox.remove(index);
                assert_eq!(frame.message, message(tag, count));
                assert!(frame.payload == pattern(peer, count, len), "message {count} is damaged");
                return frame;
            }
            self.pump();
        }
    }

    fn peers(&self) -> [Rank; 2] {
        [(self.rank + 1) % RANKS, (self.rank + 2) % RANKS]
    }
}

fn every_size_arrives_whole_and_in_order(end: &mut End<'_>) {
    let chunk = end.link.limits(end.peers()[0]).chunk;
    let sizes = [0, 1, 55, 56, 57, 511, 512, 513, 4096, chunk - 1, chunk];
    for count in 0..500 {
        let len = sizes[count % sizes.len()];
        end.peers().into_iter().for_each(|peer| end.send(peer, 1, count, len));
        end.peers().into_iter().for_each(|peer| drop(end.expect(peer, 1, count, len)));
    }
}

fn held_payloads_block_nothing_and_never_change(end: &mut End<'_>) {
    let [next, previous] = end.peers();
    let len = end.link.limits(next).chunk;
    (0..100).for_each(|count| end.send(next, 2, count, len));
    let held: Vec<Frame> = (0..100).map(|count| end.expect(previous, 2, count, len)).collect();
    for (count, frame) in held.iter().enumerate() {
        assert!(frame.payload == pattern(previous, count, len));
    }
}

fn a_flood_from_many_loses_nothing(end: &mut End<'_>) {
    if end.rank != 0 {
        return (0..3000).for_each(|count| end.send(0, 3, count, 8));
    }
    thread::sleep(Duration::from_millis(50));
    for count in 0..3000 {
        end.peers().into_iter().for_each(|peer| drop(end.expect(peer, 3, count, 8)));
    }
}

/// Panics unless `link` keeps the rules. Each rank of the job calls this with its own end.
pub fn check(link: &mut dyn Link, rank: Rank) {
    let deadline = Instant::now() + Duration::from_secs(120);
    let end = &mut End { link, rank, inbox: Vec::new(), deadline };
    every_size_arrives_whole_and_in_order(end);
    held_payloads_block_nothing_and_never_change(end);
    a_flood_from_many_loses_nothing(end);
    while end.link.is_sending() {
        end.pump();
    }
    assert!(end.inbox.is_empty());
}

#[cfg(test)]
mod tests {
    use bluefog_engine::Limits;
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;
    use crate::{Network, ShmLink};

    #[test]
    fn shared_memory() {
        thread::scope(|threads| {
            for (rank, mut link) in ShmLink::all(RANKS).unwrap().into_iter().enumerate() {
                threads.spawn(move || check(&mut link, rank));
            }
        });
    }

    #[test]
    fn simulated() {
        let network = Network::default();
        let limits = Limits { inline: 64, chunk: 8192, window: 8192 };
        let start = |rank| {
            let mut link = network.link(rank, limits);
            thread::spawn(move || check(&mut link, rank))
        };
        let ranks: Vec<_> = (0..RANKS).map(start).collect();
        let mut rng = SmallRng::seed_from_u64(0);
        while !ranks.iter().all(|rank| rank.is_finished()) {
            if network.deliver(&mut rng).is_none() {
                thread::yield_now();
            }
        }
        ranks.into_iter().for_each(|rank| rank.join().unwrap());
    }
}
