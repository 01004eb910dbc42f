//! What an operation asks of the engine in one step.

use bluefog_membership::Rank;
use bluefog_tensor::{DType, Device, Region};
use smallvec::SmallVec;

use crate::wire::Request;

/// The peers whose edges have dropped out of an exchange.
pub(crate) type Dropped = Vec<Rank>;

/// Where received bytes go.
pub enum Sink {
    /// Into the exchange's [`Sum`], with this weight.
    Term(f64),
    /// Into this region, unchanged.
    Copy(Region),
}

pub(crate) enum Action {
    /// The receiver multiplies the bytes by the scale, if it sums them.
    Send {
        data: Region,
        scale: f64,
    },
    Receive(Sink),
    /// Tells the peer that its data is not needed, and does not wait for it.
    Decline,
}

/// A weighted sum of this rank's own term and the received ones, in order of rank.
pub struct Sum {
    /// The element type of all terms.
    pub dtype: DType,
    /// This rank's term.
    pub own: Region,
    /// The weight of that term.
    pub own_weight: f64,
    /// May be `own`, and may be what is sent.
    pub output: Region,
}

/// What an operation does after an exchange. On a GPU, that decides how long the exchange lasts.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Next {
    /// The exchange ends when the GPU has done its work.
    #[default]
    Anything,
    /// Only further exchanges touch the regions, so this one may end once its work is on a stream.
    Exchange,
    /// Later operations and the program's stream can queue up behind the exchange.
    Nothing,
}

/// What an exchange leaves to a GPU, beside its edges.
pub struct DeviceWork {
    /// The sum of the edges' terms, if there is one.
    pub sum: Option<Sum>,
    /// For some of the peers whose bytes are copied: what the target gets if the GPU's transfer fails.
    pub substitutes: Vec<(Rank, Region)>,
    /// What follows the exchange.
    pub next: Next,
}

/// Sends and receives that advance together. A peer has at most one of each. All regions are
/// in host memory, or all on one GPU.
#[derive(Default)]
pub(crate) struct Exchange {
    pub(crate) actions: SmallVec<[(Rank, Action); 2]>,
    pub(crate) sum: Option<Sum>,
    /// Above 0, this is the first step of that phase. It then meets ranks whose earlier phases took
    /// another number of steps.
    pub(crate) phase: u32,
    pub(crate) requests: Vec<(Rank, Request)>,
    pub(crate) next: Next,
    /// See [`DeviceWork`]. Unless `next` is the default, every copy needs one.
    pub(crate) substitutes: Vec<(Rank, Region)>,
    /// Has the headers say that a GPU is involved, although the regions are on the host.
    pub(crate) mentions_device: bool,
    pub(crate) tolerates_absence: bool,
    /// Whether an edge drops out if its ends have different stamps, even if both list it.
    pub(crate) needs_same_stamp: bool,
    /// Replaces the operation's.
    pub(crate) stamp: Option<u64>,
}

impl Exchange {
    pub fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut exchange = Self::default();
        fill(&mut exchange);
        exchange
    }

    pub fn summing(sum: Sum) -> Self {
        Self { sum: Some(sum), ..Self::default() }
    }

    /// Lets the edge to an absent peer drop out. Its term's weight goes to the own one, from
    /// wherever the sum has got to, and what was to be copied from it is arbitrary.
    pub fn tolerating_absence(self) -> Self {
        Self { tolerates_absence: true, ..self }
    }

    pub(crate) fn device(&self) -> Option<Device> {
        let mut regions = self.actions.iter().filter_map(|(_, action)| match action {
            Action::Send { data, .. } | Action::Receive(Sink::Copy(data)) => Some(data),
            _ => None,
        });
        self.sum.as_ref().map(|sum| &sum.output).or_else(|| regions.next())?.device()
    }

    pub(crate) fn peers_mut(&mut self) -> impl Iterator<Item = &mut Rank> {
        let of_requests = self.requests.iter_mut().map(|it| &mut it.0);
        let of_substitutes = self.substitutes.iter_mut().map(|it| &mut it.0);
        self.actions.iter_mut().map(|it| &mut it.0).chain(of_requests).chain(of_substitutes)
    }

    /// Has `peer` start serving. An exchange with requests takes a new key, and is its first step.
    pub fn request(&mut self, peer: Rank, request: Request) {
        self.requests.push((peer, request));
    }

    pub fn send(&mut self, peer: Rank, data: Region) {
        self.send_scaled(peer, data, 1.0);
    }

    pub fn send_scaled(&mut self, peer: Rank, data: Region, scale: f64) {
        self.actions.push((peer, Action::Send { data, scale }));
    }

    pub fn receive(&mut self, peer: Rank, target: Region) {
        self.actions.push((peer, Action::Receive(Sink::Copy(target))));
    }

    pub fn add(&mut self, peer: Rank, weight: f64) {
        self.actions.push((peer, Action::Receive(Sink::Term(weight))));
    }

    pub fn decline(&mut self, peer: Rank) {
        self.actions.push((peer, Action::Decline));
    }
}
