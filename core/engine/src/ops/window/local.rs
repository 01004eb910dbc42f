//! The calls that touch only this rank's part of a window.

use bluefog_tensor::{Alias, Tensor};

use super::lifecycle::{PushSum, Window};
use super::slot::{End, SlotFacts, sum_into, term};
use super::state::Contents;
use crate::{Kind, Operation, Rank};

/// A mix of the registered tensor with slots.
#[derive(Clone, Debug)]
pub struct Update {
    /// The weight of the registered tensor.
    pub own: f64,
    /// The slots to use, each with its weight.
    pub sources: Vec<(Rank, f64)>,
    /// Whether to zero those slots afterwards.
    pub resets: bool,
    /// Whether to take their mutexes.
    pub locks: bool,
    /// What becomes of p.
    pub push_sum: PushSum,
}

impl Window {
    /// Mixes into `output`, or else into the registered tensor. Sums run in order of rank.
    /// Unless it resets, the weight of an absent source goes to the tensor.
    pub fn update(&self, update: Update, output: Option<Tensor>) -> Operation {
        let Update { mut own, mut sources, resets, locks, push_sum } = update;
        sources.sort_unstable_by_key(|edge| edge.0);
        self.call(Kind::WinUpdate, move |call, window| async move {
            output.iter().try_for_each(|output| window.check_form(&call, output))?;
            window.check_weights(&call, own, "source", &sources)?;
            let used =
                sources.iter().map(|&(rank, weight)| Ok((window.slot_of(&call, rank)?, weight)));
            let mut used = used.collect::<Result<Vec<_>, _>>()?;
            // A slot that is zeroed holds a share, which stays good when its giver has gone.
            for (index, weight) in used.iter_mut().filter(|_| !resets) {
                let slot = &window.slot(*index);
                if slot.is_vacant() || call.is_absent(slot.source) {
                    own += std::mem::take(weight);
                }
            }
            let mut mutexes = Vec::new();
            for &(index, _) in &used {
                let locking = window.slot(index).lock(End::Owner, locks);
                mutexes.extend(locking.await);
            }
            let result =
                output.as_ref().map_or_else(|| window.tensor(), |out| out.region().share());
            let tensor = window.fetch(&call).await?;
            let sum =
                if output.is_some() { call.host_side(&result).await? } else { tensor.share() };
            {
                let Contents { published, p, slots, .. } = &mut *window.state.lock();
                let mixed_p = used
                    .iter()
                    .fold(own * *p, |sum, &(index, weight)| sum + weight * slots[index].p);
                let (own, divisor) = match push_sum {
                    PushSum::Divided if mixed_p > 0.0 => (own * *p / mixed_p, mixed_p),
                    // All the mass has been given away, and none has come.
                    PushSum::Divided => (1.0, f64::INFINITY),
                    _ => (own, 1.0),
                };
                let mut terms =
                    Vec::from_iter(used.iter().map(|it| slots[it.0].term(it.1 / divisor)));
                let position = sources.partition_point(|edge| edge.0 < call.rank());
                terms.insert(position, term(&tensor, own));
                sum_into(window.dtype(), terms, &sum);
                *published = tensor;
                if push_sum != PushSum::Off && output.is_none() {
                    *p = mixed_p;
                }
                for &(index, _) in used.iter().filter(|_| resets) {
                    slots[index].reset(push_sum != PushSum::Off);
                }
                slots.iter_mut().for_each(|slot| slot.version = 0);
            }
            call.copy(&result, &sum).await?;
            Ok(output)
        })
    }

    /// Copies the slot of `source` to `output`, and tells `report` what else it held at that
    /// moment. With `resets`, the slot and its p are then zero.
    pub fn read(
        &self,
        source: Rank,
        output: Tensor,
        resets: bool,
        report: impl FnOnce(SlotFacts) + Send + 'static,
    ) -> Operation {
        self.call(Kind::WinRead, move |call, window| async move {
            window.check_form(&call, &output)?;
            let copy = call.host_side(output.region()).await?;
            let index = window.slot_of(&call, source)?;
            {
                let slot = &mut window.slot(index);
                sum_into(window.dtype(), [slot.term(1.0)], &copy);
                report(slot.facts((call.context().clock)()));
                if resets {
                    slot.reset(true);
                }
            }
            call.copy(output.region(), &copy).await?;
            Ok(Some(output))
        })
    }

    /// Takes the mutexes of the edges from `sources`. It does not count, so it can be repeated.
    pub fn lock_own(&self, mut sources: Vec<Rank>) -> Operation {
        sources.sort_unstable();
        self.call(Kind::WinMutex, move |call, window| async move {
            for source in sources {
                let index = window.slot_of(&call, source)?;
                let locking = window.slot(index).lock(End::Owner, true);
                let guard = locking.await;
                window.slot(index).keep(End::Owner, guard);
            }
            Ok(None)
        })
    }

    /// Releases them, once [`lock_own`](Self::lock_own) has ended. It does not wait for earlier
    /// calls: a put among those may be waiting for a neighbour that is in the same position.
    pub fn unlock_own(&self, sources: Vec<Rank>) -> Operation {
        let window = self.0.clone();
        let operation = Operation::new(window.signature(Kind::WinMutex), |call| async move {
            for source in sources {
                let index = window.slot_of(&call, source)?;
                window.slot(index).unlock(End::Owner);
            }
            Ok(None)
        });
        operation.one_sided().surviving_abort(true)
    }

    /// Lets neighbours fetch what a tensor on a GPU holds now. Like `unlock_own`, which it may
    /// precede, it does not wait for earlier calls.
    pub fn publish(&self) -> Operation {
        let window = self.0.clone();
        let operation = Operation::new(window.signature(Kind::WinUpdate), |call| async move {
            let published = window.fetch(&call).await?;
            window.state.lock().published = published;
            Ok(None)
        });
        operation.one_sided()
    }

    /// Registers other memory of the same dtype and shape, as when a tensor has moved, and
    /// publishes it.
    pub fn move_to(&self, tensor: Tensor) -> Operation {
        self.call(Kind::WinUpdate, move |call, window| async move {
            window.check_form(&call, &tensor)?;
            let published = call.fetch(tensor.region()).await?;
            let mut state = window.state.lock();
            (state.tensor, state.published) = (tensor.into_region(), published);
            Ok(None)
        })
    }
}
