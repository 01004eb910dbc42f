//! The control connections between `bfrun` and the processes of its job. They carry no tensors.
//!
//! `bfrun` listens with a [`Server`], and gives its name to the job through the environment. A
//! [`Client`] connects and says what the connection is for: its [`Purpose`]. All messages, on these
//! connections and on the ssh or srun to another host, are sent as [`frame`]s.
//!
//! The library inside a rank needs only [`Meeting`], [`Member`] and [`notify`].

pub mod frame;
pub mod meeting;
mod member;
mod messages;
mod progress;
mod socket;

pub use meeting::Meeting;
pub use member::{CallCounter, Member, notify};
pub use messages::{Greeting, Heartbeat, Loss, News, Notice, Purpose, Rank, Stream, Update};
pub use progress::{Call, Progress};
pub use socket::{ADDRESS, Client, Connection, RANK, Server, dial, random_token};
