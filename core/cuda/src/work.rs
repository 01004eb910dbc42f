//! What an operation can ask of a GPU, and how it learns of the result.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use bluefog_engine::{Fault, Rank};
use bluefog_tensor::{Alias, Device, Region, Stream};
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::driver::{Context, Space};
use crate::kernel::Plan;
use crate::nccl::{Nccl, NcclGroup, UniqueId};
use crate::pool::{DevicePool, Marker};

pub(crate) enum Work {
    Allocate(Space, usize),
    Copy {
        target: Region,
        source: Region,
    },
    /// Builds the communicator of that attempt.
    Init {
        attempt: u64,
        nccl: Arc<Nccl>,
        id: Box<UniqueId>,
        rank: Rank,
        members: Vec<Rank>,
    },
    Group {
        attempt: u64,
        group: NcclGroup,
    },
    /// `after` is the group that brings some of the terms. If that fails, they are not used.
    Mix {
        plan: Plan,
        after: Option<Completion>,
    },
}

pub(crate) enum Progress {
    Waiting,
    /// On a stream, before this point.
    Queued(Arc<Marker>),
    /// With the memory, if that was what was asked for.
    Ended(Result<Option<Region>, Fault>),
}

/// Tells how far a piece of work has come. Dropping it does not stop the work.
#[derive(Clone)]
pub(crate) struct Completion(pub(crate) Arc<Mutex<Progress>>);

impl Completion {
    fn new(stage: Progress) -> Self {
        Self(Arc::new(Mutex::new(stage)))
    }

    pub fn poll(&self) -> Poll<Result<Option<Region>, Fault>> {
        match &*self.0.lock() {
            Progress::Ended(Ok(region)) => Poll::Ready(Ok(region.as_ref().map(Region::share))),
            Progress::Ended(Err(fault)) => Poll::Ready(Err(fault.clone())),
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

/// A device that is in use.
pub(crate) struct Gpu {
    pub device: Device,
    pub connection: Arc<Connection>,
    pub context: Arc<Context>,
    pub pool: Arc<DevicePool>,
    pub submissions: Sender<Submission>,
}

/// One operation's use of one GPU.
pub(crate) struct Access {
    pub gpu: Arc<Gpu>,
    /// The program's stream as it was at the call. All work waits for it.
    pub(crate) ready: Arc<Marker>,
    unfinished: AtomicUsize,
    /// The point on our stream after which the operation's result is whole, once that is known.
    fence: OnceLock<Arc<Marker>>,
}

/// What an exchange needs to give its GPU work, and to be woken when that has moved on.
pub(crate) struct GpuContext {
    pub access: Arc<Access>,
    pub waker: Waker,
}

impl GpuContext {
    pub fn submit(&self, work: Work) -> Completion {
        self.access.submit(work, &self.waker)
    }
}

/// Work on its way to the worker.
pub(crate) struct Submission {
    pub work: Work,
    pub completion: Completion,
    pub access: Arc<Access>,
    pub waker: Waker,
}

impl Access {
    pub(crate) fn new(gpu: Arc<Gpu>, ready: Arc<Marker>) -> Arc<Self> {
        Arc::new(Self { gpu, ready, unfinished: AtomicUsize::new(0), fence: OnceLock::new() })
    }

    /// The same, for an operation that begins with this one.
    pub fn fork(&self) -> Arc<Self> {
        Self::new(self.gpu.clone(), self.ready.clone())
    }

    /// `waker` hears of each change of the completion.
    pub fn submit(self: &Arc<Self>, work: Work, waker: &Waker) -> Completion {
        if let Work::Allocate(space, len) = work
            && let Some(region) = self.gpu.pool.reuse(space, len)
        {
            return Completion::new(Progress::Ended(Ok(Some(region))));
        }
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        let (completion, waker) = (Completion::new(Progress::Waiting), waker.clone());
        let submission =
            Submission { work, completion: completion.clone(), access: self.clone(), waker };
        self.gpu.submissions.send(submission).expect("the worker outlives its GPU");
        completion
    }

    /// Whether any of its work has yet to end.
    pub fn is_working(&self) -> bool {
        self.unfinished.load(Ordering::SeqCst) > 0
    }

    /// Submits work, and waits until it has ended.
    pub async fn run(self: &Arc<Self>, work: Work) -> Result<Option<Region>, Fault> {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let completion = self.submit(work, &waker);
        poll_fn(|_| completion.poll()).await
    }

    /// Says that this is the operation's last work. It takes effect while that is on its stream.
    pub fn set_fence(&self, last: &Completion) {
        if let Progress::Queued(marker) = &*last.0.lock() {
            self.fence.get_or_init(|| marker.clone());
        }
    }

    pub fn has_fence(&self) -> bool {
        self.fence.get().is_some()
    }

    /// Makes later work on `stream` wait for the fence. Returns false if that cannot be done.
    pub fn make_wait(&self, stream: Stream) -> bool {
        let wait = |marker: &Arc<Marker>| self.gpu.context.enter()?.wait(stream, marker);
        self.fence.get().is_some_and(|marker| wait(marker).is_ok())
    }
}

impl Submission {
    /// Lets go of the memory, and only then shows the result.
    pub fn end(self, result: Result<Option<Region>, Fault>) {
        drop(self.work);
        *self.completion.0.lock() = Progress::Ended(result);
        self.access.unfinished.fetch_sub(1, Ordering::SeqCst);
        self.waker.wake();
    }
}
