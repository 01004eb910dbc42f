//! One rank's part of a window: what its own calls and its neighbours' requests both act on.

use std::sync::{Arc, OnceLock, Weak};

use bluefog_membership::{Rank, Subgroup, View, ViewNumber};
use bluefog_tensor::{Alias, DType, Region, Tensor};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Mutex as AsyncMutex;

use super::slot::{Slot, Staging};
use crate::ops::neighbor::{Nodes, check_weight};
use crate::wire::{Key, Request, Verb};
use crate::{Call, Fault, Form, Kind, RankContext, Signature};

/// Only operations change this, and each change is whole before the operation next waits.
pub(super) struct Contents {
    pub tensor: Region,
    /// What neighbours fetch: the tensor itself, or its last copy on the host.
    pub published: Region,
    pub p: f64,
    /// One is added for each rank that becomes a neighbour in a later view.
    pub slots: Vec<Slot>,
}

pub(super) struct WindowState {
    pub name: Box<str>,
    pub form: Form,
    pub len: usize,
    /// Where the window is served, and under which key.
    pub home: Mutex<Option<(Weak<RankContext>, Key)>>,
    /// If it was created in one. Its slots then go by the ranks there.
    pub subgroup: OnceLock<Arc<Subgroup>>,
    pub state: Mutex<Contents>,
    /// Held by this rank's current call.
    pub call_lock: AsyncMutex<()>,
    /// For what neighbours write, for what they fetch, and for what this rank fetches. With a
    /// buffer in common, two ranks that fetch from each other would wait for ever.
    pub arriving: Staging,
    pub leaving: Staging,
    pub fetched: Staging,
}

fn view_number(call: &Call) -> ViewNumber {
    call.context().membership().view().number()
}

impl WindowState {
    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    pub fn slot(&self, index: usize) -> MappedMutexGuard<'_, Slot> {
        MutexGuard::map(self.state.lock(), |state| &mut state.slots[index])
    }

    pub fn tensor(&self) -> Region {
        self.state.lock().tensor.share()
    }

    /// The registered tensor as it is now, in host memory.
    pub async fn fetch(&self, call: &Call) -> Result<Region, Fault> {
        call.fetch(&self.tensor()).await
    }

    pub fn signature(&self, kind: Kind) -> Signature {
        Signature { kind, form: Some(self.form.clone()), window: Some(self.name.clone()) }
    }

    pub fn close(&self) {
        if let Some((context, key)) = self.home.lock().clone()
            && let Some(context) = context.upgrade()
        {
            context.services.lock().remove(&key);
        }
    }

    pub fn key(&self, call: &Call) -> Result<Key, Fault> {
        let key = self.home.lock().as_ref().map(|home| home.1);
        let key = key.filter(|key| call.context().services.lock().contains_key(key));
        key.ok_or_else(|| call.reject("the window has been freed, or was never created"))
    }

    /// `may_add` is for views after the first, in which any rank may have become a neighbour.
    pub fn find_slot(&self, source: Rank, may_add: bool) -> Option<usize> {
        let slots = &mut self.state.lock().slots;
        slots.iter().position(|slot| slot.source == source).or_else(|| {
            slots.extend(may_add.then(|| Slot::added(source)));
            may_add.then(|| slots.len() - 1)
        })
    }

    pub fn slot_of(&self, call: &Call, source: Rank) -> Result<usize, Fault> {
        let index = self.find_slot(source, view_number(call) > View::FIRST && source < call.size());
        index.ok_or_else(|| call.reject(format!("rank {source} is not an in-neighbour")))
    }

    pub fn request(&self, call: &Call, verb: Verb) -> Result<Request, Fault> {
        Ok(Request { window: self.key(call)?, verb, view: view_number(call) })
    }

    pub fn check_form(&self, call: &Call, tensor: &Tensor) -> Result<(), Fault> {
        let (form, held) = (Form::of(tensor), &self.form);
        let reason = || format!("the tensor is {form}, but the window holds {held}");
        if form == *held { Ok(()) } else { Err(call.reject(reason())) }
    }

    /// `role` is "source" or "destination".
    pub fn check_weights(
        &self,
        call: &Call,
        own: f64,
        role: &str,
        side: &[(Rank, f64)],
    ) -> Result<(), Fault> {
        check_weight(call, own, || "self_weight".into())?;
        Nodes::ranks(call).check_side(call, role, side)?;
        if side.iter().any(|edge| edge.0 == call.rank()) {
            return Err(call.reject(format!("a rank cannot be its own {role}")));
        }
        let mut weights = side.iter().map(|edge| edge.1).chain([own]);
        match weights.find(|&weight| !self.dtype().is_float() && weight != 0.0 && weight != 1.0) {
            Some(weight) => {
                Err(call.reject(format!("cannot scale a tensor of {} by {weight}", self.dtype())))
            }
            None => Ok(()),
        }
    }
}
