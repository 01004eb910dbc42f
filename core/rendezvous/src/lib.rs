//! The *rendezvous*: how the ranks of a job find one another as it starts.
//!
//! Start-up needs only the [`Rendezvous`] trait, through which the ranks tell one another their
//! hosts and addresses. It has these providers:
//!
//! - One that needs nothing but an address. Rank 0 runs a [`Server`] there, and each other rank is
//!   a [`Client`].
//! - `bfrun`, by [`at_launcher`].
//! - MPI, in the runtime.
//! - [`Alone`], for a job that starts with one rank.
#![forbid(unsafe_code)]

mod alone;
mod bfrun;
mod client;
mod protocol;
mod provider;
mod server;
#[cfg(test)]
mod tests;

pub use alone::Alone;
pub use bfrun::at_launcher;
pub use bluefog_tcp::Secret;
pub use client::Client;
pub use protocol::{Address, Member, host};
pub use provider::{Error, Interrupted, Rendezvous, gather};
pub use server::Server;
