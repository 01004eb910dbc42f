//! The state of this rank's NCCL communicator, which the engine and the GPUs' threads share.
//!
//! Communicators are numbered by *attempt*. A failure on any rank ends the attempt on all, and
//! the next CUDA call begins another. The upper half of the number is the number of the view whose
//! members the communicator connects.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bluefog_engine::wire::shortened;
use bluefog_engine::{Fault, RankContext};
use bluefog_membership::ViewNumber;
use bluefog_tensor::Device;
use parking_lot::{Mutex, MutexGuard};

use crate::driver::Result;
use crate::fallback::FallbackReason;
use crate::nccl::Nccl;

/// How long calls wait for every rank to use a CUDA tensor. Some rank may never do so.
const GATHERING: Duration = Duration::from_secs(5);
/// How long NCCL's own error waits for the news of a death that would explain it.
const LOSS_NOTICE_WAIT: Duration = Duration::from_secs(2);
pub(crate) const VIEW_SHIFT: u32 = 32;

/// How CUDA tensors travel.
#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// The NCCL to load, instead of the one that the process has.
    pub nccl_library: Option<PathBuf>,
    /// The [names](bluefog_engine::Kind::name) of the operations that keep off NCCL.
    pub by_host: Vec<String>,
    /// How long NCCL may go without finishing anything.
    pub timeout: Option<Duration>,
}

/// The view whose members an attempt connects.
pub(crate) fn view_of(attempt: u64) -> ViewNumber {
    attempt >> VIEW_SHIFT
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    #[default]
    Unused,
    /// Since then, this rank has waited to hear from all others.
    Gathering(Instant),
    Connecting,
    Ready,
    /// The ranks have decided against NCCL, until a newcomer is admitted. Or the process is ending.
    Off,
}

#[derive(Default)]
struct State {
    attempt: u64,
    stage: Stage,
    device: Device,
    /// The calls that wait for the next stage.
    waiters: Vec<Waker>,
    /// Why the last attempt ended.
    failure: Option<Fault>,
    /// The fallback reasons that have been logged.
    logged: Vec<FallbackReason>,
    /// The attempts that this rank has ended, until it has told the others.
    unannounced: Vec<(u64, Fault)>,
}

pub(crate) struct Connection {
    pub context: Arc<RankContext>,
    state: Mutex<State>,
    has_unannounced: AtomicBool,
    settings: Mutex<GpuSettings>,
    library: OnceLock<Result<Arc<Nccl>>>,
    /// Wakes whichever thread drives the engine.
    pub wake: Box<dyn Fn() + Send + Sync>,
}

impl State {
    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.waiters.drain(..).for_each(Waker::wake);
    }

    fn check(&self, attempt: u64) -> std::result::Result<(), Fault> {
        self.failure.clone().filter(|_| attempt != self.attempt).map_or(Ok(()), Err)
    }

    /// Returns false if the attempt had ended already.
    fn end(&mut self, attempt: u64, fault: &Fault) -> bool {
        let is_news = attempt >= self.attempt && self.stage != Stage::Off;
        if is_news {
            (self.attempt, self.failure) = (attempt.saturating_add(1), Some(fault.clone()));
            self.enter(Stage::Unused);
        }
        is_news
    }
}

impl Connection {
    pub fn new(context: Arc<RankContext>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (state, has_unannounced, settings, library) = Default::default();
        Self { context, state, has_unannounced, settings, library, wake: Box::new(wake) }
    }

    pub fn settings(&self) -> MutexGuard<'_, GpuSettings> {
        self.settings.lock()
    }

    /// This rank's fault, for a reason that the driver or NCCL gave.
    pub fn fault(&self, reason: String) -> Fault {
        Fault::Device { rank: self.context.rank, reason: shortened(reason) }
    }

    /// NCCL, which is loaded on first use.
    pub fn library(&self) -> &Result<Arc<Nccl>> {
        let path = || self.settings().nccl_library.clone();
        self.library.get_or_init(|| Nccl::load(path().as_deref()).map(Arc::new))
    }

    pub fn stage(&self) -> Stage {
        self.state.lock().stage
    }

    /// Begins an attempt on `device`, unless one has begun. The caller must then carry it out.
    pub fn begin(&self, device: Device) -> Option<u64> {
        let mut state = self.state.lock();
        (state.stage == Stage::Unused).then(|| {
            (state.stage, state.device) = (Stage::Gathering(Instant::now()), device);
            state.attempt
        })
    }

    pub fn advance(&self, attempt: u64, stage: Stage) {
        let mut state = self.state.lock();
        if state.attempt == attempt {
            state.enter(stage);
        }
    }

    /// Takes back a decision against NCCL.
    pub fn reconsider(&self) {
        let mut state = self.state.lock();
        if state.stage == Stage::Off {
            state.enter(Stage::Unused);
        }
    }

    pub fn attempt(&self) -> u64 {
        self.state.lock().attempt
    }

    /// The latest fault, if `attempt` has ended.
    pub fn check(&self, attempt: u64) -> std::result::Result<(), Fault> {
        self.state.lock().check(attempt)
    }

    /// Whether a call on `device` can use the communicator of `attempt`.
    pub fn poll_usable(
        &self,
        attempt: u64,
        device: Device,
        waker: &Waker,
    ) -> Poll<std::result::Result<bool, Fault>> {
        let mut state = self.state.lock();
        state.check(attempt)?;
        let fallback = match state.stage {
            Stage::Unused | Stage::Off => return Poll::Ready(Ok(false)),
            _ if device != state.device => FallbackReason::SecondDevice,
            Stage::Ready => return Poll::Ready(Ok(true)),
            Stage::Gathering(since) if since.elapsed() > GATHERING => FallbackReason::Ungathered,
            Stage::Gathering(_) | Stage::Connecting => {
                state.waiters.push(waker.clone());
                return Poll::Pending;
            }
        };
        drop(state);
        self.log_fallback(fallback);
        Poll::Ready(Ok(false))
    }

    /// Wakes the calls that have waited long enough for all ranks. Returns whether any still waits.
    pub fn check_deadlines(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        if matches!(state.stage, Stage::Gathering(since) if now > since + GATHERING) {
            state.waiters.drain(..).for_each(Waker::wake);
        }
        !state.waiters.is_empty()
    }

    /// Ends the attempt, here and soon on all ranks.
    pub fn fail(&self, attempt: u64, fault: &Fault) {
        let mut state = self.state.lock();
        if state.end(attempt, fault) {
            if matches!(fault, Fault::Device { .. }) {
                tracing::error!("rank {} aborts NCCL: {fault}", self.context.rank);
            }
            state.unannounced.push((attempt, fault.clone()));
            self.has_unannounced.store(true, Ordering::SeqCst);
            (self.wake)();
        }
    }

    /// The fault for an error of NCCL. That may be the first sign of a death, which the job would
    /// survive, so this waits a while for the attempt to end otherwise.
    pub fn explain_error(&self, attempt: u64, reason: String) -> Fault {
        let start = Instant::now();
        while self.context.membership().survives && start.elapsed() < LOSS_NOTICE_WAIT {
            if let Err(fault) = self.check(attempt) {
                return fault;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.fault(reason)
    }

    /// Ends an attempt of whose end the other ranks hear anyway.
    pub fn end(&self, attempt: u64, fault: &Fault) {
        self.state.lock().end(attempt, fault);
    }

    /// The failures of which the other ranks have yet to be told.
    pub fn take_unannounced(&self) -> Vec<(u64, Fault)> {
        if !self.has_unannounced.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let mut state = self.state.lock();
        self.has_unannounced.store(false, Ordering::SeqCst);
        std::mem::take(&mut state.unannounced)
    }

    /// Logs why tensors go through the host, once for each reason.
    pub fn log_fallback(&self, fallback: FallbackReason) {
        let mut state = self.state.lock();
        if !state.logged.contains(&fallback) {
            state.logged.push(fallback);
            fallback.log(self.context.rank);
        }
    }

    /// For errors: which NCCL is in use.
    pub fn describe(&self) -> String {
        match self.library.get() {
            Some(Ok(nccl)) => nccl.to_string(),
            _ => "NCCL is not loaded".into(),
        }
    }
}
