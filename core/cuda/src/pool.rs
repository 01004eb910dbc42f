//! A pool of one GPU's memory and events. Returning something to it does not call the driver, so
//! any thread may do that.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_tensor::{Alias, Device, FreeList, Region, capacity_for};
use parking_lot::Mutex;
use scopeguard::{ScopeGuard, guard};

use crate::driver::{Allocation, Current, Event, Reach, Result, Space};

/// Freeing waits for the whole device, so a block is kept until it has been idle for this long.
const KEEP: Duration = Duration::from_secs(30);
/// A request of this size may take any larger block, so there are only as many as are used at once.
const LARGE: usize = 64 << 10;
/// Smaller blocks, such as kernels' plans, are made this many bytes at a time, and never freed. A
/// program that runs ahead of its GPU needs many at once.
const SLAB: usize = 1 << 20;

/// An allocation, and where the block begins in it.
type Block = (Arc<Allocation>, usize);

pub(crate) struct DevicePool {
    device: Device,
    /// By [`Space`], the small blocks and then the large ones.
    free_lists: [[Mutex<FreeList<Block>>; 2]; 2],
    /// With the time of its last use.
    workspace: Mutex<Option<(Region, Instant)>>,
    events: Mutex<Vec<Event>>,
}

/// A point in a stream. Its event is not recorded again while anyone may still wait for it.
pub(crate) type Marker = ScopeGuard<Event, Box<dyn FnOnce(Event) + Send + Sync>>;

impl DevicePool {
    pub fn new(device: Device) -> Arc<Self> {
        let (free_lists, workspace, events) = Default::default();
        Arc::new(Self { device, free_lists, workspace, events })
    }

    /// Marks the end of the work that has been queued so far.
    pub fn mark(self: &Arc<Self>, current: &Current, reach: Reach) -> Result<Arc<Marker>> {
        let idle = self.events.lock().pop();
        let event = idle.map_or_else(|| current.new_event(), Ok)?;
        let pool = self.clone();
        let marker: Marker = guard(event, Box::new(move |event| pool.events.lock().push(event)));
        current.record(&marker, reach).map(|()| Arc::new(marker))
    }

    fn free_list(&self, space: Space, capacity: usize) -> &Mutex<FreeList<Block>> {
        &self.free_lists[space as usize][usize::from(capacity >= LARGE)]
    }

    /// At least `len` bytes with arbitrary contents, if an idle block fits.
    pub fn reuse(self: &Arc<Self>, space: Space, len: usize) -> Option<Region> {
        let least = capacity_for(len)?;
        let most = if least < LARGE { least } else { usize::MAX };
        let (block, capacity) = self.free_list(space, least).lock().take(least..=most)?;
        Some(self.lend(block, space, capacity))
    }

    /// The same from the driver, which may wait for all that runs on the device.
    pub fn grow(self: &Arc<Self>, current: &Current, space: Space, len: usize) -> Result<Region> {
        let capacity = capacity_for(len).unwrap_or(len);
        let free_list = self.free_list(space, capacity);
        let outgrown = free_list.lock().take(LARGE..capacity);
        drop(outgrown);
        let count = if capacity < LARGE { SLAB / capacity } else { 1 };
        let allocate = || current.allocate(space, count * capacity);
        let allocation = Arc::new(allocate().or_else(|_| {
            self.free(Duration::ZERO);
            allocate()
        })?);
        (1..count)
            .for_each(|at| free_list.lock().put(capacity, (allocation.clone(), at * capacity)));
        Ok(self.lend((allocation, 0), space, capacity))
    }

    /// The *workspace*, if it has `len` bytes. It is one block on the device that all exchanges
    /// share, even while they are in flight. Each must put all its work on it on the main stream in
    /// one go, so that the stream has done with it before the next begins.
    pub fn workspace(&self, len: usize) -> Option<Region> {
        let mut workspace = self.workspace.lock();
        // One that is too small goes back to the pool, where a larger one may replace it.
        workspace.take_if(|(block, _)| block.len() < len);
        workspace.as_ref().map(|(block, _)| block.share())
    }

    pub fn set_workspace(&self, block: &Region) {
        let _earlier = self.workspace.lock().replace((block.share(), Instant::now()));
    }

    /// Frees what has long been idle. Like `grow`, this may wait for the device.
    pub fn trim(&self) {
        self.free(KEEP);
    }

    fn free(&self, idle_for: Duration) {
        let workspace = self.workspace.lock().take_if(|(_, used)| used.elapsed() >= idle_for);
        drop(workspace);
        for [_, large] in &self.free_lists {
            std::iter::from_fn(|| large.lock().expired(Instant::now(), idle_for)).for_each(drop);
        }
    }

    fn lend(self: &Arc<Self>, block: Block, space: Space, capacity: usize) -> Region {
        let (span, pool) = ((block.0.address().wrapping_add(block.1), capacity), self.clone());
        let give_back = move |it| pool.free_list(space, capacity).lock().put(capacity, it);
        let device = (space == Space::Device).then_some(self.device);
        // SAFETY: the block owns the bytes, and comes back only when the region has been dropped.
        unsafe { Region::from_raw_on(device, [span], guard(block, give_back)) }
    }
}
