//! A *transition*: a planned change of the members, which all of them make before the same step.
//!
//! 1. It is opened when a newcomer waits, or a member asks for it.
//! 2. Each member *holds*: it names the first step that it has not begun, and does not begin that
//!    step yet. The furthest of those is the transition's position, so no member is past it.
//! 3. The members go on to that position, do there what they must do together, and are *ready*.
//! 4. The state then removes those that leave, and admits the newcomers. No call is in flight.
//!
//! A member that is lost meanwhile is no longer waited for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Incarnation, Position};

/// A transition that has been opened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transition {
    pub(crate) holds: BTreeMap<Incarnation, Position>,
    /// Where the members make it. It is known once all of them hold.
    pub position: Option<Position>,
    /// The newcomers that were waiting by then. Later ones wait for the next transition.
    pub arrivals: Vec<Incarnation>,
    /// The members that are ready: where each is, and whether it leaves.
    pub(crate) ready: BTreeMap<Incarnation, (Position, bool)>,
}
