//! What reading a neighbour's tensor in place would gain over copying it through slots.
//!
//! Two threads in step stand for two ranks, with no engine between them. Each overwrites one of its
//! two buffers with the mean of the other buffer and the peer's.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use bluefog_tensor::{Alias, DType, Operand, Pool, Region, Stores, mix};
use memmap2::{Advice, MmapMut};

const SLOT: usize = 128 << 10;
const SLOTS: usize = 4;
const LARGEST: usize = 64 << 20;
const TURNS: usize = 9;
const STORES: [Stores; 2] = [Stores::Cached, Stores::Streamed];

/// Memory in small pages, as Linux gives to shared mappings by default.
fn as_if_shared(len: usize) -> Region {
    let mut map = MmapMut::map_anon(len).expect("there is memory");
    map.advise(Advice::NoHugePage).ok();
    // SAFETY: the map is the owner, and moving it does not move its bytes.
    unsafe { Region::from_raw([(map.as_mut_ptr(), len)], map) }
}

struct Rank {
    private: [Region; 2],
    shared: [Region; 2],
    slots: Region,
    meetings: AtomicUsize,
}

impl Rank {
    fn new() -> Self {
        let rank = Self {
            private: [(); 2].map(|()| Pool::default().allocate(LARGEST).expect("there is memory")),
            shared: [(); 2].map(|()| as_if_shared(LARGEST)),
            slots: as_if_shared(SLOTS * SLOT),
            meetings: AtomicUsize::new(0),
        };
        rank.private.iter().chain(&rank.shared).for_each(Region::zero);
        rank
    }

    fn meet(&self, peer: &Self) {
        let count = self.meetings.fetch_add(1, Ordering::SeqCst);
        while peer.meetings.load(Ordering::SeqCst) <= count {
            std::hint::spin_loop();
        }
    }

    /// With a kind of store for the slots it goes through those, and otherwise reads in place.
    fn exchange(&self, peer: &Self, len: usize, from: usize, by: Option<Stores>, stores: Stores) {
        let mean = |own, theirs, result: Region| {
            let terms = [own, theirs].map(|it| (Operand::Region(it), 0.5));
            mix(DType::Float32, &terms, &result, stores);
        };
        if let Some(by) = by {
            for start in (0..len).step_by(SLOT) {
                let chunk = |buffer: usize| self.private[buffer].slice(start..start + SLOT);
                let slot = start % (SLOTS * SLOT);
                // SAFETY: the slot has room for a chunk, and the peer has done with it.
                unsafe { chunk(from).copy_to(self.slots.run_at(slot).0, by) };
                self.meet(peer);
                mean(chunk(from), peer.slots.slice(slot..slot + SLOT), chunk(1 - from));
            }
        } else {
            let [own, theirs] = [self, peer].map(|it| it.shared[from].slice(0..len));
            mean(own, theirs, self.shared[1 - from].slice(0..len));
        }
        self.meet(peer);
    }

    /// Microseconds through slots and in place, each with its best stores, in turns.
    fn measure(&self, peer: &Self, len: usize) -> [f64; 2] {
        let time = |by, stores| {
            let (start, repeats) = (Instant::now(), 2 * LARGEST / len);
            (0..repeats).for_each(|turn| self.exchange(peer, len, turn % 2, by, stores));
            start.elapsed().as_secs_f64() * 1e6 / repeats as f64
        };
        let best = |by| STORES.map(|stores| time(by, stores)).into_iter().fold(f64::MAX, f64::min);
        let turn = |_| [best(Some(Stores::Cached)).min(best(Some(Stores::Streamed))), best(None)];
        let mut turns = Vec::from_iter((0..TURNS).map(turn));
        turns.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        turns[TURNS / 2]
    }
}

fn main() {
    let [first, second] = [(); 2].map(|()| Rank::new());
    println!("| | slots, µs | in place, µs | in place / slots |\n|---|--:|--:|--:|");
    for len in [256 << 10, 1 << 20, 4 << 20, 16 << 20, LARGEST] {
        let [slots, in_place] = thread::scope(|scope| {
            scope.spawn(|| second.measure(&first, len));
            first.measure(&second, len)
        });
        println!("| {} KiB | {slots:.0} | {in_place:.0} | {:.2} |", len >> 10, in_place / slots);
    }
}
