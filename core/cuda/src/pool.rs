//! A pool of one GPU's memory and events. Returning something to it does not call the driver, so
//! any thread may do that.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_tensor::{Alias, Device, FreeList, Region, Stream, capacity_for};
use parking_lot::Mutex;
use scopeguard::{ScopeGuard, guard};

use crate::driver::{Allocation, Current, Event, Result, Space};

/// Freeing waits for the whole device, so a block is kept until it has been idle for this long.
const KEEP: Duration = Duration::from_secs(30);
/// A request of this size may take any larger block, so there are only as many as are used at once.
const LARGE: usize = 64 << 10;

pub(crate) struct DevicePool {
    device: Device,
    /// By [`Space`].
    free_lists: [Mutex<FreeList<Allocation>>; 2],
    events: Mutex<Vec<Event>>,
}

/// A point in a stream. Its event is not recorded again while anyone may still wait for it.
pub(crate) type Marker = ScopeGuard<Event, Box<dyn FnOnce(Event) + Send + Sync>>;

impl DevicePool {
    pub fn new(device: Device) -> Arc<Self> {
        Arc::new(Self { device, free_lists: Default::default(), events: Mutex::default() })
    }

    /// Marks the end of what `stream` holds now.
    pub fn mark(self: &Arc<Self>, current: &Current, stream: Stream) -> Result<Arc<Marker>> {
        let idle = self.events.lock().pop();
        let event = idle.map_or_else(|| current.new_event(), Ok)?;
        let pool = self.clone();
        let marker: Marker = guard(event, Box::new(move |event| pool.events.lock().push(event)));
        current.record(&marker, stream).map(|()| Arc::new(marker))
    }

    /// `len` bytes with arbitrary contents, if an idle block fits.
    pub fn reuse(self: &Arc<Self>, space: Space, len: usize) -> Option<Region> {
        let least = capacity_for(len)?;
        let most = if least < LARGE { least } else { usize::MAX };
        let (allocation, capacity) = self.free_lists[space as usize].lock().take(least..=most)?;
        Some(self.lend(allocation, space, capacity).slice(0..len))
    }

    /// The same from the driver, which may wait for all that runs on the device.
    pub fn grow(self: &Arc<Self>, current: &Current, space: Space, len: usize) -> Result<Region> {
        let capacity = capacity_for(len).unwrap_or(len);
        let outgrown = self.free_lists[space as usize].lock().take(LARGE..capacity);
        drop(outgrown);
        let allocation = current.allocate(space, capacity).or_else(|_| {
            self.free(Duration::ZERO);
            current.allocate(space, capacity)
        })?;
        Ok(self.lend(allocation, space, capacity).slice(0..len))
    }

    /// Frees what has long been idle. Like `grow`, this may wait for the device.
    pub fn trim(&self) {
        self.free(KEEP);
    }

    fn free(&self, idle_for: Duration) {
        for free_list in &self.free_lists {
            std::iter::from_fn(|| free_list.lock().expired(Instant::now(), idle_for))
                .for_each(drop);
        }
    }

    fn lend(self: &Arc<Self>, allocation: Allocation, space: Space, capacity: usize) -> Region {
        let (span, pool) = ((allocation.address(), capacity), self.clone());
        let give_back = move |it| pool.free_lists[space as usize].lock().put(capacity, it);
        let device = (space == Space::Device).then_some(self.device);
        // SAFETY: the allocation owns the bytes, and comes back only when the region has been dropped.
        unsafe { Region::from_raw_on(device, [span], guard(allocation, give_back)) }
    }
}
