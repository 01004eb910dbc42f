//! The GPU side of one call: the engine asks it for memory, copies, sums and each exchange's payloads.

use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker, ready};

use bluefog_engine::{DeviceCall, DeviceFuture, DevicePayloads, Fault};
use bluefog_tensor::{DType, Device, Region, Stream};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::connection::Connection;
use crate::driver::Space;
use crate::fallback::FallbackReason;
use crate::kernel::Plan;
use crate::launch_queue::LaunchQueue;
use crate::payloads::CudaPayloads;
use crate::work::{Access, GpuContext, Work};

/// For each device that the program gave a stream for: its use, or why it could not be opened.
type Accesses = SmallVec<[(Device, Result<Arc<Access>, Fault>); 1]>;

pub(crate) struct CudaCall {
    pub accesses: Accesses,
    /// Why the whole call keeps off NCCL, if it does.
    pub fallback: Option<FallbackReason>,
    /// The communicator at its start. If that fails, even before the call's first transfer, so does
    /// the call.
    pub attempt: u64,
    pub connection: Arc<Connection>,
    pub launches: Arc<Mutex<LaunchQueue>>,
    /// The engine's id for the call, under which the launch queue knows it too.
    pub id: OnceLock<u64>,
}

impl CudaCall {
    fn opened(&self) -> impl Iterator<Item = &Arc<Access>> {
        self.accesses.iter().flat_map(|(_, access)| access)
    }

    pub fn access(&self, device: Device) -> &Arc<Access> {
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

    fn end(&self) {
        self.launches.lock().leave(self.id());
    }

    fn poll_payloads(
        &self,
        device: Device,
        has_edges: bool,
        waker: &Waker,
    ) -> Poll<Result<Box<dyn DevicePayloads>, Fault>> {
        let uses_nccl = match self.fallback {
            _ if !has_edges => false,
            Some(reason) => {
                self.connection.log_fallback(reason);
                false
            }
            None => match ready!(self.connection.poll_usable(self.attempt, device, waker)) {
                // After a loss that the job survives, this call goes through the host.
                Err(fault) if fault.is_absence() => false,
                is_usable => is_usable?,
            },
        };
        let gpu = GpuContext { access: self.access(device).clone(), waker: waker.clone() };
        let attempt = uses_nccl.then_some(self.attempt);
        Poll::Ready(Ok(Box::new(CudaPayloads::new(gpu, attempt, self.id(), self.launches.clone()))))
    }

    fn allocate(&self, device: Device, len: usize, on_host: bool) -> DeviceFuture<'_, Region> {
        let work = Work::Allocate(if on_host { Space::Pinned } else { Space::Device }, len);
        Box::pin(
            async move { Ok(self.access(device).run(work).await?.expect("it gives a region")) },
        )
    }

    fn copy(&self, device: Device, target: Region, source: Region) -> DeviceFuture<'_, ()> {
        self.run(device, Work::Copy { target, source })
    }

    fn mix(
        &self,
        device: Device,
        dtype: DType,
        terms: Vec<(Region, f64)>,
        output: Region,
    ) -> DeviceFuture<'_, ()> {
        self.run(device, Work::Mix { plan: Plan::new(dtype, terms, 0, output), after: None })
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

    fn describe(&self) -> String {
        let devices: Vec<_> = self.accesses.iter().map(|it| format!("cuda:{}", it.0)).collect();
        format!("device: {}; {}", devices.join(", "), self.connection.describe())
    }
}
