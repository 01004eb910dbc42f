//! Messages over TCP, encrypted, and with no loss when a connection breaks. They carry the ranks'
//! TCP link, and bfrun's control traffic between hosts.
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
//! | `mesh.rs` | The [`Mesh`] of one process and all its peers |
//!
//! The rendezvous and consensus use the first five too.
#![forbid(unsafe_code)]

mod connection;
pub mod inherited;
mod listener;
mod mesh;
mod peer;
mod poller;
mod secret;
mod session;
#[cfg(test)]
mod tests;

pub use connection::{Connection, is_other_secret};
pub use listener::{Listener, bind, bind_everywhere};
pub use mesh::{Lost, Mesh};
pub use peer::{CHUNK, Contact, MAX_MESSAGE};
pub use poller::{Poller, Token, Waker};
pub use secret::{Secret, Tls};

/// This build's release and protocol, which all processes of a job must share.
pub fn version() -> String {
    format!("{} (protocol {})", env!("CARGO_PKG_VERSION"), peer::PROTOCOL)
}
