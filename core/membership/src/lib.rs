//! Who is in a job, and the rules by which that changes. No I/O, no clock and no tensors.
//!
//! - A [`View`] is one numbered state of the job: its members, and the ranks that it has lost.
//!   Ranks that hold the same view number agree on both.
//! - [`Membership`] is what one rank knows: the views so far, and which members are *draining*.
//!   A draining rank has run out of work and waits in `bf.join()`. It stays a member, but takes no
//!   part in calls until the next epoch.
//! - [`Participants`] are the members that one collective call waits for.

mod machines;
mod membership;
mod participants;
mod view;

pub use machines::Machines;
pub use membership::Membership;
pub use participants::{Participants, Scope, Snapshot};
pub use view::{Rank, View, ViewNumber};
