//! Who is in a job, and the rules by which that changes. No I/O, no clock and no tensors.
//!
//! What the engine knows:
//!
//! - A [`View`] is one numbered state of the job: its members, and the ranks that it has lost.
//!   Ranks that hold the same view number agree on both.
//! - [`Membership`] is what one rank knows: the views so far, and which members are *draining*.
//!   A draining rank has run out of work and waits in `bf.join()`. It stays a member, but takes no
//!   part in calls until the next epoch.
//! - A [`Subgroup`] is some of the ranks, which make calls among themselves.
//! - [`Participants`] are the members that one collective call waits for.
//!
//! How a job that may lose or gain ranks agrees on its views:
//!
//! - A [`Log`] gives all processes the same [`Command`]s in the same order.
//! - Each applies them to its copy of the [`State`], which makes the views.
//! - A [`Member`] is one process's part: what it proposes, and when its program must wait.

mod command;
mod log;
mod machines;
mod member;
mod membership;
mod participants;
mod process;
mod state;
mod stop;
mod subgroup;
mod transition;
mod view;
mod voters;

pub use command::{Command, Departure};
pub use log::Log;
pub use machines::Machines;
pub use member::{Member, Verdict};
pub use membership::Membership;
pub use participants::{Participants, Scope, Snapshot};
pub use process::{Address, Incarnation, Position, Process, Stage};
pub use state::{Change, Ending, Loss, State, Terms};
pub use stop::Stop;
pub use subgroup::Subgroup;
pub use transition::Transition;
pub use view::{Rank, View, ViewNumber};
