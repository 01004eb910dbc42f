//! One set of tests for every link. Each scenario is what one rank of three does.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use mpi::traits::Communicator;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::mpi::{MpiLink, Session};
use super::shm::ShmLink;
use super::simulated::Network;
use super::{Frame, Limits, Link};
use crate::wire::{Body, Key, Message};
use crate::{Fault, Rank, Region};

const RANKS: usize = 3;

struct End<'a> {
    link: &'a mut dyn Link,
    rank: Rank,
    /// Frames that came while it was sending, or from a rank that was ahead.
    inbox: Vec<Frame>,
    deadline: Instant,
}

fn message(lane: u64, count: usize) -> Message {
    // Headers of many lengths, up to the longest.
    let body = Body::Refusal(Fault::Refused { rank: 0, reason: "x".repeat(count * 37 % 1025) });
    Message::about(Key { epoch: 0, lane, count: count as u64 }, body)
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

    fn send(&mut self, peer: Rank, lane: u64, count: usize, len: usize) {
        let payload = Region::from_vec(pattern(self.rank, count, len));
        while !self.link.try_send(peer, &message(lane, count), Some(&payload)).unwrap() {
            self.pump();
        }
        // The link must have taken a copy.
        payload.write(&vec![0; len]);
    }

    /// The next frame from `peer`, checked.
    fn expect(&mut self, peer: Rank, lane: u64, count: usize, len: usize) -> Frame {
        loop {
            if let Some(index) = self.inbox.iter().position(|frame| frame.from == peer) {
                let frame = self.inbox.remove(index);
                assert_eq!(frame.message, message(lane, count));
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

fn honour_contract(link: &mut dyn Link, rank: Rank) {
    let end = &mut End {
        link,
        rank,
        inbox: Vec::new(),
        deadline: Instant::now() + Duration::from_secs(120),
    };
    every_size_arrives_whole_and_in_order(end);
    held_payloads_block_nothing_and_never_change(end);
    a_flood_from_many_loses_nothing(end);
    while end.link.is_sending() {
        end.pump();
    }
    assert!(end.inbox.is_empty());
}

#[test]
fn shared_memory() {
    thread::scope(|threads| {
        for (rank, mut link) in ShmLink::all(RANKS).unwrap().into_iter().enumerate() {
            threads.spawn(move || honour_contract(&mut link, rank));
        }
    });
}

#[test]
fn simulated() {
    let network = Network::default();
    let limits = Limits { ride: 64, chunk: 8192, window: 8192 };
    let start = |rank| {
        let mut link = network.link(rank, limits);
        thread::spawn(move || honour_contract(&mut link, rank))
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

/// Runs itself again under `mpirun`.
#[test]
fn mpi() {
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        let session = Session::start().unwrap();
        honour_contract(
            &mut MpiLink::new(session.channel().unwrap()),
            session.world().rank() as Rank,
        );
        return session.end();
    }
    for transport in ["--mca btl self,sm", "--mca btl self,tcp --mca btl_tcp_if_include lo"] {
        let output = Command::new("mpirun")
            .args(
                "--allow-run-as-root --oversubscribe --timeout 150 --mca pml ob1 -np 3".split(' '),
            )
            .args(transport.split(' '))
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "link::contract::mpi"])
            .output()
            .expect("mpirun is on PATH under `make test`");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.matches("1 passed").count() == RANKS, "{text}");
    }
}
