//! How a thread waits: it yields for a while, then sleeps. Busy polling would cost milliseconds an
//! exchange once ranks outnumber cores.

use std::time::Duration;

/// The longest sleep, which is also how often a waiting caller checks for Ctrl-C.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// How long a waiting caller yields. Waking from sleep costs tens of microseconds.
pub(super) const CALLER_PATIENCE: Duration = Duration::from_micros(300);
/// The progress thread competes with the computation, so it gives up sooner.
pub(super) const BACKGROUND_PATIENCE: Duration = Duration::from_micros(20);
/// How long a caller whose own call has ended goes on serving its neighbours' requests.
pub(super) const WINDING_DOWN: Duration = Duration::from_micros(100);

/// How long to sleep after `idle` without news. A link that rings no bell is polled, less often
/// the longer nothing happens, so that sleeping adds at most an eighth to a wait.
pub(super) fn nap(idle: Duration, rings_bell: bool) -> Duration {
    if rings_bell {
        TICK
    } else {
        (idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(10))
    }
}
