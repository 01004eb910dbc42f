//! How often a GPU's thread looks at its work. Neither the driver nor NCCL can wake it.

use std::time::Duration;

/// How long it polls without sleeping after any news, and while something is waiting for it.
const EAGER: Duration = Duration::from_micros(100);
const URGENT: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_micros(500);

/// How long to sleep, when the last news or submission was `quiet` ago.
pub(crate) fn pause(quiet: Duration, is_urgent: bool) -> Duration {
    match quiet < if is_urgent { URGENT } else { EAGER } {
        true => Duration::ZERO,
        false => (quiet / 8).min(LONGEST),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sleeping_adds_at_most_a_twentieth_to_an_urgent_wait() {
        for quiet in (0..24).map(|power| Duration::from_micros(1 << power)) {
            assert!(pause(quiet, true) <= quiet / 20);
        }
    }

    #[test]
    fn work_that_nobody_waits_for_does_not_keep_a_core_busy() {
        assert_eq!(pause(Duration::from_millis(8), false), LONGEST);
        assert_eq!(pause(Duration::from_secs(1), true), LONGEST);
    }
}
