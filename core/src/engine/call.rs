//! What an operation's body can ask of the engine. `device/local.rs` has more.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake};

use parking_lot::{Mutex, MutexGuard};

use super::device::Streams;
use super::{Among, Exchange, Participants, Place};
use crate::gpu::Fence;
use crate::wire::{Key, shortened};
use crate::{Device, Error, Fault, Outcome, Rank, Region};

/// The peers whose edges have dropped out of an exchange.
pub(crate) type Dropped = Vec<Rank>;

#[derive(Default)]
pub(super) enum Turn {
    #[default]
    Operation,
    Asked(Exchange),
    Answered(Result<Dropped, Fault>),
    Finished(Result<Outcome, Error>),
}

/// What an operation is given when it starts.
pub(super) struct Start {
    pub place: Arc<Place>,
    pub id: u64,
    pub key: Option<Key>,
    pub streams: Option<Box<Streams>>,
    pub among: Option<Among>,
    pub stamp: u64,
}

#[derive(Default)]
pub(super) struct Shared {
    pub start: OnceLock<Start>,
    pub turn: Mutex<Turn>,
    pub party: Mutex<Participants>,
    pub fence: OnceLock<Fence>,
    pub standing: OnceLock<[u64; 2]>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if let Some(start) = self.start.get() {
            start.place.woken.lock().push(start.id);
        }
    }
}

/// An operation's view of the engine.
pub(crate) struct Call(pub(super) Arc<Shared>);

impl Call {
    pub(super) fn start(&self) -> &Start {
        self.0.start.get().expect("an operation runs only once started")
    }

    pub fn place(&self) -> &Arc<Place> {
        &self.start().place
    }

    /// The same on all ranks, for a call that all make.
    pub fn key(&self) -> Option<Key> {
        self.start().key
    }

    pub fn rank(&self) -> Rank {
        self.place().rank
    }

    pub fn size(&self) -> usize {
        self.place().size
    }

    /// Runs the next step, which must be awaited at once. Both ends of an edge must have run the
    /// same number of steps before.
    ///
    /// This is no `async fn`, whose future would keep room for the exchange. Futures above 1 KiB
    /// miss the allocator's fast path, which shows in a small call.
    pub fn exchange(&self, exchange: Exchange) -> impl Future<Output = Result<Dropped, Fault>> {
        let (asked, on_gpu) = match exchange.device() {
            None => (self.ask(exchange), None),
            Some(device) => (Ok(()), Some(Box::pin(self.ask_with_permit(device, exchange)))),
        };
        async move {
            asked?;
            if let Some(asking) = on_gpu {
                asking.await?;
            }
            poll_fn(|_| match &*self.0.turn.lock() {
                Turn::Answered(result) => Poll::Ready(result.clone()),
                _ => Poll::Pending,
            })
            .await
        }
    }

    async fn ask_with_permit(&self, device: Device, mut exchange: Exchange) -> Result<(), Fault> {
        exchange.permit = Some(self.permit(device, !exchange.actions.is_empty()).await?);
        self.ask(exchange)
    }

    fn ask(&self, exchange: Exchange) -> Result<(), Fault> {
        if self.among().is_some() && self.party().is_stale() {
            return Err(Fault::Regrouped);
        }
        *self.0.turn.lock() = Turn::Asked(exchange);
        Ok(())
    }

    /// Which ranks it is for, if it is a collective.
    pub fn among(&self) -> Option<&Among> {
        self.start().among.as_ref()
    }

    /// For a drain, once this rank's other calls have ended: how many calls it has made, and how
    /// many ranks were draining before it.
    pub fn standing(&self) -> Option<[u64; 2]> {
        self.0.standing.get().copied()
    }

    pub fn stamp(&self) -> u64 {
        self.start().stamp
    }

    pub fn party(&self) -> MutexGuard<'_, Participants> {
        self.0.party.lock()
    }

    pub fn is_absent(&self, rank: Rank) -> bool {
        self.place().roster.lock().is_absent(rank)
    }

    /// Waits for news of absences, until `test` gives something.
    pub async fn until<T>(&self, test: impl Fn(&Self) -> Option<T>) -> T {
        poll_fn(|_| test(self).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Host memory with arbitrary contents.
    pub fn allocate(&self, len: usize) -> Result<Region, Fault> {
        let region = self.place().pool.allocate(len);
        region.map_err(|error| self.refuse(format!("cannot allocate {len} bytes: {error}")))
    }

    /// The fault for bad arguments.
    pub fn refuse(&self, reason: impl Into<String>) -> Fault {
        Fault::Refused { rank: self.rank(), reason: shortened(reason.into()) }
    }

    /// Refuses an index that is not below `count`; `role` says which argument gave it.
    pub fn check_index(&self, role: &str, index: usize, count: usize) -> Result<(), Fault> {
        if index < count {
            return Ok(());
        }
        Err(self.refuse(format!("{role} {index} is out of range: the job has 0 to {}", count - 1)))
    }
}
