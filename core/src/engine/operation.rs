//! Operations as coroutines.
//!
//! An operation is an `async` block that awaits one exchange after another. There is no runtime:
//! the engine resumes it when the exchange that it asked for has ended. It may also await a lock
//! that another operation of the same rank holds, or a GPU.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use super::call::{Call, Dropped, Start, Turn};
use super::device::Streams;
use super::{Among, Exchange, Handle, Place, stamp};
use crate::gpu::{Access, Detour, Fence, Gpus};
use crate::wire::{Key, MAX_DIMENSIONS, MAX_NAME};
use crate::{Device, Error, Fault, Kind, Rank, Signature, Stream, Tensor, ViewNumber};

/// What an operation gives back.
pub type Outcome = Option<Tensor>;

/// Whose calls an operation is counted among.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Counting {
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
    pub(super) signature: Signature,
    pub(super) name: Option<Box<str>>,
    pub(super) counting: Counting,
    /// The ranks that it receives from, and those that it sends to.
    pub(super) edges: [SmallVec<[Rank; 2]>; 2],
    pub(super) survives_abort: bool,
    pub(super) among: Option<Among>,
    pub(super) stamp: u64,
    thread: u32,
    /// Dropped when the operation ends.
    witness: Option<Box<dyn Send>>,
    streams: Option<Box<Streams>>,
    pub(super) call: Call,
    body: Pin<Box<dyn Future<Output = Result<Outcome, Fault>> + Send>>,
}

/// Where an operation stopped.
pub(super) enum Resumed {
    Asked(Exchange),
    /// It waits for a lock or a GPU.
    Parked,
    Returned(Result<Outcome, Fault>),
}

impl Operation {
    pub(crate) fn new<Body>(signature: Signature, body: impl FnOnce(Call) -> Body) -> Self
    where
        Body: Future<Output = Result<Outcome, Fault>> + Send + 'static,
    {
        let call = Call(Arc::default());
        let body = Box::pin(body(Call(call.0.clone())));
        Self {
            signature,
            name: None,
            counting: Counting::PerRank,
            edges: Default::default(),
            survives_abort: false,
            among: None,
            stamp: 0,
            thread: stamp::ANY_THREAD,
            witness: None,
            streams: None,
            call,
            body,
        }
    }

    /// Named operations match by name, in whatever order the ranks start them.
    pub fn named(self, name: Option<&str>) -> Self {
        Self { name: name.map(Box::from), ..self }
    }

    /// Lets ranks without an edge leave the call out: calls then match by their order on each
    /// edge. An edge that only one end lists is no longer an error, but a wait.
    pub fn per_edge(self) -> Self {
        Self { counting: Counting::PerEdge, ..self }
    }

    /// Declares the edges on which it counts under `per_edge`, even if it is then refused.
    pub(crate) fn on_edges(self, edges: [SmallVec<[Rank; 2]>; 2]) -> Self {
        Self { edges, ..self }
    }

    /// Says which view its graph was built for. Where the ends of an edge differ in that, an edge
    /// that only one of them lists drops out, rather than being an error.
    pub fn in_view(self, view: ViewNumber) -> Self {
        Self { stamp: view, ..self }
    }

    /// Whether nothing but its order says which of the peers' calls it matches.
    pub fn matches_by_order(&self) -> bool {
        matches!(self.counting, Counting::PerRank | Counting::PerEdge)
            && self.name().is_none()
            && self.kind() != Kind::Join
    }

    /// Labels the thread that calls it. It fails if a peer's call has another label, unless either
    /// is 0, the default.
    pub fn on_thread(self, thread: u32) -> Self {
        Self { thread, ..self }
    }

    /// The stamp that its claims carry.
    pub(super) fn claimed_stamp(&self) -> u64 {
        stamp::pack(self.thread, self.stamp)
    }

    /// Makes it a collective, which is told of absences.
    pub(crate) fn among(self, among: Among) -> Self {
        Self { among: Some(among), ..self }
    }

    pub(crate) fn one_sided(self) -> Self {
        Self { counting: Counting::OneSided, ..self }
    }

    pub(crate) fn in_background(self, key: Key) -> Self {
        Self { counting: Counting::Fixed(key), survives_abort: true, ..self }
    }

    /// Its work on `device` follows all that `stream` holds when it starts. An operation needs
    /// this for each GPU that has one of its tensors, or its window's.
    pub fn after(mut self, device: Device, stream: Stream) -> Self {
        self.streams.get_or_insert_default().add(device, stream);
        self
    }

    /// Whether it means to use NCCL, given the names of the operations that must not.
    pub fn wants_nccl(&self, by_host: &[String]) -> bool {
        self.uses_gpu() && self.detour(by_host).is_none()
    }

    fn detour(&self, by_host: &[String]) -> Option<Detour> {
        match self.counting {
            _ if self.signature.window.is_some() => Some(Detour::Window),
            _ if by_host.iter().any(|name| name == self.kind().name()) => Some(Detour::Setting),
            Counting::PerRank => None,
            _ => Some(Detour::PerEdge),
        }
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.streams.is_some()
    }

    pub(super) fn keeps_gpu_busy(&self) -> bool {
        self.streams.as_ref().is_some_and(|streams| streams.are_working())
    }

    /// Marks its streams. This may load the driver, so the engine must not wait for it.
    pub(crate) fn mark_streams(&mut self, gpus: &Gpus) {
        if self.uses_gpu() {
            let detour = self.detour(&gpus.connection.settings().by_host);
            self.streams.iter_mut().for_each(|streams| streams.mark(gpus, detour));
        }
    }

    /// The GPU on which it may use NCCL.
    pub(crate) fn nccl_access(&self) -> Option<&Arc<Access>> {
        self.streams.as_ref()?.nccl_access()
    }

    /// For the release of a lock, which a program makes on its way out of an abort.
    pub(crate) fn surviving_abort(self, survives_abort: bool) -> Self {
        Self { survives_abort, ..self }
    }

    /// Drops `witness` at the moment when the operation ends.
    pub fn witnessed(self, witness: impl Send + 'static) -> Self {
        Self { witness: Some(Box::new(witness)), ..self }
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
    pub(super) fn title(&self) -> String {
        let kind = self.kind().name();
        self.name().map_or(kind.into(), |name| format!("{kind} {:?}", format!("{name:.80}")))
    }

    pub(super) fn begin(&self, place: Arc<Place>, id: u64, key: Option<Key>) -> Handle {
        let (streams, among) = (self.streams.clone(), self.among.clone());
        self.call.0.start.get_or_init(|| Start {
            place,
            id,
            key,
            streams,
            among,
            stamp: self.stamp,
        });
        Handle { id, shared: self.call.0.clone() }
    }

    pub(super) fn waker(&self) -> Waker {
        self.call.0.clone().into()
    }

    pub(super) fn announce(&self, fence: Fence) {
        self.call.0.fence.get_or_init(|| fence);
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        self.streams.iter().try_for_each(|streams| streams.check())?;
        let name = self.name().map_or(0, str::len);
        let dimensions = self.signature.form.as_ref().map_or(0, |form| form.shape.len());
        if name > MAX_NAME {
            Err(self.call.refuse(format!("the name has {name} bytes; the limit is {MAX_NAME}")))
        } else if dimensions > MAX_DIMENSIONS {
            Err(self.call.refuse(format!(
                "the tensor has {dimensions} dimensions; the limit is {MAX_DIMENSIONS}"
            )))
        } else {
            Ok(())
        }
    }

    /// Runs on, with the result of the last exchange if there was one.
    pub(super) fn resume(&mut self, answer: Result<Dropped, Fault>) -> Resumed {
        *self.call.0.turn.lock() = Turn::Answered(answer);
        let waker = self.waker();
        if let Poll::Ready(result) = self.body.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Resumed::Returned(result);
        }
        match std::mem::replace(&mut *self.call.0.turn.lock(), Turn::Operation) {
            Turn::Asked(exchange) => Resumed::Asked(exchange),
            _ => Resumed::Parked,
        }
    }

    /// Lets go of the operation's tensors, and only then shows the result to its handle.
    pub(super) fn finish(self, result: Result<Outcome, Fault>) {
        let result = result.map_err(|fault| {
            let streams = self.streams.as_ref().filter(|_| matches!(fault, Fault::Device { .. }));
            let context = streams.map(|streams| streams.describe(&self.edges, self.call.place()));
            Error { operation: self.title(), rank: self.call.rank(), fault, context }
        });
        match &result {
            Ok(_) => tracing::trace!("rank {} ends {}", self.call.rank(), self.signature),
            Err(error) => tracing::debug!("{error}"),
        }
        drop((self.body, self.witness));
        *self.call.0.turn.lock() = Turn::Finished(result);
    }
}
