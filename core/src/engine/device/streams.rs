//! The GPUs of one operation.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::engine::Place;
use crate::gpu::{Access, Detour, Gpus};
use crate::{Device, Fault, Rank, Stream};

#[derive(Clone, Default)]
pub(in crate::engine) struct Streams {
    given: SmallVec<[(Device, Stream); 1]>,
    /// For each of those, once marked.
    accesses: SmallVec<[Result<Arc<Access>, Fault>; 1]>,
    /// Why it keeps off NCCL, if it does.
    pub detour: Option<Detour>,
    /// The communicator at its start. If that fails, even before its first transfer, so does it.
    pub attempt: u64,
}

impl Streams {
    pub fn add(&mut self, device: Device, stream: Stream) {
        if self.given.iter().all(|given| given.0 != device) {
            self.given.push((device, stream));
        }
    }

    pub fn mark(&mut self, gpus: &Gpus, detour: Option<Detour>) {
        let access = |&(device, stream): &(Device, Stream)| gpus.access(device, stream);
        (self.accesses, self.detour) = (self.given.iter().map(access).collect(), detour);
        self.attempt = gpus.connection.attempt();
    }

    pub fn check(&self) -> Result<(), Fault> {
        self.accesses.iter().find_map(|access| access.clone().err()).map_or(Ok(()), Err)
    }

    pub fn access(&self, device: Device) -> Option<&Arc<Access>> {
        self.accesses.iter().flatten().find(|access| access.gpu.device == device)
    }

    pub fn are_working(&self) -> bool {
        self.accesses.iter().flatten().any(|access| access.is_working())
    }

    pub fn nccl_access(&self) -> Option<&Arc<Access>> {
        self.accesses.iter().flatten().next().filter(|_| self.detour.is_none())
    }

    /// What helps to find the cause of a GPU's failure.
    pub fn describe(&self, edges: &[SmallVec<[Rank; 2]>; 2], place: &Place) -> Box<str> {
        let mut peers = edges.concat();
        peers.sort_unstable();
        peers.dedup();
        let peers = if peers.is_empty() { "any rank".into() } else { format!("ranks {peers:?}") };
        let devices: Vec<_> = self.given.iter().map(|given| format!("cuda:{}", given.0)).collect();
        let nccl = place.gpus.connection.describe();
        format!("peers: {peers}; device: {}; {nccl}", devices.join(", ")).into()
    }
}
