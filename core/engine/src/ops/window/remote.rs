//! The calls that reach into neighbours' windows. `service.rs` has their other half.

use bluefog_tensor::{Alias, Region, Tensor};

use super::lifecycle::{PushSum, Window};
use super::slot::End;
use crate::exchange::Exchange;
use crate::wire::Verb;
use crate::{Call, Fault, Kind, Operation, Rank};

/// A put or an accumulate.
#[derive(Clone, Debug)]
pub struct Write {
    /// Whether to add to the slots, rather than overwrite them.
    pub adds: bool,
    /// The ranks to write to, each with a factor.
    pub destinations: Vec<(Rank, f64)>,
    /// Scales the tensor in place afterwards.
    pub own: f64,
    /// Whether to take each edge's mutex.
    pub locks: bool,
    /// What becomes of p.
    pub push_sum: PushSum,
}

/// Waits until each of `peers` has done what it was asked.
async fn acknowledged(
    call: &Call,
    mut step: Exchange,
    peers: impl Iterator<Item = Rank>,
) -> Result<(), Fault> {
    let nothing = call.allocate(0)?;
    peers.for_each(|peer| step.send(peer, nothing.share()));
    call.exchange(step.tolerating_absence()).await.map(drop)
}

impl Window {
    /// Writes `tensor` to this rank's slot at each destination. It ends once all can see it.
    /// Absent ones are left out, and if it gives away shares, it keeps theirs.
    pub fn write(&self, tensor: Tensor, write: Write) -> Operation {
        let Write { adds, mut destinations, mut own, locks, push_sum } = write;
        let kind = if adds { Kind::WinAccumulate } else { Kind::WinPut };
        self.call(kind, move |call, window| async move {
            window.check_form(&call, &tensor)?;
            window.check_weights(&call, own, "destination", &destinations)?;
            let gives_shares = adds && own != 1.0 && tensor.dtype().is_float();
            let absent = destinations.extract_if(.., |edge| call.is_absent(edge.0));
            let mut unsent: f64 = absent.map(|edge| edge.1).sum();
            let (p, mut step) = (window.state.lock().p, Exchange::default().tolerating_absence());
            for &(peer, weight) in &destinations {
                let (scale, p) = match push_sum {
                    PushSum::Off => (weight, None),
                    PushSum::On => (weight, Some(weight * p)),
                    PushSum::Divided => (weight * p, Some(weight * p)),
                };
                step.request(peer, window.request(&call, Verb::Write { adds, scale, p, locks })?);
                step.send(peer, tensor.region().share());
            }
            let dropped = call.exchange(step).await?;
            let gone = destinations.extract_if(.., |edge| dropped.contains(&edge.0));
            unsent += gone.map(|edge| edge.1).sum::<f64>();
            if gives_shares {
                own += unsent;
            }
            acknowledged(&call, Exchange::default(), destinations.iter().map(|edge| edge.0))
                .await?;
            if own != 1.0 && push_sum != PushSum::Divided {
                let term = (own != 0.0).then(|| (tensor.region().share(), own));
                call.mix(tensor.dtype(), term.into_iter(), tensor.region()).await?;
            }
            let published = window.fetch(&call).await?;
            let mut state = window.state.lock();
            state.published = published;
            if push_sum != PushSum::Off {
                state.p *= own;
            }
            Ok(None)
        })
    }

    /// Fills the slot of each source with a multiple of its registered tensor, one after another.
    pub fn get(&self, sources: Vec<(Rank, f64)>, locks: bool, with_p: bool) -> Operation {
        self.call(Kind::WinGet, move |call, window| async move {
            window.check_weights(&call, 1.0, "source", &sources)?;
            let indices = sources.iter().map(|edge| window.slot_of(&call, edge.0));
            let indices = indices.collect::<Result<Vec<_>, _>>()?;
            let request = window.request(&call, Verb::Get { with_p })?;
            for (index, (peer, weight)) in indices.into_iter().zip(sources) {
                let locking = window.slot(index).lock(End::Owner, locks);
                let _mutex = locking.await;
                let (staged, buffer) = window.fetched.acquire(&call, window.len).await?;
                let mut step = Exchange::of(|step| step.request(peer, request));
                step.receive(peer, buffer);
                let mut dropped = call.exchange(step.tolerating_absence()).await?;
                let p = Region::from_vec(vec![0f64]);
                if with_p && dropped.is_empty() {
                    let step = Exchange::of(|step| step.receive(peer, p.share()));
                    dropped = call.exchange(step.tolerating_absence()).await?;
                }
                if !dropped.is_empty() {
                    continue;
                }
                let p = with_p.then(|| weight * p.to_vec::<f64>()[0]);
                window.slot(index).commit(&call, window.dtype(), staged, false, weight, p);
            }
            Ok(None)
        })
    }

    /// Takes the mutexes of the edges to `destinations`, or with `locks` false releases them.
    /// Neither counts, so either can be repeated. Release them even after a failure to take them.
    pub fn lock_remote(&self, mut destinations: Vec<Rank>, locks: bool) -> Operation {
        // Every rank takes mutexes in order of destination and then source, so none deadlock.
        destinations.sort_unstable();
        self.call(Kind::WinMutex, move |call, window| async move {
            let edges: Vec<_> = destinations.iter().map(|&peer| (peer, 1.0)).collect();
            window.check_weights(&call, 1.0, "destination", &edges)?;
            let verb = if locks { Verb::Lock } else { Verb::Unlock };
            let request = window.request(&call, verb)?;
            for peers in destinations.chunks(if locks { 1 } else { usize::MAX }) {
                let step =
                    Exchange::of(|step| peers.iter().for_each(|&peer| step.request(peer, request)));
                acknowledged(&call, step, peers.iter().copied()).await?;
            }
            Ok(None)
        })
        .surviving_abort(!locks)
    }
}
