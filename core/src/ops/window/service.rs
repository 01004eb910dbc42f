//! The target's half of each one-sided call. `remote.rs` has the other half, step for step.

use std::sync::Arc;

use super::Inner;
use super::slot::End;
use crate::engine::{Call, Exchange, Service};
use crate::wire::Verb;
use crate::{Fault, Kind, Operation, Rank, Region};

impl Service for Inner {
    fn serve(self: Arc<Self>, client: Rank, verb: Verb) -> Operation {
        let kind = match verb {
            Verb::Write { adds: false, .. } => Kind::WinPut,
            Verb::Write { adds: true, .. } => Kind::WinAccumulate,
            Verb::Get { .. } => Kind::WinGet,
            Verb::Lock | Verb::Unlock => Kind::WinMutex,
        };
        Operation::new(self.signature(kind), |call| async move {
            self.answer(&call, client, verb).await.map(|()| None)
        })
    }

    fn release(&self) {
        for slot in &mut self.state.lock().slots {
            slot.unlock(End::Owner);
            slot.unlock(End::Neighbour);
        }
    }
}

impl Inner {
    async fn answer(&self, call: &Call, client: Rank, verb: Verb) -> Result<(), Fault> {
        let index = || {
            let index = self.sources.binary_search(&client);
            index.map_err(|_| Fault::NotReceived { sender: client, receiver: call.rank() })
        };
        match verb {
            Verb::Get { with_p } => return self.give(call, client, with_p).await,
            Verb::Write { adds, scale, p, locks } => {
                let locking = self.state.lock().slots[index()?].lock(End::Neighbour, locks);
                let _mutex = locking.await;
                let (staged, buffer) = self.arriving.acquire(call, self.len).await?;
                call.exchange(Exchange::of(|step| step.receive(client, buffer))).await?;
                self.state.lock().slots[index()?].commit(self.dtype(), staged, adds, scale, p);
            }
            Verb::Lock => {
                let locking = self.state.lock().slots[index()?].lock(End::Neighbour, true);
                let guard = locking.await;
                self.state.lock().slots[index()?].keep(End::Neighbour, guard);
            }
            Verb::Unlock => self.state.lock().slots[index()?].unlock(End::Neighbour),
        }
        // The acknowledgement: the client offers nothing, and declining that takes no wait.
        call.exchange(Exchange::of(|step| step.decline(client))).await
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
