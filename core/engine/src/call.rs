//! What the body of a running operation can see of its rank, and ask of the engine.
//!
//! `local.rs` adds the work that needs no peer: allocating, copying and summing.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake};
use std::time::Instant;

use bluefog_membership::{
    Membership, Participants, Position, Rank, Scope, Stop, Subgroup, Verdict, View,
};
use bluefog_tensor::{Device, Pool, Tensor};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::exchange::{Dropped, Exchange};
use crate::wire::{Key, Request, shortened};
use crate::{Clock, DeviceCall, DevicePayloads, Error, Fault, Signature};

/// What an operation gives back.
pub type Outcome = Option<Tensor>;

/// The body of an operation: an `async` block that awaits one exchange after another.
pub(crate) type Coroutine = Pin<Box<dyn Future<Output = Result<Outcome, Fault>> + Send>>;

/// Answers peers' requests while this rank's program does something else. Windows are services.
pub(crate) trait Service: Send + Sync {
    /// The signature of the client's call, which the answer must share.
    fn signature_of(&self, request: &Request) -> Signature;

    /// The subgroup that it belongs to, if any.
    fn subgroup(&self) -> Option<Arc<Subgroup>>;

    /// This rank's half of the call of `client`, which is a rank in the job.
    fn serve(self: Arc<Self>, call: Call, client: Rank, request: Request) -> Coroutine;

    /// Releases the locks of a client that has died, or with `None` those of all aborted programs.
    fn release(&self, client: Option<Rank>);
}

/// What all calls of one rank share. Other threads can read it without locking the engine.
pub struct RankContext {
    /// This process's number in the job.
    pub rank: Rank,
    /// The size of the latest view.
    pub(crate) size: AtomicUsize,
    /// Recycled memory for large results.
    pub pool: Pool,
    /// Only the engine changes it.
    pub(crate) membership: Mutex<Membership>,
    pub(crate) clock: Clock,
    /// By the key of the call that created each.
    pub(crate) services: Mutex<FxHashMap<Key, Arc<dyn Service>>>,
    /// The tasks that waited for a lock or a GPU, and may now go on.
    pub(crate) woken: Mutex<Vec<u64>>,
    pub(crate) stop: Mutex<Stop>,
}

impl RankContext {
    /// For `rank`, which starts in `view`.
    pub fn new(
        rank: Rank,
        view: View,
        pool: Pool,
        clock: impl Fn() -> Instant + Send + Sync + 'static,
    ) -> Arc<Self> {
        let clock = Arc::new(clock);
        let (size, membership) = (view.size().into(), Membership::new(rank, view).into());
        let (services, woken, stop) = Default::default();
        Arc::new(Self { rank, size, pool, membership, clock, services, woken, stop })
    }

    /// The number of ranks, lost ones included. It grows only while no call is in flight.
    pub fn size(&self) -> usize {
        self.size.load(Ordering::Relaxed)
    }

    /// The program is about to begin this step. It must not if all ranks are to
    /// [stop](crate::Engine::ask_to_stop) there.
    pub fn reach(&self, position: Position) -> Verdict {
        self.stop.lock().reach(position, self.size())
    }

    /// Who is in the job, as far as this rank has heard. Do not hold on to the lock.
    pub fn membership(&self) -> impl std::ops::Deref<Target = Membership> {
        self.membership.lock()
    }

    pub(crate) fn release_locks(&self, client: Option<Rank>) {
        self.services.lock().values().for_each(|service| service.release(client));
    }
}

/// What passes between an operation's body, the engine and the handle.
#[derive(Default)]
pub(crate) enum CallState {
    #[default]
    Running,
    /// The body waits for this exchange.
    Asked(Exchange, Option<Box<dyn DevicePayloads>>),
    Answered(Result<Dropped, Fault>),
    Finished(Result<Outcome, Error>),
}

/// What an operation is given when it starts.
pub(crate) struct Start {
    pub context: Arc<RankContext>,
    pub id: u64,
    pub key: Option<Key>,
    pub scope: Option<Scope>,
    pub stamp: u64,
    pub subgroup: Option<Arc<Subgroup>>,
}

/// How the counters record a collective that the GPUs have run by themselves: as a ring, in which
/// this rank has received `len` bytes from one rank, and sent as many to another.
pub(crate) struct Ring {
    pub previous: Rank,
    pub next: Rank,
    pub len: u64,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub start: OnceLock<Start>,
    pub state: Mutex<CallState>,
    pub participants: Mutex<Participants>,
    pub device: OnceLock<Box<dyn DeviceCall>>,
    has_met_device: AtomicBool,
    pub ring: OnceLock<Ring>,
    /// For a drain, once this rank's other calls have ended: how many calls it has made, and how
    /// many ranks were draining before it. The rank with the highest pair counts as the last.
    pub drain_order: OnceLock<[u64; 2]>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if let Some(start) = self.start.get() {
            start.context.woken.lock().push(start.id);
        }
    }
}

/// A running operation's access to the engine.
///
/// In a subgroup, the operation knows the ranks by their numbers there, and this type translates.
/// Faults always name the ranks in the job.
pub struct Call(pub(crate) Arc<Shared>);

impl Call {
    fn start(&self) -> &Start {
        self.0.start.get().expect("an operation runs only once started")
    }

    /// What the calls of this rank share.
    pub fn context(&self) -> &Arc<RankContext> {
        &self.start().context
    }

    /// The same on all ranks, for a call that all make.
    pub(crate) fn key(&self) -> Option<Key> {
        self.start().key
    }

    pub(crate) fn subgroup(&self) -> Option<&Arc<Subgroup>> {
        self.start().subgroup.as_ref()
    }

    /// This process's number among the ranks of the call.
    pub fn rank(&self) -> Rank {
        self.in_call(self.context().rank).expect("only members start a subgroup's calls")
    }

    /// The number of those ranks, lost ones included.
    pub fn size(&self) -> usize {
        self.subgroup().map_or_else(|| self.context().size(), |group| group.ranks().len())
    }

    /// The rank in the job of a rank of the call.
    pub(crate) fn in_job(&self, rank: Rank) -> Rank {
        self.subgroup().map_or(rank, |group| group.ranks()[rank])
    }

    /// The reverse, unless that rank is outside the subgroup.
    pub(crate) fn in_call(&self, rank: Rank) -> Option<Rank> {
        self.subgroup().map_or(Some(rank), |group| group.rank_of(rank))
    }

    /// Runs the next step, which must be awaited at once. Both ends of an edge must have run the
    /// same number of steps before.
    ///
    /// This is not an `async fn`, because that future would keep room for the exchange. Futures
    /// above 1 KiB miss the allocator's fast path, which shows in a small call.
    pub(crate) fn exchange(
        &self,
        mut exchange: Exchange,
    ) -> impl Future<Output = Result<Dropped, Fault>> {
        if let Some(group) = self.subgroup() {
            exchange.peers_mut().for_each(|peer| *peer = group.ranks()[*peer]);
        }
        let (asked, on_gpu) = match exchange.device() {
            None => (self.ask(exchange, None), None),
            Some(device) => (Ok(()), Some(Box::pin(self.ask_on_device(device, exchange)))),
        };
        async move {
            asked?;
            if let Some(asking) = on_gpu {
                asking.await?;
            }
            poll_fn(|_| match &*self.0.state.lock() {
                CallState::Answered(Ok(dropped)) => {
                    Poll::Ready(Ok(dropped.iter().filter_map(|&it| self.in_call(it)).collect()))
                }
                CallState::Answered(Err(fault)) => Poll::Ready(Err(fault.clone())),
                _ => Poll::Pending,
            })
            .await
        }
    }

    async fn ask_on_device(&self, device: Device, exchange: Exchange) -> Result<(), Fault> {
        let (gpu, has_edges) = (self.device(device)?, !exchange.actions.is_empty());
        let payloads = poll_fn(|cx| gpu.poll_payloads(device, has_edges, cx.waker())).await?;
        self.ask(exchange, Some(payloads))
    }

    fn ask(
        &self,
        exchange: Exchange,
        payloads: Option<Box<dyn DevicePayloads>>,
    ) -> Result<(), Fault> {
        if self.scope().is_some() && self.participants().is_stale() {
            return Err(Fault::Restarted);
        }
        *self.0.state.lock() = CallState::Asked(exchange, payloads);
        Ok(())
    }

    /// The call's use of its GPUs. It fails unless the program gave a stream for `device`.
    pub fn device(&self, device: Device) -> Result<&dyn DeviceCall, Fault> {
        let gpu = self.0.device.get().filter(|gpu| gpu.uses(device)).map(Box::as_ref);
        gpu.ok_or_else(|| self.reject(format!("no stream was given for cuda:{device}")))
    }

    /// Whether the call's last work is on a GPU's stream. The program may then be using the output,
    /// which that work leaves valid even if it fails. So nothing else may write it.
    pub(crate) fn is_queued(&self) -> bool {
        self.0.device.get().is_some_and(|gpu| gpu.is_queued())
    }

    /// Whether a peer's header has said that a GPU is involved, since this was last set to false.
    pub(crate) fn has_met_device(&self) -> bool {
        self.0.has_met_device.load(Ordering::Relaxed)
    }

    pub(crate) fn set_has_met_device(&self, has_met: bool) {
        self.0.has_met_device.store(has_met, Ordering::Relaxed);
    }

    /// Which ranks it is for, if it is a collective.
    pub(crate) fn scope(&self) -> Option<&Scope> {
        self.start().scope.as_ref()
    }

    /// The number of the view that the program made the call in.
    pub(crate) fn stamp(&self) -> u64 {
        self.start().stamp
    }

    pub(crate) fn participants(&self) -> MutexGuard<'_, Participants> {
        self.0.participants.lock()
    }

    pub(crate) fn is_absent(&self, rank: Rank) -> bool {
        self.context().membership().is_absent(self.in_job(rank))
    }

    /// Waits until `test` gives something. It is tried again whenever the membership has changed.
    pub async fn until<T>(&self, test: impl Fn(&Self) -> Option<T>) -> T {
        poll_fn(|_| test(self).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// The fault for bad arguments.
    pub fn reject(&self, reason: impl Into<String>) -> Fault {
        Fault::Rejected { rank: self.context().rank, reason: shortened(reason.into()) }
    }

    /// Rejects an index that is not below `count`; `role` says which argument gave it.
    pub(crate) fn check_index(&self, role: &str, index: usize, count: usize) -> Result<(), Fault> {
        if index < count {
            return Ok(());
        }
        let (whole, last) = (self.subgroup().map_or("job", |_| "group"), count - 1);
        Err(self.reject(format!("{role} {index} is out of range: the {whole} has 0 to {last}")))
    }
}
