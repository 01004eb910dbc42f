//! The target's half of each one-sided call. `remote.rs` has the other half, step for step.

use std::sync::Arc;

use bluefog_membership::{Rank, Subgroup, View};
use bluefog_tensor::{Alias, Region};

use super::slot::End;
use super::state::WindowState;
use crate::call::{Call, Coroutine, Service};
use crate::exchange::Exchange;
use crate::wire::{Request, Verb};
use crate::{Fault, Kind, Signature};

impl Service for WindowState {
    fn signature_of(&self, request: &Request) -> Signature {
        self.signature(match request.verb {
            Verb::Write { adds: false, .. } => Kind::WinPut,
            Verb::Write { adds: true, .. } => Kind::WinAccumulate,
            Verb::Get { .. } => Kind::WinGet,
            Verb::Lock | Verb::Unlock => Kind::WinMutex,
        })
    }

    fn subgroup(&self) -> Option<Arc<Subgroup>> {
        self.subgroup.get().cloned()
    }

    fn serve(self: Arc<Self>, call: Call, client: Rank, request: Request) -> Coroutine {
        Box::pin(async move { self.answer(&call, client, request).await.map(|()| None) })
    }

    fn release(&self, client: Option<Rank>) {
        let in_job = |rank: Rank| self.subgroup.get().map_or(rank, |group| group.ranks()[rank]);
        for slot in &mut self.state.lock().slots {
            if client.is_none() {
                slot.unlock(End::Owner);
            }
            if client.is_none_or(|client| client == in_job(slot.source)) {
                slot.unlock(End::Neighbour);
            }
        }
    }
}

impl WindowState {
    async fn answer(&self, call: &Call, sender: Rank, request: Request) -> Result<(), Fault> {
        let not_received = || Fault::NotReceived { sender, receiver: call.context().rank };
        let client = call.in_call(sender).ok_or_else(not_received)?;
        let may_add = request.view > View::FIRST && !matches!(request.verb, Verb::Get { .. });
        let found = self.find_slot(client, may_add);
        let index = || found.ok_or_else(not_received);
        match request.verb {
            Verb::Get { with_p } => return self.give(call, client, with_p).await,
            Verb::Write { adds, scale, p, locks } => {
                let locking = self.slot(index()?).lock(End::Neighbour, locks);
                let _mutex = locking.await;
                let (staged, buffer) = self.arriving.acquire(call, self.len).await?;
                call.exchange(Exchange::of(|step| step.receive(client, buffer))).await?;
                self.slot(index()?).commit(call, self.dtype(), staged, adds, scale, p);
            }
            Verb::Lock => {
                let locking = self.slot(index()?).lock(End::Neighbour, true);
                let guard = locking.await;
                self.slot(index()?).keep(End::Neighbour, guard);
            }
            Verb::Unlock => self.slot(index()?).unlock(End::Neighbour),
        }
        // The acknowledgement: the client offers nothing, and declining that takes no wait.
        call.exchange(Exchange::of(|step| step.decline(client))).await.map(drop)
    }

    /// Sends a snapshot, so that this rank's own calls need not wait for the client.
    async fn give(&self, call: &Call, client: Rank, with_p: bool) -> Result<(), Fault> {
        let (staged, snapshot) = self.leaving.acquire(call, self.len).await?;
        let p = {
            let state = self.state.lock();
            snapshot.copy_from(&state.published);
            Region::from_vec(vec![state.p])
        };
        call.exchange(Exchange::of(|step| step.send(client, snapshot))).await?;
        drop(staged);
        if with_p {
            call.exchange(Exchange::of(|step| step.send(client, p))).await?;
        }
        Ok(())
    }
}
