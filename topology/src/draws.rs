//! Random numbers that are a pure function of a seed and a round.
//!
//! They come from XXH3, whose output is specified, through integer arithmetic alone. So ranks agree
//! whatever their platform or version. Any change here changes every user's random schedules.

use xxhash_rust::xxh3::xxh3_64;

/// A pair of places is still related after a swap with probability 1/2.
const SWAPS: usize = 32;

/// The stream of numbers of one round.
pub(crate) struct Draws {
    seed: u64,
    round: u64,
    drawn: u64,
}

impl Draws {
    pub fn new(seed: u64, round: u64) -> Self {
        Self { seed, round, drawn: 0 }
    }

    fn bits(&mut self) -> u64 {
        let words = [self.seed, self.round, self.drawn].map(u64::to_le_bytes);
        self.drawn += 1;
        xxh3_64(words.as_flattened())
    }

    /// Uniform on `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Uniform on `1..size`: a distance to another place on a circle of at least two.
    pub fn shift(&mut self, size: usize) -> usize {
        1 + self.below(size - 1)
    }
}

/// A random permutation of `0..size` that maps one place, either way, in constant time.
///
/// This is the swap-or-not shuffle of Hoang, Morris and Rogaway. Unlike a Feistel network it fits
/// any size, and is as uniform on three places as on a million.
pub(crate) struct Shuffle {
    size: usize,
    swaps: Box<[Swap; SWAPS]>,
}

/// Pairs the places that add up to `pivot`, and swaps each pair or not by its own coin.
struct Swap {
    pivot: usize,
    /// The coins are a multiply-add-shift hash, so those of any two pairs are independent.
    multiplier: u64,
    addend: u64,
}

impl Shuffle {
    pub fn new(size: usize, draws: &mut Draws) -> Self {
        let swap =
            |_| Swap { pivot: draws.below(size), multiplier: draws.bits(), addend: draws.bits() };
        Self { size, swaps: Box::new(std::array::from_fn(swap)) }
    }

    pub fn apply(&self, place: usize) -> usize {
        self.swaps.iter().fold(place, |place, swap| self.swap(place, swap))
    }

    pub fn undo(&self, place: usize) -> usize {
        self.swaps.iter().rfold(place, |place, swap| self.swap(place, swap))
    }

    fn swap(&self, place: usize, swap: &Swap) -> usize {
        // Both choices are coin tosses, on which a branch would be mispredicted half the time.
        let wrap = std::hint::select_unpredictable(place > swap.pivot, self.size, 0);
        let other = swap.pivot + wrap - place;
        let coin = swap.multiplier.wrapping_mul(place.max(other) as u64).wrapping_add(swap.addend);
        std::hint::select_unpredictable(coin >> 63 == 1, other, place)
    }
}
