//! The [`Window`] type: creating and freeing a window, and keeping a rank's calls on it in order.

use std::sync::{Arc, OnceLock};

use bluefog_membership::{Rank, Scope};
use bluefog_tensor::{Alias, Tensor};
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;

use super::slot::{Slot, Staging};
use super::state::{Contents, WindowState};
use crate::ops::collective::wait_for_all;
use crate::{Call, Fault, Form, Kind, Operation, Outcome};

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

/// One rank's part of a window. Its methods build operations.
#[derive(Clone)]
pub struct Window(pub(super) Arc<WindowState>);

impl Window {
    /// A window on `tensor` with a slot for each of `sources`. [`create`](Self::create) opens it.
    pub fn new(name: &str, tensor: Tensor, mut sources: Vec<Rank>) -> Self {
        sources.sort_unstable();
        sources.dedup();
        let slots = sources.into_iter().map(Slot::new).collect();
        Self(Arc::new(WindowState {
            name: name.into(),
            form: Form::of(&tensor),
            len: tensor.region().len(),
            home: Mutex::default(),
            subgroup: OnceLock::new(),
            state: Mutex::new(Contents {
                published: tensor.region().share(),
                tensor: tensor.into_region(),
                p: 1.0,
                slots,
            }),
            call_lock: AsyncMutex::default(),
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
                return Err(call.reject(format!("a window cannot hold {}", window.dtype())));
            }
            let key = call.key().filter(|_| window.home.lock().is_none());
            let key = key.ok_or_else(|| call.reject("this window has been created before"))?;
            if let Some(group) = call.subgroup() {
                window.subgroup.get_or_init(|| group.clone());
            }
            *window.home.lock() = Some((Arc::downgrade(call.context()), key));
            let published = window.fetch(&call).await?;
            window.state.lock().published = published;
            if !zero_init {
                let Contents { published, slots, .. } = &mut *window.state.lock();
                for slot in slots {
                    slot.start_as(published, call.allocate(window.len)?);
                }
            }
            // Served from now on, since a neighbour may end the header allgather first.
            call.context().services.lock().insert(key, window.clone());
            let opening = scopeguard::guard(&window, |window| window.close());
            wait_for_all_members(&call).await?;
            scopeguard::ScopeGuard::into_inner(opening);
            Ok(None)
        })
        .collective(Scope::Working)
    }

    /// Collective, after an admission: the window becomes one with those that the newcomers have
    /// created alone. The slots of the ranks `vacated` hold nothing until they are written.
    pub fn reopen(&self, vacated: Vec<Rank>) -> Operation {
        let window = self.0.clone();
        Operation::new(window.signature(Kind::WinCreate), |call| async move {
            let (_call_lock, earlier) = (window.call_lock.lock().await, window.key(&call)?);
            let key = call.key().expect("a collective has a key");
            let published = window.fetch(&call).await?;
            {
                let state = &mut *window.state.lock();
                state.published = published;
                let slots = state.slots.iter_mut().filter(|slot| vacated.contains(&slot.source));
                slots.for_each(|slot| *slot = Slot::added(slot.source));
            }
            call.context().services.lock().insert(key, window.clone());
            *window.home.lock() = Some((Arc::downgrade(call.context()), key));
            let waited = wait_for_all_members(&call).await;
            call.context().services.lock().remove(&earlier);
            waited.map(|()| None)
        })
        .collective(Scope::Working)
    }

    /// Collective. All ranks' earlier calls on the window end first.
    pub fn free(&self) -> Operation {
        let window = self.0.clone();
        Operation::new(window.signature(Kind::WinFree), |call| async move {
            let _call_lock = window.call_lock.lock().await;
            wait_for_all_members(&call).await?;
            window.close();
            Ok(None)
        })
        .collective(Scope::Working)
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
        self.0.state.lock().slots.iter().any(|slot| slot.source == source && slot.writes > 0)
    }

    /// A call of this rank alone, which waits for the earlier ones.
    pub(super) fn call<Body>(
        &self,
        kind: Kind,
        body: impl FnOnce(Call, Arc<WindowState>) -> Body + Send + 'static,
    ) -> Operation
    where
        Body: Future<Output = Result<Outcome, Fault>> + Send,
    {
        let window = self.0.clone();
        Operation::new(window.signature(kind), |call| async move {
            let _call_lock = window.call_lock.lock().await;
            window.key(&call)?;
            body(call, window.clone()).await
        })
        .one_sided()
    }
}

/// A rank that is draining would be left with other windows than the rest.
async fn wait_for_all_members(call: &Call) -> Result<(), Fault> {
    wait_for_all(call).await?;
    let (membership, participants) = (call.context().membership(), call.participants());
    let draining = participants.absent().iter().find(|&&rank| membership.view().contains(rank));
    draining.map_or(Ok(()), |&rank| Err(Fault::Needed { rank }))
}
