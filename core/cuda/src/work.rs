//! What an operation can ask of a GPU, and how it learns of the result.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use bluefog_engine::{Fault, Rank};
use bluefog_tensor::{Alias, Device, Region, Stream};
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::driver::{Context, Reach, Space};
use crate::group::NcclGroup;
use crate::kernel::Plan;
use crate::nccl::{Nccl, UniqueId};
use crate::pool::{DevicePool, Marker};

pub(crate) enum Work {
    /// Gives at least so many bytes.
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
    /// `after` is the work that prepares what it sends. If that fails, so does the communicator.
    Group {
        attempt: u64,
        group: NcclGroup,
        after: Option<Completion>,
    },
    /// `after` is the group that brings some of the terms. If that fails, they are not used.
    Kernel {
        plan: Plan,
        after: Option<Completion>,
    },
    /// Finalizes the communicator, as the process ends.
    Close,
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

    /// An allocation that needed no work.
    pub fn of(region: Region) -> Self {
        Self::new(Progress::Ended(Ok(Some(region))))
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

    /// Whether it is on its stream, or has ended.
    pub fn is_queued(&self) -> bool {
        !matches!(*self.0.lock(), Progress::Waiting)
    }

    fn marker(&self) -> Option<Arc<Marker>> {
        if let Progress::Queued(marker) = &*self.0.lock() { Some(marker.clone()) } else { None }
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
    /// See [`Operation::ordered`](bluefog_engine::Operation::ordered).
    is_ordered: bool,
    /// Whether the program is waiting for the operation to end.
    pub is_awaited: AtomicBool,
    unfinished: AtomicUsize,
    last_group: Mutex<Option<Completion>>,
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

    /// The [workspace](DevicePool::workspace), or a larger block that the caller should make that.
    pub fn workspace(&self, len: usize) -> Completion {
        let block = self.access.gpu.pool.workspace(len);
        block.map_or_else(|| self.submit(Work::Allocate(Space::Device, len)), Completion::of)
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
    pub(crate) fn new(gpu: Arc<Gpu>, ready: Arc<Marker>, is_ordered: bool) -> Arc<Self> {
        let (is_awaited, unfinished, last_group, fence) = Default::default();
        Arc::new(Self { gpu, ready, is_ordered, is_awaited, unfinished, last_group, fence })
    }

    /// The same, for an operation that begins with this one.
    pub fn fork(&self) -> Arc<Self> {
        Self::new(self.gpu.clone(), self.ready.clone(), false)
    }

    /// `waker` hears of each change of the completion.
    pub fn submit(self: &Arc<Self>, work: Work, waker: &Waker) -> Completion {
        if let Work::Allocate(space, len) = work
            && let Some(region) = self.gpu.pool.reuse(space, len)
        {
            return Completion::of(region);
        }
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        let (completion, waker) = (Completion::new(Progress::Waiting), waker.clone());
        if matches!(work, Work::Group { .. }) {
            *self.last_group.lock() = Some(completion.clone());
        }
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
        let completion = self.context().await.submit(work);
        poll_fn(|_| completion.poll()).await
    }

    /// With the waker of the operation that awaits this.
    pub async fn context(self: &Arc<Self>) -> GpuContext {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        GpuContext { access: self.clone(), waker }
    }

    /// Says that this is the operation's last work. It takes effect while that is on its stream.
    pub fn set_fence(&self, last: &Completion) {
        if let Some(marker) = last.marker() {
            self.fence.get_or_init(|| marker);
        }
    }

    pub fn has_fence(&self) -> bool {
        self.fence.get().is_some()
    }

    /// Makes later work on `stream` wait for the fence. Returns false if that cannot be done.
    pub fn make_wait(&self, stream: Stream) -> bool {
        self.fence.get().is_some_and(|marker| self.wait_for(marker, stream))
    }

    /// Whether all the groups that it has submitted are on their stream.
    pub fn has_queued_groups(&self) -> bool {
        self.last_group.lock().as_ref().is_none_or(Completion::is_queued)
    }

    /// Makes later work wait for those groups. Returns false if that cannot be done.
    pub fn make_wait_for_groups(&self, stream: Stream) -> bool {
        let marker = self.last_group.lock().as_ref().and_then(Completion::marker);
        marker.is_none_or(|marker| self.wait_for(&marker, stream))
    }

    fn wait_for(&self, marker: &Marker, stream: Stream) -> bool {
        let reach = if self.is_ordered { Reach::Device(stream) } else { Reach::Stream(stream) };
        self.gpu.context.enter().and_then(|current| current.wait(reach, marker)).is_ok()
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

/// Work that has gone to the main stream, in order.
#[derive(Default)]
pub(crate) struct Sequence {
    pub all: Vec<Completion>,
    /// The last NCCL group among it. If an earlier one fails, so does this.
    pub group: Option<Completion>,
    /// The communicator of that group.
    pub attempt: Option<u64>,
}

impl Sequence {
    pub fn launch(&mut self, gpu: &GpuContext, attempt: u64, group: NcclGroup) {
        let after = self.all.last().cloned();
        self.all.push(gpu.submit(Work::Group { attempt, group, after }));
        (self.group, self.attempt) = (self.all.last().cloned(), Some(attempt));
    }

    /// The plan is made void if a group before it fails.
    pub fn run(&mut self, gpu: &GpuContext, plan: Plan) {
        self.all.push(gpu.submit(Work::Kernel { plan, after: self.group.clone() }));
    }

    /// Whether all has ended well. It gives the first failure, even if later work has not ended.
    pub fn is_done(&self) -> Result<bool, Fault> {
        self.all.iter().try_fold(true, |all, work| Ok(work.is_done()? && all))
    }
}
