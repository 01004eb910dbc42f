//! The ranks' GPUs have a connection of their own. The engine carries the messages that build and
//! end it, and this trait is where it delivers them.

use bluefog_membership::View;

use crate::{Fault, Operation};

/// One rank's GPUs. The ranks connect them in numbered *attempts*: a failure on any rank ends the
/// attempt on all, and the next call on a GPU begins another.
pub trait DeviceBackend: Send + Sync {
    /// Called in every pass of the engine. Gives the attempts that this rank has ended since, each
    /// with the cause, and the engine tells the other ranks.
    fn poll(&self) -> Vec<(u64, Fault)>;

    /// The number of the current attempt.
    fn attempt(&self) -> u64;

    /// This rank's part in the current attempt, if that has yet to begin here and `is_awaited` says
    /// that a peer has begun it. `None` also if this rank has never used a direct route.
    fn connect_if(&self, is_awaited: &dyn Fn(u64) -> bool) -> Option<Operation>;

    /// A peer has ended an attempt.
    fn on_peer_failure(&self, attempt: u64, fault: &Fault);

    /// The link to a peer has failed.
    fn on_broken_link(&self, fault: &Fault);

    /// The members have changed, which ends the attempt with `fault`. All ranks hear of that.
    fn on_view(&self, view: &View, fault: &Fault);

    /// Newcomers have been admitted, so the ranks decide anew how to connect their devices.
    fn on_admission(&self, view: &View);
}
