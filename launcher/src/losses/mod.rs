//! The policy for ranks that fail, freeze or vanish: whether the job goes on without them, what
//! the other ranks are told, and which rank is named as the cause. It does no I/O and reads no
//! clock. [`Policy`] takes events and the time, and gives back [`Decision`]s.
//!
//! - A *loss* is a rank that has ended before its work was done.
//! - To *evict* a rank is to have it killed, because it is frozen or does not exit.
//! - A *follower* is a rank that failed only because a peer had ended or kept it waiting.

mod fault;
mod liveness;
mod policy;
mod root_cause;

pub use fault::Fault;
pub use policy::{Decision, Policy};
