//! Whatever bytes arrive, a rank neither panics nor allocates by a length that they give.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bluefog_core::ops::{self, Window};
use bluefog_core::{Fault, Kind, Signature};
use bluefog_engine::wire::*;
use proptest::prelude::*;

use super::*;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Measured;

// SAFETY: it only passes the calls on.
unsafe impl GlobalAlloc for Measured {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Measured = Measured;

fn tensor() -> Tensor {
    vec![1f32; 40].into()
}

/// One of each kind, for the second call of an epoch, after a window's creation.
fn samples() -> Vec<Vec<u8>> {
    let key = |count| Key { epoch: 0, tag: 0, count };
    let header = |kind, len| Header {
        signature: Signature::new(kind, Some(&tensor())),
        offer: Some(Offer { len, scale: 1.0 }),
        want: Want::Bytes { len, credit: len },
        via: Via::Host,
        stamp: 0,
    };
    let verb = Verb::Write { adds: true, scale: 1.0, p: Some(0.5), locks: true };
    let fault = Fault::Rejected { rank: 1, reason: "why".into() };
    let activity = Activity::Waiting("barrier".into(), vec![0, 1]);
    let bodies = [
        (Body::Header(header(Kind::NeighborAllreduce, 160)), 32),
        (Body::Header(header(Kind::Allgather, 8)), 8),
        (Body::Data, 64),
        (Body::Credit(1 << 40), 0),
        (Body::Reject(fault.clone()), 0),
        (Body::Request(Request { window: key(0), verb, view: 1 }), 0),
        (Body::Abort(Box::new(Abort { rank: 1, reason: "why".into(), note: "note".into() })), 0),
        (Body::AbortConfirmed, 0),
        (Body::Revoke, 0),
        (Body::DeviceFailure(fault.clone()), 0),
        (Body::Draining { is_idle: false }, 0),
        (Body::CallQuery, 0),
        (Body::CallQueryReply(Fault::Draining { rank: 1 }), 0),
        (Body::Probe(Probe { origin: 1, serial: 1 }), 0),
        (Body::ProbeReply(ProbeReply { serial: 1, calls: 9, activity }), 0),
    ];
    let encoded = |(body, payload)| {
        let mut bytes = Vec::new();
        Message::about(key(1), body).encode(&mut bytes);
        [bytes, vec![1; payload]].concat()
    };
    bodies.into_iter().map(encoded).collect()
}

/// A sample with some bytes changed, or replaced by the largest number, and perhaps cut short.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let patch = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        (0..4u8).prop_map(|byte| vec![byte]),
        (1..10usize).prop_map(|len| [vec![0xff; len], vec![1]].concat()),
    ];
    let patches = prop::collection::vec((any::<usize>(), patch), 0..3);
    (prop::sample::select(samples()), patches, 0..400usize).prop_map(|(mut bytes, patches, len)| {
        for (at, patch) in patches {
            let at = at % bytes.len();
            bytes.splice(at..=at, patch);
        }
        bytes.truncate(len);
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases * 40, ..Default::default() })]

    #[test]
    fn decoding_allocates_no_more_than_the_bytes_justify(
        bytes in prop_oneof![damaged(), prop::collection::vec(any::<u8>(), 0..200)],
    ) {
        LARGEST.set(0);
        let decoded = Message::decode(&bytes);
        prop_assert!(LARGEST.get() <= 512 + 16 * bytes.len(), "{} bytes", LARGEST.get());
        if let Ok((message, _)) = decoded {
            let mut again = Vec::new();
            message.encode(&mut again);
            prop_assert!(Message::decode(&again).is_ok());
        }
    }

    #[test]
    fn a_rank_in_mid_call_outlives_any_messages(
        messages in prop::collection::vec(damaged(), 1..6), gathers: bool, seed: u64,
    ) {
        let mut sim = Simulation::new(2, seed);
        for rank in 0..2 {
            sim.start(rank, Window::new("w", tensor(), vec![1 - rank]).create(false));
        }
        sim.settle();
        let edge = || vec![(1, 0.5)].into();
        let weights = Weights { own: 0.5, sources: edge(), destinations: edge(), declined: vec![] };
        let gossip = ops::neighbor_allreduce(Operands::in_place(tensor()), weights);
        let handle = sim.start(0, if gathers { ops::allgather(tensor()) } else { gossip });
        LARGEST.set(0);
        messages.into_iter().for_each(|bytes| sim.network.forge(1, 0, bytes));
        sim.act(0, |engine| engine.send_probe(&handle));
        sim.settle();
        sim.engines[0].diagnose(&handle);
        sim.act(0, |engine| engine.abandon(&handle));
        prop_assert!(handle.is_done());
        prop_assert!(LARGEST.get() <= 1 << 20, "{} bytes", LARGEST.get());
    }
}
