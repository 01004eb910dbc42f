//! Operations as coroutines.
//!
//! An operation is an `async` block that awaits one exchange after another. There is no runtime:
//! the engine resumes it when the exchange that it asked for has ended. It may also await a lock
//! that another operation of the same rank holds, or a GPU.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bluefog_membership::{Rank, Scope, Subgroup, ViewNumber};
use bluefog_tensor::{Device, Stream};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::call::{Call, CallState, Coroutine, Outcome, RankContext, Start};
use crate::exchange::{Dropped, Exchange};
use crate::wire::{Key, MAX_DIMENSIONS, MAX_NAME, Request};
use crate::{DeviceCall, DevicePayloads, Error, Fault, Handle, Kind, Signature, stamp};

/// Whose calls an operation is counted among.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counting {
    /// Every rank makes the call.
    PerRank,
    /// Only the ends of its edges do, and calls match by their order on each edge.
    PerEdge,
    /// The program of no other rank does; it sends requests instead.
    OneSided,
    /// It answers the request with this key.
    Serving(Key),
    /// Every rank makes it, under this key, but not as a call of its program.
    Fixed(Key),
}

/// A call that has not been started. The constructors are in [`crate::ops`].
pub struct Operation {
    /// What the peers' calls must agree with.
    pub signature: Signature,
    pub(crate) name: Option<Box<str>>,
    pub(crate) counting: Counting,
    /// The ranks that it receives from, and those that it sends to.
    pub(crate) edges: [SmallVec<[Rank; 2]>; 2],
    pub(crate) survives_abort: bool,
    pub(crate) scope: Option<Scope>,
    pub(crate) subgroup: Option<Arc<Subgroup>>,
    pub(crate) stamp: u64,
    /// A hash of the draining ranks that its graph leaves out.
    left_out: u64,
    thread: u32,
    /// Dropped when the operation ends.
    held: Option<Box<dyn Send>>,
    /// The program's stream on each GPU that has one of its tensors.
    streams: Vec<(Device, Stream)>,
    is_ordered: bool,
    pub(crate) call: Call,
    body: Coroutine,
}

/// Where an operation stopped.
pub(crate) enum Resumed {
    Asked(Exchange, Option<Box<dyn DevicePayloads>>),
    /// It waits for a lock or a GPU.
    Parked,
    Returned(Result<Outcome, Fault>),
}

impl Operation {
    /// An operation that all ranks call, and whose steps `body` awaits.
    pub fn new<Steps>(signature: Signature, body: impl FnOnce(Call) -> Steps) -> Self
    where
        Steps: Future<Output = Result<Outcome, Fault>> + Send + 'static,
    {
        Self::boxed(signature, |call| Box::pin(body(call)))
    }

    /// The operation that answers a peer's request, under that request's key.
    pub(crate) fn serving(context: &RankContext, client: Rank, key: Key, request: Request) -> Self {
        let (service, rank) = (context.services.lock().get(&request.window).cloned(), context.rank);
        let subgroup = service.as_ref().and_then(|it| it.subgroup());
        let operation = match service {
            Some(service) => Self::boxed(service.signature_of(&request), |call| {
                service.serve(call, client, request)
            }),
            None => Self::new(Signature::new(Kind::ANY, None), |_| async move {
                Err(Fault::NoWindow { rank })
            }),
        };
        Self { counting: Counting::Serving(key), subgroup, ..operation }
    }

    fn boxed(signature: Signature, body: impl FnOnce(Call) -> Coroutine) -> Self {
        let call = Call(Arc::default());
        let body = body(Call(call.0.clone()));
        Self {
            signature,
            name: None,
            counting: Counting::PerRank,
            edges: Default::default(),
            survives_abort: false,
            scope: None,
            subgroup: None,
            stamp: 0,
            left_out: 0,
            thread: stamp::ANY_THREAD,
            held: None,
            streams: Vec::new(),
            is_ordered: false,
            call,
            body,
        }
    }

    /// Named operations match by name, in whatever order the ranks start them.
    pub fn named(self, name: Option<&str>) -> Self {
        Self { name: name.map(Box::from), ..self }
    }

    /// Makes it a call among the members of `group`, of which this rank must be one. Its arguments
    /// and its result then number the ranks as the group does. It meets only calls in that group.
    pub fn in_subgroup(mut self, group: Arc<Subgroup>) -> Self {
        // The operation itself rejects a rank that is out of range.
        let in_job = |side: &SmallVec<_>| {
            side.iter().filter_map(|&rank: &Rank| group.ranks().get(rank).copied()).collect()
        };
        self.edges = self.edges.each_ref().map(in_job);
        let scope = self.scope.take().map(|scope| Scope::Within(group.clone(), scope.into()));
        Self { scope, subgroup: Some(group), ..self }
    }

    /// Lets ranks without an edge leave the call out: calls then match by their order on each
    /// edge. An edge that only one end lists is no longer an error, but a wait.
    pub fn per_edge(self) -> Self {
        Self { counting: Counting::PerEdge, ..self }
    }

    /// Declares the edges on which it counts under `per_edge`, even if it is then rejected.
    pub(crate) fn on_edges(self, edges: [SmallVec<[Rank; 2]>; 2]) -> Self {
        Self { edges, ..self }
    }

    /// Says which view its graph was built for. Where the ends of an edge differ in that, an edge
    /// that only one of them lists drops out, rather than being an error.
    pub fn in_view(self, view: ViewNumber) -> Self {
        Self { stamp: view, ..self }
    }

    /// The same for draining ranks that its graph leaves out, of which not all ranks may have heard.
    pub fn leaving_out(self, draining: &[Rank]) -> Self {
        let add = |hash, &rank: &Rank| xxh3_64_with_seed(&(rank as u64).to_le_bytes(), hash);
        Self { left_out: draining.iter().fold(0, add), ..self }
    }

    /// Whether nothing but its order says which of the peers' calls it matches.
    pub fn matches_by_order(&self) -> bool {
        matches!(self.counting, Counting::PerRank | Counting::PerEdge)
            && self.name().is_none()
            && self.kind() != Kind::Drain
    }

    /// Labels the thread that calls it. It fails if a peer's call has another label, unless either
    /// is 0, the default.
    pub fn on_thread(self, thread: u32) -> Self {
        Self { thread, ..self }
    }

    /// The stamp that its headers carry.
    pub(crate) fn header_stamp(&self) -> u64 {
        stamp::pack(self.thread, self.stamp ^ self.left_out)
    }

    /// Makes it a collective, which is told of absences.
    pub(crate) fn collective(self, scope: Scope) -> Self {
        Self { scope: Some(scope), ..self }
    }

    /// Makes it a call that the program of no other rank makes.
    pub fn one_sided(self) -> Self {
        Self { counting: Counting::OneSided, ..self }
    }

    /// Makes it a call of the library itself, which all ranks make under `key`.
    pub fn in_background(self, key: Key) -> Self {
        Self { counting: Counting::Fixed(key), survives_abort: true, ..self }
    }

    /// Its work on `device` follows all that `stream` holds when it starts. An operation needs
    /// this for each GPU that has one of its tensors, or its window's.
    pub fn after(mut self, device: Device, stream: Stream) -> Self {
        if self.streams.iter().all(|given| given.0 != device) {
            self.streams.push((device, stream));
        }
        self
    }

    /// Says that the program has a NCCL communicator of its own, which must never run beside ours.
    /// The call's transfers then follow all that the GPU has been given, on whatever stream.
    pub fn ordered(self) -> Self {
        Self { is_ordered: true, ..self }
    }

    /// Whether it has been [`ordered`](Self::ordered).
    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// What [`after`](Self::after) has been given. It is empty if the operation uses no GPU.
    pub fn streams(&self) -> &[(Device, Stream)] {
        &self.streams
    }

    /// Has it fail for this reason when it starts, as for bad arguments.
    pub fn reject(&mut self, reason: &'static str) {
        let call = Call(self.call.0.clone());
        self.body = Box::pin(async move { Err(call.reject(reason)) });
    }

    /// Gives it the means to use those streams. The runtime does this just before the start.
    pub fn attach(&mut self, device: Box<dyn DeviceCall>) {
        self.call.0.device.get_or_init(|| device);
    }

    pub(crate) fn device(&self) -> Option<&dyn DeviceCall> {
        self.call.0.device.get().map(Box::as_ref)
    }

    /// Whether it acts on a window.
    pub fn is_on_window(&self) -> bool {
        self.signature.window.is_some()
    }

    /// Whether the programs of all ranks make this call.
    pub fn is_made_by_all(&self) -> bool {
        self.counting == Counting::PerRank
    }

    /// For the release of a lock, which a program makes on its way out of an abort.
    pub(crate) fn surviving_abort(self, survives_abort: bool) -> Self {
        Self { survives_abort, ..self }
    }

    /// Drops `held` at the moment when the operation ends.
    pub fn holding(self, held: impl Send + 'static) -> Self {
        Self { held: Some(Box::new(held)), ..self }
    }

    /// Which operation this is.
    pub fn kind(&self) -> Kind {
        self.signature.kind
    }

    /// Its own name, or else that of its window.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref().or(self.signature.window.as_deref())
    }

    /// How messages refer to it.
    pub(crate) fn title(&self) -> String {
        let kind = self.kind().name();
        let title =
            self.name().map_or(kind.into(), |name| format!("{kind} {:?}", format!("{name:.80}")));
        match self.subgroup.as_ref().map(|group| group.ranks()) {
            None => title,
            Some([first, second, _, _, .., last]) => {
                format!("{title} of group [{first}, {second}, ..., {last}]")
            }
            Some(ranks) => format!("{title} of group {ranks:?}"),
        }
    }

    pub(crate) fn begin(&self, context: Arc<RankContext>, id: u64, key: Option<Key>) -> Handle {
        let (scope, stamp, subgroup) = (self.scope.clone(), self.stamp, self.subgroup.clone());
        self.call.0.start.get_or_init(|| Start { context, id, key, scope, stamp, subgroup });
        Handle { id, shared: self.call.0.clone() }
    }

    pub(crate) fn waker(&self) -> Waker {
        self.call.0.clone().into()
    }

    pub(crate) fn check(&self) -> Result<(), Fault> {
        self.device().map_or(Ok(()), DeviceCall::check)?;
        let name = self.name().map_or(0, str::len);
        let dimensions = self.signature.form.as_ref().map_or(0, |form| form.shape.len());
        if name > MAX_NAME {
            Err(self.call.reject(format!("the name has {name} bytes; the limit is {MAX_NAME}")))
        } else if dimensions > MAX_DIMENSIONS {
            Err(self.call.reject(format!(
                "the tensor has {dimensions} dimensions; the limit is {MAX_DIMENSIONS}"
            )))
        } else {
            Ok(())
        }
    }

    /// Runs on, with the result of the last exchange if there was one.
    pub(crate) fn resume(&mut self, answer: Result<Dropped, Fault>) -> Resumed {
        *self.call.0.state.lock() = CallState::Answered(answer);
        let waker = self.waker();
        if let Poll::Ready(result) = self.body.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Resumed::Returned(result);
        }
        match std::mem::replace(&mut *self.call.0.state.lock(), CallState::Running) {
            CallState::Asked(exchange, payloads) => Resumed::Asked(exchange, payloads),
            _ => Resumed::Parked,
        }
    }

    fn describe_peers(&self) -> String {
        let mut peers = self.edges.concat();
        peers.sort_unstable();
        peers.dedup();
        if peers.is_empty() { "any rank".into() } else { format!("ranks {peers:?}") }
    }

    /// Lets go of the operation's tensors, and only then shows the result to its handle.
    pub(crate) fn finish(self, result: Result<Outcome, Fault>) {
        let result = result.map_err(|fault| {
            let device = self.device().filter(|_| matches!(fault, Fault::Device { .. }));
            let context = device.map(|device| {
                format!("peers: {}; {}", self.describe_peers(), device.describe()).into()
            });
            Error { operation: self.title(), rank: self.call.context().rank, fault, context }
        });
        match &result {
            Ok(_) => tracing::trace!("rank {} ends {}", self.call.context().rank, self.signature),
            Err(error) => tracing::debug!("{error}"),
        }
        drop((self.body, self.held));
        *self.call.0.state.lock() = CallState::Finished(result);
    }
}
