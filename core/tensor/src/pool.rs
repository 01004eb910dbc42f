//! Recycled memory for large results: faulting in fresh pages costs more than the exchange.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use crate::{Alias, FreeList, Region, capacity_for};

/// How long a block may lie unused before it goes back to the system.
const KEEP: Duration = Duration::from_secs(5);

/// Hands out blocks and takes them back when they are dropped.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<FreeList<MmapMut>>>);

impl Pool {
    /// Results of this many bytes or more are worth recycling.
    pub const THRESHOLD: usize = 128 << 10;
    /// Idle memory beyond this is given back as soon as a request finds no block to fit.
    const SPARE: usize = 256 << 20;

    /// `len` adjoining bytes with arbitrary contents, aligned for any element.
    #[allow(unsafe_code)]
    pub fn allocate(&self, len: usize) -> io::Result<Region> {
        if len < Self::THRESHOLD {
            return Ok(Region::from_vec(vec![0u128; len.div_ceil(16)]).slice(0..len));
        }
        let (mut map, pool) = (self.take(len)?, self.clone());
        let span = (map.as_mut_ptr(), len);
        // Giving back never waits: in a forked child the lock's holder may be gone.
        let block = scopeguard::guard(map, move |map| {
            _ = pool.0.try_lock().map(|mut free_list| free_list.put(map.len(), map));
        });
        // SAFETY: the block is the owner, and moving it does not move its bytes.
        Ok(unsafe { Region::from_raw([span], block) })
    }

    fn take(&self, len: usize) -> io::Result<MmapMut> {
        let capacity = capacity_for(len).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut free_list = self.0.lock();
        if let Some((map, _)) = free_list.take(capacity..=capacity) {
            return Ok(map);
        }
        while free_list.bytes > Self::SPARE {
            free_list.expired(Instant::now(), Duration::ZERO);
        }
        // Only advice: small pages work too.
        MmapMut::map_anon(capacity).inspect(|map| _ = map.advise(Advice::HugePage))
    }

    /// Gives back the blocks that nobody has wanted for a while.
    pub fn trim(&self, now: Instant) {
        let mut free_list = self.0.lock();
        while free_list.expired(now, KEEP).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_once_dropped() {
        let pool = Pool::default();
        let first = pool.allocate(1_000_000).unwrap();
        let address = first.run_at(0).0;
        let second = pool.allocate(1_000_000).unwrap();
        assert_ne!(second.run_at(0).0, address);
        drop(first);
        assert_eq!(pool.allocate(999_000).unwrap().run_at(0).0, address);
    }

    #[test]
    fn idle_memory_is_bounded_and_given_back() {
        let pool = Pool::default();
        for megabytes in 1..200 {
            drop(pool.allocate(megabytes << 20).unwrap());
        }
        assert!(pool.0.lock().bytes <= 2 * Pool::SPARE);
        pool.trim(Instant::now() + 2 * KEEP);
        assert_eq!(pool.0.lock().bytes, 0);
    }

    #[test]
    fn an_absurd_length_is_an_error() {
        assert!(Pool::default().allocate(usize::MAX - 5).is_err());
        assert!(Pool::default().allocate(1 << 60).is_err());
    }
}
