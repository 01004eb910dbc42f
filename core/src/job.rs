//! A process's life in its job: joining, the calls of its program, and leaving.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bluefog_mpi::Session;
use bluefog_rendezvous::{Interrupted, Rendezvous, at_launcher};
use parking_lot::Mutex;

use crate::connect::{Transport, connect};
use crate::exit::at_exit;
use crate::mpi_rendezvous::MpiRendezvous;
use crate::{
    Cause, Communicator, Error, Fault, Handle, Operation, Outcome, Rank, Report, SetupError, Span,
    Supervisor, Timeline, View, Waiter,
};

/// The other ranks of a job.
#[derive(Default)]
pub enum Peers {
    /// Those that `bfrun` or `mpirun` has started, if one of them has started this process.
    #[default]
    OfLauncher,
    /// Those that have met here.
    Met(Box<dyn Rendezvous + Send>),
    /// There are none, whatever the environment says.
    None,
}

/// How a process joins its job.
#[derive(Default)]
pub struct Start {
    /// Which links to use.
    pub transport: Transport,
    /// Who the other ranks are.
    pub peers: Peers,
    /// How long to wait for the other ranks under `bfrun`, and how long the TCP link may be without
    /// a connection to a peer, if there is a limit.
    pub timeout: Option<Duration>,
    /// Whether to stop waiting for them sooner.
    pub is_interrupted: Option<Interrupted>,
    /// Under `mpirun`: text that all ranks have, and that goes into the TCP link's secret.
    pub secret: Vec<u8>,
    /// Under `mpirun`: any address on the network that the TCP link should use.
    pub network: Option<IpAddr>,
    /// Tells this rank of losses. Without one, no loss is survived.
    pub supervisor: Option<Box<dyn Supervisor>>,
}

/// This process's part in a job.
///
/// Calls made through the job, rather than straight on its [`communicator`](Self::communicator),
/// also carry the adopted view, are reported to the supervisor, and appear in the timeline.
pub struct Job {
    communicator: Communicator,
    hosts: Vec<Rank>,
    session: Option<Session>,
    supervisor: Option<Box<dyn Supervisor>>,
    /// The number of the view that the program has adopted.
    adopted: AtomicU64,
    timeline: Mutex<Option<Arc<Timeline>>>,
    finished: AtomicBool,
}

impl Job {
    /// Joins the job that `mpirun` or `bfrun` started, or makes a job of one. All ranks must call
    /// it, each once. MPI may have been started already.
    pub fn join(transport: Transport) -> Result<Arc<Self>, SetupError> {
        Self::join_with(Start { transport, ..Start::default() })
    }

    /// The same, with all choices.
    pub fn join_with(start: Start) -> Result<Arc<Self>, SetupError> {
        let Start { transport, mut peers, timeout, is_interrupted, secret, network, supervisor } =
            start;
        if matches!(peers, Peers::OfLauncher) {
            peers = at_launcher(timeout, is_interrupted)?.map_or(peers, Peers::Met);
        }
        let uses_mpi = matches!(peers, Peers::OfLauncher) && Session::is_launched();
        let session = uses_mpi.then(Session::start).transpose()?;
        let connect = |rendezvous: &mut dyn Rendezvous| {
            connect(rendezvous, transport, session.as_ref(), timeout, supervisor.is_some())
        };
        let (communicator, hosts) = match (peers, &session) {
            (Peers::Met(mut rendezvous), _) => connect(&mut *rendezvous)?,
            (_, Some(mpi)) => connect(&mut MpiRendezvous::new(mpi, &secret, network))?,
            _ => (Communicator::local(1)?.remove(0), vec![0]),
        };
        let (adopted, (timeline, finished)) = (View::FIRST.into(), Default::default());
        let job = Self { communicator, hosts, session, supervisor, adopted, timeline, finished };
        let job = Arc::new(job);
        if let Some(session) = &job.session {
            // Whoever else finalizes MPI would wait there for peers that may be waiting for us.
            let job = Arc::downgrade(&job);
            session.before_finalize(move || job.upgrade().iter().for_each(|job| job.finish()));
        }
        if let Some(supervisor) = &job.supervisor {
            job.communicator.set_survival(supervisor.survives());
            let job = Arc::downgrade(&job);
            let on_loss = move |rank, reason: &str| {
                job.upgrade().iter().for_each(|job| job.communicator.declare_lost(rank, reason));
            };
            supervisor.watch(Box::new(on_loss)).map_err(SetupError::during("listen for losses"))?;
            supervisor.report(Report::Ready);
        }
        Ok(job)
    }

    /// The connection to the other ranks.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// For each rank, the lowest rank of its host.
    pub fn hosts(&self) -> &[Rank] {
        &self.hosts
    }

    /// Whether the job goes on after a loss.
    pub fn survives(&self) -> bool {
        self.communicator.driver.context.membership().survives
    }

    /// The latest view. Later calls count as made [in it](Operation::in_view), so the program
    /// must build their graphs for its members.
    pub fn adopt_view(&self) -> Arc<View> {
        let view = self.communicator.view();
        self.adopted.store(view.number(), Ordering::Relaxed);
        view
    }

    /// How long a wait may last, and how long this rank may be frozen before it counts as lost.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.communicator.set_timeout(timeout);
        self.supervisor.iter().for_each(|supervisor| supervisor.set_timeout(timeout));
    }

    /// Where later calls are recorded, and the counters until that timeline's [`end`](Timeline::end).
    pub fn set_timeline(&self, timeline: Option<Arc<Timeline>>) {
        if !self.communicator.is_forked() {
            timeline.iter().for_each(|timeline| timeline.follow(&self.communicator));
            let _earlier = std::mem::replace(&mut *self.timeline.lock(), timeline);
        }
    }

    /// Notes an optimizer's step, so that the supervisor can tell training from a program's last calls.
    pub fn count_step(&self) {
        self.report(Report::Step);
    }

    fn report(&self, report: Report) {
        self.supervisor.iter().for_each(|supervisor| supervisor.report(report));
    }

    /// The span lasts while the program is in the call.
    fn prepare(&self, operation: Operation) -> (Operation, Option<Span>) {
        self.report(Report::Call(operation.kind()));
        let operation = operation.in_view(self.adopted.load(Ordering::Relaxed));
        let Some(timeline) = &*self.timeline.lock() else { return (operation, None) };
        let by_nccl = self.communicator.driver.cuda.would_use_nccl(&operation);
        let link = if by_nccl { "NCCL" } else { "MPI" };
        let (kind, name) = (operation.kind().name().to_uppercase(), operation.name().unwrap_or(""));
        let in_call = timeline.nested(format!("ENQUEUE_{kind}"), name);
        let in_flight = timeline.overlapping(format!("{link}_{kind}"), name);
        (operation.holding(in_flight), Some(in_call))
    }

    fn reported(&self, result: Result<Outcome, Error>) -> Result<Outcome, Error> {
        result.inspect_err(|error| self.report(Report::Failure(error.cause())))
    }

    /// As [`Communicator::run_checking`].
    pub fn run_checking<W: Waiter>(
        &self,
        operation: Operation,
        waiter: &mut W,
    ) -> Result<Result<Outcome, Error>, W::Interruption> {
        let (operation, _span) = self.prepare(operation);
        self.communicator.run_checking(operation, waiter).map(|result| self.reported(result))
    }

    /// As [`Communicator::start`], but if this rank's own arguments are bad, it says so at once.
    pub fn start(&self, operation: Operation) -> Result<Handle, Error> {
        let (operation, _span) = self.prepare(operation);
        let handle = self.communicator.start(operation);
        handle.error().filter(|error| error.cause() == Cause::Arguments).map_or(Ok(handle), Err)
    }

    /// As [`Communicator::wait`].
    pub fn wait(&self, handle: Handle) -> Result<Outcome, Error> {
        self.reported(self.communicator.wait(handle))
    }

    fn finish(&self) {
        if !self.communicator.is_forked() && !self.finished.swap(true, Ordering::SeqCst) {
            // Whoever declares a loss also logs it.
            if let Err(error) = self.communicator.finish()
                && !matches!(error.fault, Fault::Lost { .. })
            {
                tracing::warn!("not every rank ended normally: {error}");
            }
            self.communicator.stop();
            self.report(Report::Finished);
        }
    }

    /// Waits until every rank has left, telling any that waits for another call that there will be
    /// none, and finalizes MPI if `join` started it.
    ///
    /// A rank that fails should exit without leaving, so that the launcher stops the job.
    pub fn leave(&self) {
        self.finish();
        // Finalizing would wait for a rank that has been lost.
        let may_finalize =
            !self.communicator.is_forked() && self.communicator.view().lost().is_empty();
        if let Some(session) = self.session.as_ref().filter(|_| may_finalize) {
            session.end();
        }
    }

    /// Has the process [`leave`](Self::leave) when it exits with status 0, and go at once with any
    /// other. The tensors of unfinished calls must stay valid until then.
    pub fn leave_at_exit(self: Arc<Self>) {
        at_exit(move |status| {
            if !self.communicator.is_forked() {
                self.report(Report::Exiting);
                if status == 0 { self.leave() } else { self.communicator.stop() }
            }
        });
    }
}
