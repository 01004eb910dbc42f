//! What the operations of one rank share.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Operation;
use crate::gpu::Gpus;
use crate::wire::{Key, Request};
use crate::{Fault, Kind, Pool, Rank, Signature};
use bluefog_membership::Membership;

/// Answers peers' requests while this rank's program does something else.
pub(crate) trait Service: Send + Sync {
    fn serve(self: Arc<Self>, client: Rank, request: Request) -> Operation;

    /// Lets go of the locks of a client that has died, or with `None` of all aborted programs.
    fn release(&self, client: Option<Rank>);
}

/// What operations know of the rank that runs them.
pub(crate) struct Place {
    pub rank: Rank,
    pub size: usize,
    pub pool: Pool,
    pub gpus: Gpus,
    pub roster: Mutex<Membership>,

    /// By the key of the call that created each.
    pub services: Mutex<FxHashMap<Key, Arc<dyn Service>>>,
    /// Once this rank has used NCCL: makes its part in building the next communicator.
    pub reconnect: OnceLock<Box<dyn Fn() -> Option<Operation> + Send + Sync>>,
    /// Operations that waited for a lock or a GPU, and may now go on.
    pub(super) woken: Mutex<Vec<u64>>,
}

impl Place {
    pub fn new(rank: Rank, size: usize, pool: Pool, gpus: Gpus) -> Self {
        let roster = Mutex::new(Membership::new(rank, size));
        let (services, reconnect, woken) = Default::default();
        Self { rank, size, pool, gpus, roster, services, reconnect, woken }
    }

    /// Whether the job goes on after a loss.
    pub fn survives(&self) -> bool {
        self.roster.lock().survives
    }

    /// The operation that answers a request.
    pub(super) fn serve(&self, client: Rank, request: Request) -> Operation {
        let (service, rank) = (self.services.lock().get(&request.window).cloned(), self.rank);
        match service {
            Some(service) => service.serve(client, request),
            None => Operation::new(Signature::new(Kind::ANY, None), |_| async move {
                Err(Fault::NoWindow { rank })
            }),
        }
    }
}
