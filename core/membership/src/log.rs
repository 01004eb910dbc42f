//! What membership needs of consensus.

use std::sync::Arc;

use crate::{Command, State};

/// One process's end of an ordered log. All ends apply the same commands in the same order, each at
/// its own pace, so two states with the same [`version`](State::version) are equal.
///
/// `bluefog-consensus` has the real one, and the simulation has one with delays and partitions.
pub trait Log {
    /// Does not wait. The command may be lost, or be applied later than one that follows it, so
    /// propose it again until the state shows its effect.
    fn propose(&self, command: Command);

    /// The latest state that this end knows. It never goes back.
    fn state(&self) -> Arc<State>;
}
