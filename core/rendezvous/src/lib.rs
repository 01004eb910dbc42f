//! The *rendezvous*: how the ranks of a job find one another as it starts.
//!
//! Start-up needs only the [`Rendezvous`] trait, through which the ranks tell one another their
//! hosts and addresses. This crate has the provider that needs nothing but one address: rank 0 runs
//! a [`Server`] there, and each other rank is a [`Client`]. The runtime has another, over MPI.
#![forbid(unsafe_code)]

mod client;
mod protocol;
mod provider;
mod server;
#[cfg(test)]
mod tests;

pub use bluefog_tcp::Secret;
pub use client::Client;
pub use protocol::{Address, Member};
pub use provider::{Error, Interrupted, Rendezvous, gather};
pub use server::Server;
