//! What an operation can ask of a GPU, and how it learns of the result.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::stock::Marker;
use super::{Gpu, Group, Nccl, Plan, Space, Stream, UniqueId};
use crate::{Fault, Rank, Region};

pub(crate) enum Work {
    Allocate(Space, usize),
    Copy {
        target: Region,
        source: Region,
    },
    /// Builds the communicator of that attempt.
    Join {
        attempt: u64,
        nccl: Arc<Nccl>,
        id: Box<UniqueId>,
        rank: Rank,
        members: Vec<Rank>,
    },
    Group {
        attempt: u64,
        group: Group,
    },
    /// `after` is the group that brings some of the terms. If that fails, they are not used.
    Mix {
        plan: Plan,
        after: Option<Receipt>,
    },
}

pub(super) enum Stage {
    Waiting,
    /// On a stream, before this point.
    Queued(Arc<Marker>),
    /// With the memory, if that was what was asked for.
    Ended(Result<Option<Region>, Fault>),
}

/// Tells how far a piece of work has come. Dropping it does not stop the work.
#[derive(Clone)]
pub(crate) struct Receipt(pub(super) Arc<Mutex<Stage>>);

impl Receipt {
    fn new(stage: Stage) -> Self {
        Self(Arc::new(Mutex::new(stage)))
    }

    pub fn poll(&self) -> Poll<Result<Option<Region>, Fault>> {
        match &*self.0.lock() {
            Stage::Ended(Ok(region)) => Poll::Ready(Ok(region.as_ref().map(Region::share))),
            Stage::Ended(Err(fault)) => Poll::Ready(Err(fault.clone())),
            _ => Poll::Pending,
        }
    }

    pub fn is_done(&self) -> Result<bool, Fault> {
        Ok(self.poll()?.is_ready())
    }

    /// The memory of an allocation, once it is there.
    pub fn region(&self) -> Result<Option<Region>, Fault> {
        Ok(if let Poll::Ready(region) = self.poll()? { region } else { None })
    }
}

/// One operation's use of one GPU.
pub(crate) struct Access {
    pub gpu: Arc<Gpu>,
    /// The program's stream as it was at the call. All work waits for it.
    pub(super) ready: Arc<Marker>,
    pub(super) unfinished: AtomicUsize,
}

/// Work on its way to the worker.
pub(super) struct Order {
    pub work: Work,
    pub receipt: Receipt,
    pub access: Arc<Access>,
    pub waker: Waker,
}

/// The point after which an operation's result is whole.
pub(crate) struct Fence(Arc<Gpu>, Arc<Marker>);

impl Fence {
    /// Makes later work on `stream` wait for the result. Returns false if that failed.
    pub fn guard(&self, stream: Stream) -> bool {
        let Self(gpu, marker) = self;
        gpu.context.enter().and_then(|current| current.wait(stream, marker.event())).is_ok()
    }
}

impl Access {
    pub(super) fn new(gpu: Arc<Gpu>, ready: Arc<Marker>) -> Arc<Self> {
        Arc::new(Self { gpu, ready, unfinished: AtomicUsize::new(0) })
    }

    /// The same, for an operation that begins with this one.
    pub fn fork(&self) -> Arc<Self> {
        Self::new(self.gpu.clone(), self.ready.clone())
    }

    /// `waker` hears of each change of the receipt.
    pub fn submit(self: &Arc<Self>, work: Work, waker: &Waker) -> Receipt {
        if let Work::Allocate(space, len) = work
            && let Some(region) = self.gpu.stock.reuse(space, len)
        {
            return Receipt::new(Stage::Ended(Ok(Some(region))));
        }
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        let (receipt, waker) = (Receipt::new(Stage::Waiting), waker.clone());
        let order = Order { work, receipt: receipt.clone(), access: self.clone(), waker };
        self.gpu.orders.send(order).expect("the worker outlives its GPU");
        receipt
    }

    /// Whether any of its work has yet to end.
    pub fn is_working(&self) -> bool {
        self.unfinished.load(Ordering::SeqCst) > 0
    }

    /// The end of the receipt's work, while that is on its stream.
    pub fn fence(&self, receipt: &Receipt) -> Option<Fence> {
        match &*receipt.0.lock() {
            Stage::Queued(marker) => Some(Fence(self.gpu.clone(), marker.clone())),
            _ => None,
        }
    }
}

impl Order {
    /// Lets go of the memory, and only then shows the result.
    pub fn end(self, result: Result<Option<Region>, Fault>) {
        drop(self.work);
        *self.receipt.0.lock() = Stage::Ended(result);
        self.access.unfinished.fetch_sub(1, Ordering::SeqCst);
        self.waker.wake();
    }
}
