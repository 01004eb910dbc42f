//! Operations as coroutines.
//!
//! An operation is an `async` block that awaits one exchange after another. There is no runtime:
//! the engine resumes it when the exchange that it asked for has ended. It may also await a lock
//! that another operation of the same rank holds.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Exchange, Place};
use crate::wire::{Key, MAX_DIMENSIONS, MAX_NAME, MAX_REASON};
use crate::{Error, Fault, Kind, Rank, Region, Signature, Tensor};

/// What an operation gives back.
pub type Outcome = Option<Tensor>;

enum Turn {
    Operation,
    Asked(Exchange),
    Answered(Result<(), Fault>),
    Finished(Result<Outcome, Error>),
}

/// What an operation is given when it starts.
pub(super) struct Start {
    pub place: Arc<Place>,
    pub id: u64,
    pub key: Option<Key>,
}

struct Shared {
    start: OnceLock<Start>,
    turn: Mutex<Turn>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if let Some(start) = self.start.get() {
            start.place.woken.lock().push(start.id);
        }
    }
}

/// An operation's view of the engine.
pub(crate) struct Call(Arc<Shared>);

impl Call {
    fn start(&self) -> &Start {
        self.0.start.get().expect("an operation runs only once started")
    }

    pub fn place(&self) -> &Arc<Place> {
        &self.start().place
    }

    /// The same on all ranks, for a call that all make.
    pub fn key(&self) -> Option<Key> {
        self.start().key
    }

    pub fn rank(&self) -> Rank {
        self.place().rank
    }

    pub fn size(&self) -> usize {
        self.place().size
    }

    /// Runs the next step. Both ends of an edge must have run the same number of steps before.
    pub async fn exchange(&self, exchange: Exchange) -> Result<(), Fault> {
        *self.0.turn.lock() = Turn::Asked(exchange);
        poll_fn(|_| match &*self.0.turn.lock() {
            Turn::Answered(result) => Poll::Ready(result.clone()),
            _ => Poll::Pending,
        })
        .await
    }

    /// Memory with arbitrary contents.
    pub fn allocate(&self, len: usize) -> Result<Region, Fault> {
        let region = self.place().pool.allocate(len);
        region.map_err(|error| self.refuse(format!("cannot allocate {len} bytes: {error}")))
    }

    /// The fault for bad arguments.
    pub fn refuse(&self, reason: impl Into<String>) -> Fault {
        let mut reason = reason.into();
        let end = (0..=MAX_REASON).rev().find(|&end| reason.is_char_boundary(end));
        reason.truncate(end.unwrap_or(0));
        Fault::Refused { rank: self.rank(), reason }
    }

    /// Refuses an index that is not below `count`; `role` says which argument gave it.
    pub fn check_index(&self, role: &str, index: usize, count: usize) -> Result<(), Fault> {
        if index < count {
            return Ok(());
        }
        Err(self.refuse(format!("{role} {index} is out of range: the job has 0 to {}", count - 1)))
    }
}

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
}

/// A call that has not been started. The constructors are in [`crate::ops`].
pub struct Operation {
    pub(super) signature: Signature,
    pub(super) name: Option<Box<str>>,
    pub(super) counting: Counting,
    /// The ranks that it receives from, and those that it sends to.
    pub(super) edges: [SmallVec<[Rank; 2]>; 2],
    /// Dropped when the operation ends.
    witness: Option<Box<dyn Send>>,
    call: Call,
    body: Pin<Box<dyn Future<Output = Result<Outcome, Fault>> + Send>>,
}

/// Where an operation stopped.
pub(super) enum Resumed {
    Asked(Exchange),
    /// It waits for a lock.
    Parked,
    Returned(Result<Outcome, Fault>),
}

impl Operation {
    pub(crate) fn new<Body>(signature: Signature, body: impl FnOnce(Call) -> Body) -> Self
    where
        Body: Future<Output = Result<Outcome, Fault>> + Send + 'static,
    {
        let shared = Arc::new(Shared { start: OnceLock::new(), turn: Mutex::new(Turn::Operation) });
        let body = Box::pin(body(Call(shared.clone())));
        Self {
            signature,
            name: None,
            counting: Counting::PerRank,
            edges: Default::default(),
            witness: None,
            call: Call(shared),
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

    pub(crate) fn one_sided(self) -> Self {
        Self { counting: Counting::OneSided, ..self }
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

    pub(super) fn begin(&self, start: Start) -> Handle {
        let id = self.call.0.start.get_or_init(|| start).id;
        Handle { id, shared: self.call.0.clone() }
    }

    pub(super) fn check_limits(&self) -> Result<(), Fault> {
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
    pub(super) fn resume(&mut self, answer: Result<(), Fault>) -> Resumed {
        *self.call.0.turn.lock() = Turn::Answered(answer);
        let waker = self.call.0.clone().into();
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
            let kind = self.kind().name();
            let operation = self.name().map_or(kind.into(), |name| format!("{kind} {name:.80?}"));
            Error { operation, rank: self.call.rank(), fault }
        });
        match &result {
            Ok(_) => tracing::trace!("rank {} ends {}", self.call.rank(), self.signature),
            Err(error) => tracing::debug!("{error}"),
        }
        drop((self.body, self.witness));
        *self.call.0.turn.lock() = Turn::Finished(result);
    }
}

/// An operation in flight. Dropping the handle lets the operation finish on its own.
pub struct Handle {
    pub(super) id: u64,
    shared: Arc<Shared>,
}

impl Handle {
    /// Whether the operation has ended, well or badly.
    pub fn is_done(&self) -> bool {
        matches!(*self.shared.turn.lock(), Turn::Finished(_))
    }

    /// The error, if the operation has ended in one.
    pub fn error(&self) -> Option<Error> {
        match &*self.shared.turn.lock() {
            Turn::Finished(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }

    /// The result, or the handle again if the operation has not ended.
    pub fn into_result(self) -> Result<Result<Outcome, Error>, Self> {
        if !self.is_done() {
            return Err(self);
        }
        match std::mem::replace(&mut *self.shared.turn.lock(), Turn::Operation) {
            Turn::Finished(result) => Ok(result),
            _ => unreachable!("nothing but its handle touches a finished operation"),
        }
    }
}
