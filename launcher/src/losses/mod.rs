//! The policy for ranks that fail, freeze or vanish: whether bfrun stops its other ranks, what they
//! are told, and which rank is named as the cause. It does no I/O and reads no clock. [`Policy`]
//! takes events and the time, and gives back [`Decision`]s.
//!
//! - A *slot* is a wrapper's number. In it runs the rank of that number, or else a newcomer.
//! - A *loss* is a rank that has ended before its work was done.
//! - A *follower* is a rank that failed only because a peer had ended or kept it waiting.

mod fault;
mod liveness;
mod policy;
mod root_cause;
mod survival;

pub use fault::Fault;
pub use policy::{Decision, Policy};
