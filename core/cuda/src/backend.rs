//! The GPUs of one rank. This file opens each on first use, and passes the engine's news of peers
//! on to the NCCL connection.

use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use bluefog_engine::{DeviceBackend, Fault, Operation, RankContext};
use bluefog_membership::View;
use bluefog_tensor::{Device, Stream};
use parking_lot::Mutex;

use crate::call::CudaCall;
use crate::connect::connect;
use crate::connection::{Connection, GpuSettings, Stage, VIEW_SHIFT};
use crate::driver::{Context, Reach};
use crate::fallback::FallbackReason;
use crate::launch_queue::LaunchQueue;
use crate::pool::DevicePool;
use crate::work::{Access, Gpu, Work};
use crate::worker::Worker;

/// The GPUs of one rank.
pub struct Cuda {
    connection: Arc<Connection>,
    launches: Arc<Mutex<LaunchQueue>>,
    open: Mutex<Vec<Arc<Gpu>>>,
    /// The access of the first call that could use NCCL. Its GPU is the one that NCCL serves.
    first_access: OnceLock<Arc<Access>>,
}

impl Cuda {
    /// `wake` must wake whichever thread drives the engine.
    pub fn new(context: Arc<RankContext>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (launches, open, first_access) = Default::default();
        let connection = Arc::new(Connection::new(context, wake));
        Self { connection, launches, open, first_access }
    }

    /// Applies to operations that start from now on.
    pub fn set_settings(&self, settings: GpuSettings) {
        *self.connection.settings() = settings;
    }

    /// Whether the ranks have decided against NCCL.
    pub fn has_refused_nccl(&self) -> bool {
        self.connection.stage() == Stage::Off
    }

    /// Whether NCCL is building the communicator, for which the peers need this rank.
    pub fn is_connecting(&self) -> bool {
        self.connection.stage() == Stage::Connecting
    }

    /// Whether this rank has a communicator, and other ranks are in it.
    pub fn is_connected(&self) -> bool {
        self.connection.stage() == Stage::Ready && self.first_access.get().is_some()
    }

    /// Begins to finalize the communicator, as all its members must. Later calls go through the
    /// host. The function that it returns tells whether that has ended.
    pub fn close(&self) -> impl Fn() -> bool + use<> {
        self.connection.advance(self.attempt(), Stage::Off);
        let closing =
            self.first_access.get().map(|it| it.fork().submit(Work::Close, Waker::noop()));
        move || closing.as_ref().is_none_or(|closing| closing.poll().is_ready())
    }

    /// Whether the operation would try NCCL. Each of its edges may still go through the host.
    pub fn would_use_nccl(&self, operation: &Operation) -> bool {
        !operation.streams().is_empty()
            && !self.has_refused_nccl()
            && self.fallback(operation).is_none()
    }

    /// Why the whole operation keeps off NCCL, if it does.
    fn fallback(&self, operation: &Operation) -> Option<FallbackReason> {
        let by_host = &self.connection.settings().by_host;
        if operation.is_on_window() {
            Some(FallbackReason::Window)
        } else if by_host.iter().any(|name| name == operation.kind().name()) {
            Some(FallbackReason::Setting)
        } else {
            (!operation.is_made_by_all()).then_some(FallbackReason::PerEdge)
        }
    }

    /// Opens the GPUs of an operation that is about to start. If NCCL has yet to connect the ranks,
    /// this gives the operation that does so, which must start first.
    ///
    /// It may load the driver and NCCL, which takes a while, so do not hold the engine meanwhile.
    pub fn prepare(&self, operation: &mut Operation) -> Option<Operation> {
        let is_ordered = operation.is_ordered() && self.would_use_nccl(operation);
        let access = |&(device, stream): &_| (device, self.access(device, stream, is_ordered));
        let call = CudaCall {
            accesses: operation.streams().iter().map(access).collect(),
            fallback: self.fallback(operation),
            ordered_stream: operation.streams().first().filter(|_| is_ordered).map(|it| it.1),
            attempt: self.attempt(),
            connection: self.connection.clone(),
            launches: self.launches.clone(),
            id: OnceLock::new(),
            has_promised: false.into(),
            ahead: Arc::default(),
        };
        let has_peers = || self.connection.context.membership().view().members().nth(1).is_some();
        let access = call.nccl_access().filter(|_| has_peers()).cloned();
        operation.attach(Box::new(call));
        let access = access?;
        self.connection.library();
        connect(self.first_access.get_or_init(|| access.fork()))
    }

    fn open(&self, device: Device) -> Result<Arc<Gpu>, String> {
        let mut open = self.open.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.device == device) {
            return Ok(gpu.clone());
        }
        let (context, pool) = (Context::retain(device)?, DevicePool::new(device));
        let connection = self.connection.clone();
        let submissions = Worker::spawn(context.clone(), pool.clone(), connection.clone())?;
        open.push(Arc::new(Gpu { device, connection, context, pool, submissions }));
        Ok(open[open.len() - 1].clone())
    }

    /// For an operation that follows all that the program has put on `stream` so far.
    fn access(
        &self,
        device: Device,
        stream: Stream,
        is_ordered: bool,
    ) -> Result<Arc<Access>, Fault> {
        let blame = |reason| self.connection.fault(reason);
        let gpu = self.open(device).map_err(blame)?;
        let current = gpu.context.enter().map_err(blame)?;
        if current.is_capturing(stream).map_err(blame)? {
            let reason = "a CUDA graph cannot capture this call; make it outside the graph".into();
            return Err(Fault::Rejected { rank: self.connection.context.rank, reason });
        }
        let reach = if is_ordered { Reach::Device(stream) } else { Reach::Stream(stream) };
        let ready = gpu.pool.mark(&current, reach).map_err(blame)?;
        Ok(Access::new(gpu, ready, is_ordered))
    }
}

impl DeviceBackend for Cuda {
    fn poll(&self) -> Vec<(u64, Fault)> {
        if self.first_access.get().is_some()
            && let launches = &mut *self.launches.lock()
            && !launches.is_empty()
        {
            let now = Instant::now();
            launches.check_deadlines(now, self.connection.check_deadlines(now));
        }
        self.connection.take_unannounced()
    }

    fn attempt(&self) -> u64 {
        self.connection.attempt()
    }

    fn connect_if(&self, is_awaited: &dyn Fn(u64) -> bool) -> Option<Operation> {
        connect(self.first_access.get().filter(|_| is_awaited(self.attempt()))?)
    }

    fn on_peer_failure(&self, attempt: u64, fault: &Fault) {
        self.connection.end(attempt, fault);
    }

    /// NCCL would wait for ever for that peer.
    fn on_broken_link(&self, fault: &Fault) {
        if matches!(self.connection.stage(), Stage::Connecting | Stage::Ready) {
            self.connection.fail(self.attempt(), fault);
        }
    }

    fn on_view(&self, view: &View, fault: &Fault) {
        self.connection.end((view.number() << VIEW_SHIFT) - 1, fault);
    }

    fn on_admission(&self, view: &View) {
        self.connection.reconsider();
        self.on_view(view, &Fault::Restarted);
    }
}
