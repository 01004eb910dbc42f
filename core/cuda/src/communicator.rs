//! The NCCL communicator, as a GPU's worker thread uses it: it builds it, launches groups on it,
//! watches it for errors, and ends it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bluefog_engine::{Fault, Rank};
use bluefog_tensor::Stream;

use crate::connection::Connection;
use crate::driver::{Context, Current, Result};
use crate::group::NcclGroup;
use crate::nccl::{Communicator, Nccl, UniqueId};
use crate::work::Work;

/// An abort can let a peer's receive end with arbitrary bytes. So it waits this long, in which the
/// peers hear of the failure and stop trusting what is unfinished.
const NOTICE: Duration = Duration::from_millis(200);
/// The longest wait for an abort, unless the timeout is shorter.
const ABORT: Duration = Duration::from_secs(10);

/// Pending means that the call must be made again.
pub(crate) type Issued = Poll<std::result::Result<(), Fault>>;

/// The thread that is ending the last communicator. That can block for ever.
struct Ending {
    thread: JoinHandle<()>,
    since: Instant,
    limit: Duration,
}

pub(crate) struct CommunicatorState {
    connection: Arc<Connection>,
    context: Arc<Context>,
    /// With the attempt that it belongs to.
    comm: Option<(u64, Communicator)>,
    is_calling: bool,
    /// The groups on the stream.
    running: usize,
    /// When NCCL last began or ended anything.
    last_news: Instant,
    /// Set while a communicator that has failed waits for its abort.
    abort_at: Option<Instant>,
    ending: Option<Ending>,
    /// Set once its limit has passed with groups on the stream, and until the thread returns.
    stuck: Option<Fault>,
}

impl CommunicatorState {
    pub fn new(connection: Arc<Connection>, context: Arc<Context>) -> Self {
        let (comm, is_calling, running, abort_at, ending, stuck) = Default::default();
        let last_news = Instant::now();
        Self { connection, context, comm, is_calling, running, last_news, abort_at, ending, stuck }
    }

    /// Whether NCCL is still carrying out the last call.
    pub fn is_calling(&self) -> bool {
        self.is_calling
    }

    /// Why nothing on the main stream can be expected to end, if that is so.
    pub fn stuck(&self) -> Option<&Fault> {
        self.stuck.as_ref()
    }

    fn is_failing(&self) -> bool {
        self.abort_at.is_some()
    }

    /// Whether a NCCL kernel may be on the device.
    pub fn may_be_running(&self) -> bool {
        self.running > 0 || self.has_failed() || self.ending.is_some()
    }

    /// Whether it has a communicator whose attempt has ended.
    fn has_failed(&self) -> bool {
        self.comm.as_ref().is_some_and(|(attempt, _)| self.connection.check(*attempt).is_err())
    }

    pub fn note_start(&mut self, work: &Work) {
        self.running += usize::from(matches!(work, Work::Group { .. }));
    }

    pub fn note_end(&mut self, work: &Work) {
        if matches!(work, Work::Group { .. }) {
            (self.running, self.last_news) = (self.running - 1, Instant::now());
        }
    }

    /// The peers have posted their halves of such work, so all ranks must give up.
    pub fn note_failure(&mut self, work: &Work, fault: &Fault) {
        if let Work::Group { attempt, .. } | Work::Init { attempt, .. } = work {
            self.connection.fail(*attempt, fault);
        }
    }

    /// Looks for errors, and aborts when it is time. Returns the fault while an abort is due.
    pub fn watch(&mut self) -> Option<Fault> {
        self.watch_ending();
        let (attempt, comm) = self.comm.as_ref()?;
        if (self.running > 0 || self.is_calling)
            && !self.is_failing()
            && let Err(reason) = comm.is_ready().and_then(|_| self.check_deadline())
        {
            self.connection.fail(*attempt, &self.connection.explain_error(*attempt, reason));
        }
        let fault = self.connection.check(*attempt).err()?;
        match self.abort_at {
            None => self.abort_at = Some(Instant::now() + NOTICE),
            Some(time) if Instant::now() < time => {}
            Some(_) => self.end(drop),
        }
        Some(fault)
    }

    /// Gives the communicator to a thread of its own, since ending it may block.
    fn end(&mut self, how: impl FnOnce(Communicator) + Send + 'static) {
        (self.abort_at, self.is_calling) = (None, false);
        let (Some((_, comm)), context) = (self.comm.take(), self.context.clone()) else { return };
        let body = move || {
            let _current = context.enter();
            how(comm);
        };
        // Without a thread the closure is dropped here, and the communicator aborted with it.
        let thread = thread::Builder::new().name("bluefog-nccl-end".into()).spawn(body).ok();
        let limit = self.connection.settings().timeout.map_or(ABORT, |limit| limit.min(ABORT));
        self.ending = thread.map(|thread| Ending { thread, since: Instant::now(), limit });
    }

    fn watch_ending(&mut self) {
        let Some(Ending { thread, since, limit }) = &self.ending else { return };
        if thread.is_finished() {
            (self.ending, self.stuck) = (None, None);
        } else if since.elapsed() < *limit || self.stuck.is_some() {
        } else if self.running > 0 {
            let reason = "ncclCommAbort has not stopped NCCL's kernel. Likely cause: the driver or \
                          the GPU hangs; see nvidia-smi and dmesg, and start the process again";
            self.stuck = Some(self.connection.fault(reason.into()));
        } else {
            let rank = self.connection.context.rank;
            tracing::warn!("rank {rank} goes on, although NCCL has yet to free its communicator");
            self.ending = None;
        }
    }

    /// Finalizes the communicator once its groups have ended. One that has failed is aborted.
    pub fn close(&mut self) -> Poll<()> {
        if !self.may_be_running() {
            self.end(|comm| comm.close().unwrap_or_else(|reason| tracing::warn!("{reason}")));
        }
        if self.may_be_running() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn check_deadline(&self) -> Result<()> {
        match self.connection.settings().timeout {
            Some(limit) if self.last_news.elapsed() > limit => Err(format!(
                "NCCL has finished nothing in {limit:?}, which is BLUEFOG_TIMEOUT. Likely cause: a \
                 peer's GPU is stuck, or the network drops NCCL's traffic"
            )),
            _ => Ok(()),
        }
    }

    /// Makes a call unless it has been made, and is ready once NCCL has carried it out.
    fn call(&mut self, attempt: u64, make: impl FnOnce(&mut Self) -> Result<()>) -> Issued {
        // A communicator that has failed goes first, and with it any call in progress.
        let is_current = self.connection.check(attempt);
        // Such a call may have left a kernel on the stream. If the abort drags on, the call fails
        // sooner, so that by the limit we know whether the stream has passed that kernel.
        let holds_up = |it: &Ending| is_current.is_ok() || it.since.elapsed() < it.limit / 2;
        if self.has_failed() || self.ending.as_ref().is_some_and(holds_up) {
            return Poll::Pending;
        }
        is_current?;
        let mut made = Ok(());
        if !std::mem::replace(&mut self.is_calling, true) {
            if self.running == 0 {
                self.last_news = Instant::now();
            }
            made = make(self);
        }
        match made.and_then(|()| self.comm.as_ref().map_or(Ok(true), |comm| comm.1.is_ready())) {
            Ok(false) => Poll::Pending,
            ended => {
                self.is_calling = false;
                let explain = |reason| self.connection.explain_error(attempt, reason);
                Poll::Ready(ended.map(drop).map_err(explain))
            }
        }
    }

    pub fn init(
        &mut self,
        attempt: u64,
        current: &Current,
        nccl: &Arc<Nccl>,
        id: UniqueId,
        rank: Rank,
        members: &[Rank],
    ) -> Issued {
        self.call(attempt, |state| {
            state.comm =
                Some((attempt, Communicator::init(current, nccl.clone(), id, rank, members)?));
            Ok(())
        })
    }

    /// # Safety
    /// The group's regions must live until the stream has passed all that it holds on return.
    pub unsafe fn launch(
        &mut self,
        attempt: u64,
        current: &Current,
        group: &NcclGroup,
        stream: Stream,
        wait_for_input: impl FnOnce(&Current) -> Result<()>,
    ) -> Issued {
        self.call(attempt, |state| {
            let (_, comm) = state.comm.as_mut().ok_or("there is no communicator")?;
            wait_for_input(current)?;
            // SAFETY: the caller's promise.
            unsafe { comm.post(current, group, stream) }
        })
    }
}
