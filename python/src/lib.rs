//! `bluefog._native`: converts between Python and the Rust crates, and does nothing else.

mod codec;
mod device;
mod dlpack;
mod errors;
mod job;
mod logging;
mod membership;
mod memory;
mod operation;
mod pending;
mod plain;
mod rendezvous;
mod simulation;
mod start;
mod stats;
mod timeline;
mod topology;
mod trackers;
mod waiter;
mod window;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        codec::Codec,
        device::{Device, find_nccl},
        job::{Job, announce_failure},
        logging::set_logging,
        membership::{Members, MembershipView},
        memory::{DType, Memory, View},
        operation::{Machines, Operation, Weights},
        pending::Pending,
        plain::PlainTensors,
        rendezvous::Rendezvous,
        simulation::Simulation,
        start::{Launcher, Reservation},
        timeline::{Span, Timeline},
        topology::{Graph, PeerRounds, Schedule},
        trackers::Trackers,
        window::{PushSum, Reading, Window},
    };
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const RECYCLED: usize = bluefog_core::Pool::THRESHOLD;

    /// How many this process can use, given its affinity and its container's quota.
    #[pyo3::pyfunction]
    fn cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}
