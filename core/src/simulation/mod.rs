//! Whole jobs inside one process: the real engines, over simulated links.
//!
//! A [`Simulation`] tests the protocol, by delivering messages in any order. A [`TimedJob`] runs
//! users' programs, on a network that has a latency and a bandwidth.

mod delays;
mod shuffled;
mod timed;

pub use delays::Conditions;
pub use shuffled::Simulation;
pub use timed::{TimedJob, Turn};
