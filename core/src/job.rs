//! A process's life in its job: joining, the calls of its program, and leaving.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bluefog_membership::{Position, Verdict};
use bluefog_mpi::Session;
use bluefog_rendezvous::{Alone, Interrupted, Rendezvous, at_launcher};
use parking_lot::Mutex;

use crate::connect::{Transport, Wishes, connect};
use crate::exit::at_exit;
use crate::members::{found, new_incarnation};
use crate::mpi_rendezvous::MpiRendezvous;
use crate::{
    Cause, Communicator, Error, Fault, Handle, Members, OnLoss, Operation, Outcome, Rank, Report,
    Reservation, SetupError, Span, Supervisor, Survival, Timeline, View, Waiter,
};

/// How long a rank that is about to stop waits to hear where the others are.
const HOLD: Duration = Duration::from_secs(60);

/// The other ranks of a job.
#[derive(Default)]
pub enum Peers {
    /// Those that `bfrun` or `mpirun` has started, if one of them has started this process.
    #[default]
    OfLauncher,
    /// Those that have met here.
    Met(Box<dyn Rendezvous + Send>),
    /// Those of a running job, which has given this process a rank as a newcomer.
    Running(Box<Reservation>),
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
    /// Without this, or a supervisor that has it, any loss ends the job.
    pub survival: Option<Survival>,
    /// How long a process may be silent in such a job, unless its terms should say that.
    pub eviction: Option<Duration>,
    /// Tells this rank of losses, and hears of its failures.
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
    members: Option<Members>,
    supervisor: Option<Arc<dyn Supervisor>>,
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
        let Start { transport, mut peers, timeout, is_interrupted, secret, network, .. } = start;
        let supervisor: Option<Arc<dyn Supervisor>> = start.supervisor.map(Arc::from);
        let mut survival = supervisor.as_ref().map_or(start.survival, |it| it.survival());
        if let Some((survival, eviction)) = survival.as_mut().zip(start.eviction) {
            survival.terms.eviction_ms = eviction.as_millis() as u64;
        }
        if matches!(peers, Peers::OfLauncher) {
            peers = at_launcher(timeout, is_interrupted)?.map_or(peers, Peers::Met);
        }
        let uses_mpi = matches!(peers, Peers::OfLauncher) && Session::is_launched();
        if uses_mpi && survival.is_some() {
            return Err(SetupError::SurvivalUnderMpi);
        }
        let session = uses_mpi.then(Session::start).transpose()?;
        let (mpi, is_supervised, incarnation) =
            (session.as_ref(), supervisor.is_some(), new_incarnation()?);
        let terms = survival.as_ref().map(|it| it.terms);
        let wishes = Wishes { transport, mpi, timeout, is_supervised, incarnation, terms };
        let take_part = |placed| {
            let (members, communicator) = Members::start(placed, supervisor.clone())?;
            Ok::<_, SetupError>((communicator, members.hosts(), Some(members)))
        };
        let meet = |rendezvous: &mut dyn Rendezvous| {
            let connected = connect(rendezvous, &wishes)?;
            let patience = timeout.unwrap_or(Duration::MAX);
            match survival.clone() {
                Some(it) => take_part(found(rendezvous, connected, incarnation, it, patience)?),
                None => Ok((connected.communicator, connected.hosts, None)),
            }
        };
        let (communicator, hosts, members) = match (peers, mpi) {
            (Peers::Running(reservation), _) => {
                take_part(reservation.take_up(transport, timeout)?)?
            }
            (Peers::Met(mut rendezvous), _) => meet(&mut *rendezvous)?,
            (_, Some(mpi)) => meet(&mut MpiRendezvous::new(mpi, &secret, network))?,
            _ if survival.is_some() => meet(&mut Alone)?,
            _ => (Communicator::local(1)?.remove(0), vec![0], None),
        };
        let job = Arc::new(Self { hosts, session, members, supervisor, ..Self::of(communicator) });
        if let Some(session) = &job.session {
            // Whoever else finalizes MPI would wait there for peers that may be waiting for us.
            let job = Arc::downgrade(&job);
            session.before_finalize(move || job.upgrade().iter().for_each(|job| job.finish()));
        }
        if let Some(supervisor) = &job.supervisor {
            let on_loss: OnLoss = match job.members.as_ref().map(Members::death_reporter) {
                Some(report) => Box::new(move |_, failed, reason| {
                    failed.into_iter().for_each(|it| report(it, reason))
                }),
                None => {
                    let job = Arc::downgrade(&job);
                    Box::new(move |rank, _, reason| {
                        job.upgrade()
                            .iter()
                            .for_each(|job| job.communicator.declare_lost(rank, reason));
                    })
                }
            };
            supervisor.watch(on_loss).map_err(SetupError::during("listen for losses"))?;
            supervisor.report(Report::Ready);
        }
        Ok(job)
    }

    /// A job on one host, which no launcher knows of.
    pub(crate) fn of(communicator: Communicator) -> Self {
        let (hosts, adopted) = (vec![0; communicator.size()], View::FIRST.into());
        let (session, members, supervisor, timeline, finished) = Default::default();
        Self { communicator, hosts, session, members, supervisor, adopted, timeline, finished }
    }

    /// The connection to the other ranks.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// For each rank, the lowest rank of its host.
    pub fn hosts(&self) -> Vec<Rank> {
        self.members.as_ref().map_or_else(|| self.hosts.clone(), Members::hosts)
    }

    /// `None` unless the job may lose ranks.
    pub fn members(&self) -> Option<&Members> {
        self.members.as_ref()
    }

    /// The program is about to begin the step at `position`, and has trained on so many samples.
    /// Returns true if all ranks must first meet: for a transition of the [`members`](Self::members),
    /// or in a job without those because one has [asked to stop](Communicator::ask_to_stop).
    pub fn reach<W: Waiter>(
        &self,
        position: Position,
        samples: u64,
        waiter: &mut W,
    ) -> Result<Result<bool, Error>, W::Interruption> {
        if let Some(members) = &self.members {
            return members.reach(position, samples, waiter);
        }
        // After a loss, or once some rank is overdue, the program's next call says what is wrong.
        let deadline = Instant::now() + HOLD;
        loop {
            let verdict = self.communicator.driver.context.reach(position);
            if verdict != Verdict::Wait || self.has_new_view() || Instant::now() > deadline {
                return Ok(Ok(verdict != Verdict::Go));
            }
            std::thread::sleep(Duration::from_millis(2));
            waiter.check()?;
        }
    }

    /// Whether the latest view is another than the one that the program has adopted.
    pub fn has_new_view(&self) -> bool {
        let latest = self.communicator.driver.context.membership().view().number();
        latest != self.adopted.load(Ordering::Relaxed)
    }

    /// The latest view. Later calls count as made [in it](Operation::in_view), so the program
    /// must build their graphs for its members.
    pub fn adopt_view(&self) -> Arc<View> {
        let view = self.communicator.view();
        self.adopted.store(view.number(), Ordering::Relaxed);
        view
    }

    /// How long a wait may last. Unless the job may lose ranks, also how long this rank may be frozen.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.communicator.set_timeout(timeout);
        // The members evict a frozen rank first, unless they lack a majority without it.
        let eviction = self.members.as_ref().map(|it| it.state().terms.eviction_ms);
        let timeout = eviction.map(|it| Duration::from_millis(it + it / 4)).or(timeout);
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
            self.members.iter().for_each(Members::finish);
            // Whoever declares a loss also logs it.
            if let Err(error) = self.communicator.finish()
                && !matches!(error.fault, Fault::Lost { .. })
            {
                tracing::warn!("not every rank ended normally: {error}");
            }
            self.communicator.stop();
            self.report(Report::Finished);
            self.members.iter().for_each(Members::linger);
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
