//! The GPU side of one call: the engine asks it for memory, copies, sums and each exchange's payloads.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker, ready};

use bluefog_engine::wire::DirectOffer;
use bluefog_engine::{Call, Collective, DeviceCall, DeviceFuture, DevicePayloads, Fault, Rank};
use bluefog_tensor::{Alias, DType, Device, Region, Stream};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::collective;
use crate::connection::{Connection, view_of};
use crate::driver::Space;
use crate::fallback::FallbackReason;
use crate::group::data_type;
use crate::kernel::Plan;
use crate::launch_queue::LaunchQueue;
use crate::payloads::CudaPayloads;
use crate::route::NcclOffer;
use crate::work::{Access, GpuContext, Sequence, Work};

/// For each device that the program gave a stream for: its use, or why it could not be opened.
type Accesses = SmallVec<[(Device, Result<Arc<Access>, Fault>); 1]>;

pub(crate) struct CudaCall {
    pub accesses: Accesses,
    /// Why the whole call keeps off NCCL, if it does.
    pub fallback: Option<FallbackReason>,
    /// The program's stream, if the call may use NCCL and must keep order with the program's own.
    pub ordered_stream: Option<Stream>,
    /// The communicator at its start. If that fails, even before the call's first transfer, so does
    /// the call.
    pub attempt: u64,
    pub connection: Arc<Connection>,
    pub launches: Arc<Mutex<LaunchQueue>>,
    /// The engine's id for the call, under which the launch queue knows it too.
    pub id: OnceLock<u64>,
    /// Whether it has offered a collective that has yet to end.
    pub has_promised: AtomicBool,
    /// The unfinished work of its last exchange, for the next to go on from.
    pub ahead: Arc<Mutex<Sequence>>,
}

impl CudaCall {
    /// For an operation of this crate's own: its use of `device`.
    pub fn access_of(call: &Call, device: Device) -> Result<&Arc<Access>, Fault> {
        let own = (call.device(device)? as &dyn std::any::Any).downcast_ref::<Self>();
        Ok(own.expect("the backend is this crate's").access(device))
    }

    /// Whether it can use NCCL on `device`. It is pending while the ranks connect their GPUs.
    fn poll_usable(&self, device: Device, waker: &Waker) -> Poll<Result<bool, Fault>> {
        if let Some(reason) = self.fallback {
            self.connection.log_fallback(reason);
            return Poll::Ready(Ok(false));
        }
        self.connection.poll_usable(self.attempt, device, waker).map(|usable| match usable {
            // After a loss that the job survives, this call goes through the host.
            Err(fault) if fault.is_absence() => Ok(false),
            usable => usable,
        })
    }

    fn is_whole_communicator(&self, members: &[Rank]) -> bool {
        let membership = self.connection.context.membership();
        let view = membership.view_numbered(view_of(self.attempt));
        view.is_some_and(|view| view.members().eq(members.iter().copied()))
    }

    fn opened(&self) -> impl Iterator<Item = &Arc<Access>> {
        self.accesses.iter().flat_map(|(_, access)| access)
    }

    fn access(&self, device: Device) -> &Arc<Access> {
        let access = self.opened().find(|access| access.gpu.device == device);
        access.expect("the engine asks only for devices that the call uses")
    }

    /// The GPU on which it may use NCCL.
    pub fn nccl_access(&self) -> Option<&Arc<Access>> {
        self.opened().next().filter(|_| self.fallback.is_none())
    }

    fn id(&self) -> u64 {
        *self.id.get().expect("the call has started")
    }

    fn run(&self, device: Device, work: Work) -> DeviceFuture<'_, ()> {
        Box::pin(async move { self.access(device).run(work).await.map(drop) })
    }
}

impl DeviceCall for CudaCall {
    fn check(&self) -> Result<(), Fault> {
        self.accesses.iter().try_for_each(|(_, access)| access.clone().map(drop))
    }

    fn uses(&self, device: Device) -> bool {
        self.opened().any(|access| access.gpu.device == device)
    }

    fn start(&self, id: u64, history: u64, waker: Waker) {
        self.id.get_or_init(|| id);
        if let Some(access) = self.nccl_access() {
            self.launches.lock().enter(id, history, access.clone(), waker);
        }
    }

    fn end(&self, fault: Option<&Fault>) {
        // The other members may have launched their parts, which would wait for ever.
        if let Some(fault) = fault.filter(|_| self.has_promised.load(Ordering::Relaxed)) {
            self.connection.fail(self.attempt, fault);
        }
        self.launches.lock().leave(self.id());
    }

    fn poll_payloads(
        &self,
        device: Device,
        has_edges: bool,
        waker: &Waker,
    ) -> Poll<Result<Box<dyn DevicePayloads>, Fault>> {
        let uses_nccl = has_edges && ready!(self.poll_usable(device, waker))?;
        let gpu = GpuContext { access: self.access(device).clone(), waker: waker.clone() };
        let (attempt, launches) = (uses_nccl.then_some(self.attempt), self.launches.clone());
        let payloads = CudaPayloads::new(gpu, attempt, self.id(), launches, self.ahead.clone());
        Poll::Ready(Ok(Box::new(payloads)))
    }

    fn poll_offer(
        &self,
        device: Device,
        collective: Collective,
        members: &[Rank],
        waker: &Waker,
    ) -> Poll<Result<Option<DirectOffer>, Fault>> {
        let can_add = |dtype| data_type(dtype).is_some();
        let is_possible = members.len() > 1
            && !matches!(collective, Collective::Allreduce { dtype, .. } if !can_add(dtype))
            && self.is_whole_communicator(members)
            && ready!(self.poll_usable(device, waker))?;
        let history = is_possible.then(|| self.launches.lock().begin_step(self.id())).flatten();
        self.has_promised.store(history.is_some(), Ordering::Relaxed);
        let attempt = self.attempt;
        Poll::Ready(Ok(history.map(|history| bytemuck::cast(NcclOffer { attempt, history }))))
    }

    fn revoke_offer(&self) {
        self.has_promised.store(false, Ordering::Relaxed);
        self.launches.lock().end_step(self.id(), false);
    }

    fn run_collective(
        &self,
        collective: Collective,
        members: usize,
        input: Region,
        output: Region,
        is_last: bool,
    ) -> DeviceFuture<'_, ()> {
        Box::pin(async move {
            let (id, launches) = (self.id(), &self.launches);
            let gpu = self.nccl_access().expect("it has made an offer").context().await;
            launches.lock().owe(id);
            poll_fn(|_| if launches.lock().is_first(id) { Poll::Ready(()) } else { Poll::Pending })
                .await;
            let work =
                collective::launch(&gpu, self.attempt, members, collective, [input, output]).await;
            launches.lock().end_step(id, is_last);
            let work = work?;
            poll_fn(|_| if gpu.access.is_working() { Poll::Pending } else { Poll::Ready(()) })
                .await;
            work.is_done()?;
            self.has_promised.store(false, Ordering::Relaxed);
            Ok(())
        })
    }

    fn allocate(&self, device: Device, len: usize, on_host: bool) -> DeviceFuture<'_, Region> {
        let work = Work::Allocate(if on_host { Space::Pinned } else { Space::Device }, len);
        Box::pin(async move {
            Ok(self.access(device).run(work).await?.expect("it gives a region").slice(0..len))
        })
    }

    fn copy(&self, device: Device, target: Region, source: Region) -> DeviceFuture<'_, ()> {
        let is_within = target.device() == source.device();
        let work = match is_within && (target.is_scattered() || source.is_scattered()) {
            true => Work::Kernel { plan: Plan::pack(vec![source], vec![target]), after: None },
            false => Work::Copy { target, source },
        };
        self.run(device, work)
    }

    fn mix(
        &self,
        device: Device,
        dtype: DType,
        terms: Vec<(Region, f64)>,
        output: Region,
    ) -> DeviceFuture<'_, ()> {
        let plan = Plan::mix(dtype, terms, output.share(), output);
        self.run(device, Work::Kernel { plan, after: None })
    }

    fn is_working(&self) -> bool {
        self.opened().any(|access| access.is_working())
    }

    fn is_queued(&self) -> bool {
        self.opened().any(|access| access.has_fence())
    }

    fn make_wait(&self, stream: Stream) -> bool {
        self.opened().any(|access| access.make_wait(stream))
    }

    fn note_wait(&self) {
        self.opened().for_each(|access| access.is_awaited.store(true, Ordering::Relaxed));
    }

    fn has_launched(&self) -> bool {
        self.ordered_stream.is_none()
            || self.launches.lock().urge(self.id())
                && self.opened().all(|access| access.has_queued_groups())
    }

    fn keep_order(&self) -> bool {
        let ordered = self.nccl_access().zip(self.ordered_stream);
        ordered.is_none_or(|(access, stream)| access.make_wait_for_groups(stream))
    }

    fn describe(&self) -> String {
        let devices: Vec<_> = self.accesses.iter().map(|it| format!("cuda:{}", it.0)).collect();
        format!("device: {}; {}", devices.join(", "), self.connection.describe())
    }
}
