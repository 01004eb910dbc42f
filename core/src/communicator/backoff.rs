//! How a thread waits: it yields for a while, then sleeps. Busy polling would cost milliseconds an
//! exchange once ranks outnumber cores.

use std::thread;
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

/// The longest sleep, which is also how often a waiting caller checks for Ctrl-C.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// How long a waiting caller yields. Waking from sleep costs tens of microseconds.
const CALLER_PATIENCE: Duration = Duration::from_micros(300);
/// The progress thread competes with the computation, so it gives up sooner.
pub(super) const BACKGROUND_PATIENCE: Duration = Duration::from_micros(20);
/// A shorter poll interval is not worth the system's slack in ending a sleep.
pub(super) const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
/// How long a caller whose own call has ended goes on serving its neighbours' requests.
pub(super) const WINDING_DOWN: Duration = Duration::from_micros(100);

/// How long to sleep after `idle` without news. A link that rings no doorbell is polled, less often
/// the longer nothing happens, so that sleeping adds at most an eighth to a wait.
pub(super) fn backoff(idle: Duration, rings_doorbell: bool) -> Duration {
    if rings_doorbell {
        TICK
    } else {
        (idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(10))
    }
}

/// Notices when the program makes one nonblocking call after another. Waking the progress thread
/// for each would take several times as long as the call, so it looks in at intervals instead.
#[derive(Default)]
pub(super) struct Burst {
    /// When the thread last ran out of work, and how many visits the engine had had by then.
    last: Option<(Instant, usize)>,
}

impl Burst {
    pub const INTERVAL: Duration = Duration::from_micros(200);

    /// Call this whenever there is nothing to do.
    pub fn goes_on(&mut self, now: Instant, visits: usize) -> bool {
        let last = self.last.replace((now, visits));
        last.is_some_and(|(then, earlier)| visits != earlier && now - then < 3 * Self::INTERVAL)
    }
}

/// Notices when the cores are shared with programs that never yield. A yield then gives away a
/// whole time slice, whereas a sleeper that is woken runs at once.
#[derive(Default)]
pub(super) struct Contention {
    until: AtomicCell<Option<Instant>>,
    /// Whether the last yield let another thread run, which may be the peer that is awaited.
    is_crowded: AtomicCell<bool>,
}

impl Contention {
    /// A yield that takes this long has met such a program.
    const SLICE: Duration = Duration::from_micros(700);
    /// How long to remember that.
    const MEMORY: Duration = Duration::from_millis(50);
    /// How long to spin meanwhile, before sleeping.
    const SPIN: Duration = Duration::from_micros(5);

    /// How long to spin on a core that no one else wants, since a peer that is in step answers
    /// sooner than a yield returns. A yield that takes longer than this has let someone else run.
    const MOMENT: Duration = Duration::from_micros(3);

    /// Passes a moment, `idle` after the last news. Returns false if it is time to sleep instead.
    pub fn pause(&self, now: Instant, idle: Duration) -> bool {
        if self.until.load().is_some_and(|until| now < until) {
            return idle < Self::SPIN;
        }
        if (self.is_crowded.load() || idle >= Self::MOMENT) && idle < CALLER_PATIENCE {
            thread::yield_now();
            let away = now.elapsed();
            self.is_crowded.store(away > Self::MOMENT);
            if away > Self::SLICE {
                self.until.store(Some(Instant::now() + Self::MEMORY));
            }
        }
        idle < CALLER_PATIENCE
    }
}
