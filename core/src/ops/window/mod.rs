//! Windows: a registered tensor, and a slot for each in-neighbour to write.
//!
//! A rank's calls on one window run one at a time, in the order of their starts. Its neighbours'
//! calls are served in between, by whichever thread drives the engine. Data arrives in a staging
//! buffer and enters its slot in one go, so a slot is never seen half written. A window takes one
//! tensor's memory for each in-neighbour, and three more at most.
//!
//! All of that is host memory. A tensor on a GPU is *published* there by each of the owner's calls
//! that writes, and neighbours fetch that copy.

mod local;
mod remote;
mod service;
mod slot;

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::Mutex as Gate;

pub use self::local::Update;
pub use self::remote::Write;
pub use self::slot::SlotFacts;
use self::slot::{Slot, Staging};
use super::collective::meet;
use super::neighbor::{Nodes, check_weight};
use crate::engine::{Among, Call, Place};
use crate::wire::{Key, Request, Verb};
use crate::{
    DType, Fault, Form, Kind, Operation, Outcome, Rank, Region, Signature, Tensor, View, ViewNumber,
};

/// What becomes of the push-sum weight p, which starts as 1 for the tensor and 0 in each slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PushSum {
    /// It is left alone.
    #[default]
    Off,
    /// It undergoes all that the tensor does.
    On,
    /// The same, but the registered tensor is kept divided by p. Not for gets.
    Divided,
}

/// Only operations change this, and each change is whole before the operation next waits.
struct State {
    tensor: Region,
    /// What neighbours fetch: the tensor itself, or its last copy on the host.
    published: Region,
    p: f64,
    /// One is added for each rank that becomes a neighbour after a loss.
    slots: Vec<Slot>,
}

struct Inner {
    name: Box<str>,
    form: Form,
    len: usize,
    /// Where the window is served, and under which key.
    home: OnceLock<(Weak<Place>, Key)>,
    state: Mutex<State>,
    /// Held by this rank's current call.
    turn: Gate<()>,
    /// For what neighbours write, for what they fetch, and for what this rank fetches. With a
    /// buffer in common, two ranks that fetch from each other would wait for ever.
    arriving: Staging,
    leaving: Staging,
    fetched: Staging,
}

/// One rank's part of a window. Its methods build operations.
#[derive(Clone)]
pub struct Window(Arc<Inner>);

impl Window {
    /// A window on `tensor` with a slot for each of `sources`. [`create`](Self::create) opens it.
    pub fn new(name: &str, tensor: Tensor, mut sources: Vec<Rank>) -> Self {
        sources.sort_unstable();
        sources.dedup();
        let slots = sources.into_iter().map(Slot::new).collect();
        Self(Arc::new(Inner {
            name: name.into(),
            form: Form::of(&tensor),
            len: tensor.region.len(),
            home: OnceLock::new(),
            state: Mutex::new(State {
                published: tensor.region.share(),
                tensor: tensor.region,
                p: 1.0,
                slots,
            }),
            turn: Gate::default(),
            arriving: Staging::default(),
            leaving: Staging::default(),
            fetched: Staging::default(),
        }))
    }

    /// Collective. The slots start as zero, or as copies of this rank's tensor.
    pub fn create(&self, zero_init: bool) -> Operation {
        let window = self.0.clone();
        Operation::new(window.signature(Kind::WinCreate), |call| async move {
            if !window.dtype().is_number() {
                return Err(call.refuse(format!("a window cannot hold {}", window.dtype())));
            }
            let key = call
                .key()
                .filter(|&key| window.home.set((Arc::downgrade(call.place()), key)).is_ok());
            let key = key.ok_or_else(|| call.refuse("this window has been created before"))?;
            let published = window.fetch(&call).await?;
            window.state.lock().published = published;
            if !zero_init {
                let State { published, slots, .. } = &mut *window.state.lock();
                for slot in slots {
                    slot.start_as(published, call.allocate(window.len)?);
                }
            }
            // Served from now on, since a neighbour may end the roll call first.
            call.place().services.lock().insert(key, window.clone());
            let opening = scopeguard::guard(&window, |window| window.close());
            meet_all(&call).await?;
            scopeguard::ScopeGuard::into_inner(opening);
            Ok(None)
        })
        .among(Among::Working)
    }

    /// Collective. All ranks' earlier calls on the window end first.
    pub fn free(&self) -> Operation {
        let window = self.0.clone();
        Operation::new(window.signature(Kind::WinFree), |call| async move {
            let _turn = window.turn.lock().await;
            meet_all(&call).await?;
            window.close();
            Ok(None)
        })
        .among(Among::Working)
    }

    /// Stops serving, without telling anyone. Neighbours that still use the window get an error.
    pub fn close(&self) {
        self.0.close();
    }

    /// The push-sum weight of the registered tensor.
    pub fn p(&self) -> f64 {
        self.0.state.lock().p
    }

    /// Sets it, as when resuming from a checkpoint.
    pub fn set_p(&self, p: f64) {
        self.0.state.lock().p = p;
    }

    /// For each source, the puts and gets that have reached its slot since the last update.
    pub fn versions(&self) -> Vec<(Rank, u64)> {
        let state = self.0.state.lock();
        state.slots.iter().map(|slot| (slot.source, slot.version)).collect()
    }

    /// Whether anything has ever reached the slot of `source`.
    pub fn has_heard_from(&self, source: Rank) -> bool {
        self.0
            .state
            .lock()
            .slots
            .iter()
            .any(|slot| slot.source == source && slot.facts().writes > 0)
    }

    /// A call of this rank alone, which waits for the earlier ones.
    fn call<Body>(
        &self,
        kind: Kind,
        body: impl FnOnce(Call, Arc<Inner>) -> Body + Send + 'static,
    ) -> Operation
    where
        Body: Future<Output = Result<Outcome, Fault>> + Send,
    {
        let window = self.0.clone();
        Operation::new(window.signature(kind), |call| async move {
            let _turn = window.turn.lock().await;
            window.key(&call)?;
            body(call, window.clone()).await
        })
        .one_sided()
    }
}

fn view_number(call: &Call) -> ViewNumber {
    call.place().roster.lock().view().number()
}

/// A rank that has joined would be left with other windows than the rest.
async fn meet_all(call: &Call) -> Result<(), Fault> {
    meet(call).await?;
    let (roster, party) = (call.place().roster.lock(), call.party());
    let joined = party.absent().iter().find(|&&rank| roster.view().contains(rank));
    joined.map_or(Ok(()), |&rank| Err(Fault::Needed { rank }))
}

impl Inner {
    fn dtype(&self) -> DType {
        self.form.dtype
    }

    fn tensor(&self) -> Region {
        self.state.lock().tensor.share()
    }

    /// The registered tensor as it is now, in host memory.
    async fn fetch(&self, call: &Call) -> Result<Region, Fault> {
        call.fetch(&self.tensor()).await
    }

    fn signature(&self, kind: Kind) -> Signature {
        Signature { kind, form: Some(self.form.clone()), window: Some(self.name.clone()) }
    }

    fn close(&self) {
        if let Some((place, key)) = self.home.get()
            && let Some(place) = place.upgrade()
        {
            place.services.lock().remove(key);
        }
    }

    fn key(&self, call: &Call) -> Result<Key, Fault> {
        let key = self.home.get().map(|home| home.1);
        let key = key.filter(|key| call.place().services.lock().contains_key(key));
        key.ok_or_else(|| call.refuse("the window has been freed, or was never created"))
    }

    /// `may_add` is for views after the first, in which any rank may have become a neighbour.
    fn find_slot(&self, source: Rank, may_add: bool) -> Option<usize> {
        let slots = &mut self.state.lock().slots;
        slots.iter().position(|slot| slot.source == source).or_else(|| {
            slots.extend(may_add.then(|| Slot::added(source)));
            may_add.then(|| slots.len() - 1)
        })
    }

    fn slot_of(&self, call: &Call, source: Rank) -> Result<usize, Fault> {
        let index = self.find_slot(source, view_number(call) > View::FIRST && source < call.size());
        index.ok_or_else(|| call.refuse(format!("rank {source} is not an in-neighbour")))
    }

    fn request(&self, call: &Call, verb: Verb) -> Result<Request, Fault> {
        Ok(Request { window: self.key(call)?, verb, view: view_number(call) })
    }

    fn check_form(&self, call: &Call, tensor: &Tensor) -> Result<(), Fault> {
        match Form::of(tensor) {
            form if form == self.form => Ok(()),
            form => {
                Err(call
                    .refuse(format!("the tensor is {form}, but the window holds {}", self.form)))
            }
        }
    }

    /// `role` is "source" or "destination".
    fn check_weights(
        &self,
        call: &Call,
        own: f64,
        role: &str,
        side: &[(Rank, f64)],
    ) -> Result<(), Fault> {
        check_weight(call, own, || "self_weight".into())?;
        Nodes::ranks(call).check_side(call, role, side)?;
        if side.iter().any(|edge| edge.0 == call.rank()) {
            return Err(call.refuse(format!("a rank cannot be its own {role}")));
        }
        let mut weights = side.iter().map(|edge| edge.1).chain([own]);
        match weights.find(|&weight| !self.dtype().is_float() && weight != 0.0 && weight != 1.0) {
            Some(weight) => {
                Err(call.refuse(format!("cannot scale a tensor of {} by {weight}", self.dtype())))
            }
            None => Ok(()),
        }
    }
}
