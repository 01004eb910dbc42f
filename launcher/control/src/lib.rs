//! The control connections between `bfrun` and the processes of its job. They carry no tensors.
//!
//! `bfrun` listens with a [`Server`], and gives its address and a secret to the job through the
//! environment. A [`Client`] connects with that secret and says what the connection is for: its
//! [`Purpose`]. All messages, on these connections and on the ssh or srun to another host, are sent
//! as [`frame`]s.
//!
//! The library inside a rank needs only [`Member`] and [`notify`].

pub mod frame;
mod member;
mod messages;
mod progress;
mod socket;

pub use member::{CallCounter, Member, notify};
pub use messages::{Heartbeat, Loss, Notice, Purpose, Rank, Stream};
pub use progress::{Call, Progress};
pub use socket::{Client, Connection, Server, random_token, set_keepalive};
