//! What the engine needs of a GPU. `bluefog-cuda` implements it.
//!
//! Headers always travel on the host's links, and the engine checks them as usual. Only the
//! payloads of an exchange, and its sum, are left to the device.

use std::any::Any;
use std::pin::Pin;
use std::task::{Poll, Waker};

use bluefog_tensor::{DType, Device, Region, Stream};

use crate::outbox::Outbox;
use crate::wire::{Body, DirectOffer, Message, Step, Via};
use crate::{DeviceWork, Edge, Fault, PeerStats, Rank};

/// Moves and sums the payloads of one exchange whose regions are on a GPU.
///
/// For each edge it chooses between two routes. It may *stage* the payload: copy it through host
/// memory, by raising [`Outgoing::readable`](crate::Outgoing::readable) and emptying
/// [`Incoming::chunks`](crate::Incoming::chunks). Or it may offer a [direct](Via::Direct) route,
/// and mark the edge's bytes as moved once the peer has made a matching offer.
///
/// Every method gets the same edges in the same order, and `index` is a position among them.
pub trait DevicePayloads: Send {
    /// Called first, before the headers are sent. It sets each edge's [`via`](Edge::via).
    fn open(&mut self, edges: &mut [Edge], work: DeviceWork);

    /// The peer's header has come, and fits ours.
    fn on_header(&mut self, index: usize, edge: &mut Edge, theirs: &Via);

    /// The peer has agreed to [`Peers::revoke_offer`].
    fn on_offer_revoked(&mut self, index: usize);

    /// An edge has dropped out, and has left `weight` to this rank's own term.
    fn drop_edge(&mut self, index: usize, weight: f64);

    /// Gives the GPU whatever work it can have now. With `has_failed` the result is not wanted, but
    /// the other edges are still served. After an error the engine calls `withdraw`.
    fn advance(
        &mut self,
        edges: &mut [Edge],
        has_failed: bool,
        peers: &mut Peers<'_>,
    ) -> Result<(), Fault>;

    /// Whether the output may have been written already.
    fn is_summing(&self) -> bool;

    /// Once all edges are done: whether the operation may go on; see [`Next`](crate::Next).
    fn has_ended(&self) -> bool;

    /// Gives up the exchange.
    fn withdraw(&mut self, edges: &[Edge], fault: &Fault);
}

/// How [`DevicePayloads`] reaches the peers of its exchange.
pub struct Peers<'a> {
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) step: Step,
}

impl Peers<'_> {
    /// Asks to take back the offer of a direct route. A peer that has yet to make the call agrees.
    /// Any other has sent its header already, which is then the answer.
    pub fn revoke_offer(&mut self, edge: &Edge) {
        self.outbox.send(edge.peer, Message { key: edge.key, step: self.step, body: Body::Revoke });
    }

    /// The counters of a peer, for bytes that pass by the link.
    pub fn stats(&mut self, peer: Rank) -> &mut PeerStats {
        self.outbox.meter.peer(peer)
    }
}

/// A collective that the GPUs of all ranks may run by themselves.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Collective {
    Allreduce {
        dtype: DType,
        average: bool,
    },
    /// `root` is a rank in the job.
    Broadcast {
        root: Rank,
    },
    /// Of inputs that are equally long.
    Allgather,
}

/// Work that a GPU has been given.
pub type DeviceFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, Fault>> + Send + 'a>>;

/// One call's use of its GPUs. The runtime [attaches](crate::Operation::attach) it before the call
/// starts. A `device` below is always one that it [`uses`](Self::uses).
pub trait DeviceCall: Any + Send + Sync {
    /// Why the call cannot begin, if a GPU could not be opened.
    fn check(&self) -> Result<(), Fault>;

    /// Whether the call was given a stream on `device`.
    fn uses(&self, device: Device) -> bool;

    /// The call has started. `id` rises from call to call. Two ranks have the same `history` only if
    /// they have started the same calls. `waker` makes the engine look at the call again.
    fn start(&self, id: u64, history: u64, waker: Waker);

    /// The call has ended, well or badly.
    fn end(&self, fault: Option<&Fault>);

    /// Prepares an exchange. It is pending while the ranks connect their GPUs.
    fn poll_payloads(
        &self,
        device: Device,
        has_edges: bool,
        waker: &Waker,
    ) -> Poll<Result<Box<dyn DevicePayloads>, Fault>>;

    /// Offers to run `collective` among `members`, unless that is impossible. The offer binds until
    /// it is revoked. It is pending while the ranks connect their GPUs.
    fn poll_offer(
        &self,
        device: Device,
        collective: Collective,
        members: &[Rank],
        waker: &Waker,
    ) -> Poll<Result<Option<DirectOffer>, Fault>>;

    /// No member is going to run the collective that was offered.
    fn revoke_offer(&self);

    /// Runs the collective, which all `members` have offered alike. After a failure, an output that
    /// is also the input is unchanged. `is_last` says that the call needs no GPU's link afterwards.
    fn run_collective(
        &self,
        collective: Collective,
        members: usize,
        input: Region,
        output: Region,
        is_last: bool,
    ) -> DeviceFuture<'_, ()>;

    /// Memory with arbitrary contents: on the GPU, or with `on_host` where it can copy to and from.
    fn allocate(&self, device: Device, len: usize, on_host: bool) -> DeviceFuture<'_, Region>;

    /// Copies between two regions, of which at least one is on `device`.
    fn copy(&self, device: Device, target: Region, source: Region) -> DeviceFuture<'_, ()>;

    /// Overwrites `output` with the weighted sum of `terms`.
    fn mix(
        &self,
        device: Device,
        dtype: DType,
        terms: Vec<(Region, f64)>,
        output: Region,
    ) -> DeviceFuture<'_, ()>;

    /// Whether a GPU may still touch the call's tensors. That can outlast a call that was cut short.
    fn is_working(&self) -> bool;

    /// Whether all the call's work is on a stream, so that `make_wait` can succeed.
    fn is_queued(&self) -> bool;

    /// Makes later work on `stream` wait for the result. Returns false if that cannot be done.
    fn make_wait(&self, stream: Stream) -> bool;

    /// The program is about to wait for the call's end, so the GPU should be watched closely.
    fn note_wait(&self);

    /// For an [ordered](crate::Operation::ordered) call that the program leaves running: whether it
    /// has launched all the transfers that it is going to. From the first question on it waits only
    /// so long for late peers, and then goes through the host.
    fn has_launched(&self) -> bool;

    /// Makes later work on the call's GPU wait for those transfers. Returns false if that cannot be done.
    fn keep_order(&self) -> bool;

    /// For error messages: the devices, and the libraries in use.
    fn describe(&self) -> String;
}
