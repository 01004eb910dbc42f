//! The TCP link, which is encrypted and outlasts broken connections.
//!
//! | File | Its job |
//! |---|---|
//! | `secret.rs` | TLS settings in which both ends prove that they know the job's secret |
//! | `poller.rs` | Tells which sockets are ready, and wakes a sleeping rank when one is |
//! | `inherited.rs` | Lists the open sockets, so that a forked child can close its copies |
//! | `connection.rs` | Frames over one nonblocking TLS connection |
//! | `listener.rs` | Accepts connections, and bounds what strangers can cost |
//! | `session.rs` | Numbers, acknowledges and reorders frames, so that none is lost. No I/O. |
//! | `peer.rs` | The connections to one peer: dialling, and spreading frames over them |
//! | `link.rs` | The [`TcpLink`] of one rank to all its peers |
//!
//! The rendezvous uses the first five too.
#![forbid(unsafe_code)]

mod connection;
pub mod inherited;
mod link;
mod listener;
mod peer;
mod poller;
mod secret;
mod session;
#[cfg(test)]
mod tests;

pub use connection::Connection;
pub use link::{Contact, TcpLink};
pub use listener::{Listener, bind};
pub use peer::PROTOCOL;
pub use poller::{Poller, Token};
pub use secret::{Secret, Tls};
