//! The real [`Log`](bluefog_membership::Log) of a job that may lose or gain ranks. Every process
//! runs a [`Node`] on one thread, which needs neither the GIL nor the engine. The nodes agree by
//! Raft, through openraft: a few members vote, and all other processes only follow.
//!
//! | File | Its job |
//! |---|---|
//! | `raft.rs`, `store.rs`, `network.rs` | What openraft needs: its types, a log in memory, and calls |
//! | `messages.rs`, `sockets.rs` | What the nodes say, and their encrypted connections |
//! | `shared.rs` | What one node knows |
//! | `liveness.rs` | Heartbeats, the lease, and news of deaths |
//! | `leader.rs` | Removes dead and silent processes, and chooses the voters |
//! | `recovery.rs` | Starts the log again when most voters are known to be dead |
//! | `serve.rs` | Answers requests |
//! | `node.rs` | The thread, and its owner's handle |
//! | `client.rs` | Asks a job for its status, or for a rank |
//! | `simulated.rs` | A log without Raft or sockets, whose faults come from a seed |
#![forbid(unsafe_code)]

mod client;
mod leader;
mod liveness;
mod messages;
mod network;
mod node;
mod raft;
mod recovery;
mod serve;
mod shared;
pub mod simulated;
mod sockets;
mod store;
#[cfg(test)]
mod tests;

pub use client::{Client, ClientError};
pub use messages::{Progress, Refusal, Status, Welcome};
pub use node::{Node, Setup};
pub use shared::Fate;
pub use sockets::control_address;
