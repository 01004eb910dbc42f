//! Chooses whether a sender's copies into shared memory bypass the CPU's cache.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between others, each line must
//! first be taken back from the receiver, which is several times slower than going through memory.
//! Threads move, and a virtual machine hides where they are, so the sender times both ways.

use std::time::{Duration, Instant};

use bluefog_tensor::Stores;

/// Shorter copies are not worth timing, nor streaming.
const LEAST: usize = 32 << 10;
/// One in this many copies tries the way that is not preferred.
const TRIAL: u32 = 64;
/// Streaming also slows the receiver down, so it must be this many times faster for the sender.
/// Between near cores it is never faster. Between far ones it is about twice as fast if the source
/// is not in the cache, and four times if it is.
const MARGIN: f32 = 1.3;
/// The most that one copy can raise an estimate, since a thread may lose its core in the middle.
const RISE: f32 = 1.3;

pub(super) struct Tuner {
    /// Nanoseconds a byte.
    cached: f32,
    streamed: f32,
    copies: u32,
}

impl Default for Tuner {
    fn default() -> Self {
        Self { cached: f32::INFINITY, streamed: f32::INFINITY, copies: 0 }
    }
}

impl Tuner {
    /// Has `copy` write `len` bytes.
    pub fn run(&mut self, len: usize, copy: impl FnOnce(Stores)) {
        if len < LEAST {
            return copy(Stores::Cached);
        }
        let (stores, start) = (self.choose(), Instant::now());
        copy(stores);
        self.learn(stores, len, start.elapsed());
    }

    fn choose(&mut self) -> Stores {
        self.copies = (self.copies + 1) % TRIAL;
        let (is_far, is_trial) = (self.cached > MARGIN * self.streamed, self.copies == 0);
        if is_far == is_trial { Stores::Cached } else { Stores::Streamed }
    }

    fn learn(&mut self, stores: Stores, len: usize, time: Duration) {
        let estimate = match stores {
            Stores::Cached => &mut self.cached,
            Stores::Streamed => &mut self.streamed,
        };
        *estimate = (time.as_nanos().max(1) as f32 / len as f32).min(*estimate * RISE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `copies` are streamed, which takes 10 µs, if the others take so long.
    fn streamed(tuner: &mut Tuner, copies: u32, cached: u64) -> u32 {
        let mut copy = || {
            let stores = tuner.choose();
            let micros = if stores == Stores::Cached { cached } else { 10 };
            tuner.learn(stores, LEAST, Duration::from_micros(micros));
            u32::from(stores == Stores::Streamed)
        };
        (0..copies).map(|_| copy()).sum()
    }

    #[test]
    fn it_follows_cores_that_move_apart_and_back() {
        let tuner = &mut Tuner::default();
        for _ in 0..2 {
            streamed(tuner, TRIAL, 5);
            assert_eq!(streamed(tuner, TRIAL, 5), 1);
            assert!(streamed(tuner, TRIAL, 50) > TRIAL - 10);
            assert_eq!(streamed(tuner, TRIAL, 50), TRIAL - 1);
        }
    }

    #[test]
    fn one_slow_copy_changes_nothing() {
        let tuner = &mut Tuner::default();
        streamed(tuner, TRIAL, 5);
        streamed(tuner, 1, 10_000);
        assert_eq!(streamed(tuner, 10, 5), 0);
    }
}
