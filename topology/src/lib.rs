//! Who averages with whom, and with what weights.
//!
//! Ranks are numbered from 0. In one round of gossip, rank `i` replaces its value by
//! `sum_j W[i][j] * x_j`, so in every matrix here the **row is the receiver**.
//!
//! - A [`Graph`] is one such round, and [`graphs`] builds the usual ones.
//! - A [`Schedule`] says which graph each round uses, and [`schedules`] builds the usual ones.
//! - A [`Rule`] gives weights to any undirected graph.
//! - [`dynamic`] lists one rank's peers round by round, without weights.
//!
//! Everything is a pure value: ranks that build one from the same arguments agree on it.
//!
//! ```
//! use bluefog_topology::schedules;
//!
//! let schedule = schedules::one_peer_exponential(8)?;
//! let third_round = schedule.weights(1, 2)?;
//! assert_eq!(third_round.sources, [(5, 0.5)]);
//! assert_eq!(third_round.self_weight, 0.5);
//! // Three rounds give all eight ranks the exact mean.
//! assert!((schedule.spectral_gap()? - 1.0).abs() < 1e-12);
//! # Ok::<(), bluefog_topology::Error>(())
//! ```

mod base_k;
mod draws;
pub mod dynamic;
mod eigenvalues;
mod equi_static;
mod error;
mod graph;
pub mod graphs;
pub mod limits;
mod members;
mod plan;
mod properties;
mod random;
mod rules;
mod schedule;
pub mod schedules;
mod simulate;
mod spectrum;
mod survivors;
mod watch;

pub use error::{Error, Result};
pub use graph::{Edge, Graph, Weights};
pub use random::{Random, RandomFamily};
pub use rules::Rule;
pub use schedule::{Rounds, Schedule};
pub use watch::Watch;
