//! A futex on which a rank sleeps until a peer has news for it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rustix::thread::futex;

const ARMED: u32 = 1;

/// Ringing costs a system call only while someone listens. A listener arms the doorbell, checks once
/// more for work, and then sleeps; a ring after the arming cuts that sleep short.
///
/// All zeroes is a valid doorbell, and it works across processes.
#[derive(Default)]
#[repr(transparent)]
pub struct Doorbell(CachePadded<AtomicU32>);

/// Proof of having armed a doorbell.
pub struct Armed<'a>(&'a Doorbell, u32);

impl Doorbell {
    /// Asks to be woken by the next ring.
    pub fn arm(&self) -> Armed<'_> {
        let state = self.0.fetch_or(ARMED, Ordering::SeqCst) | ARMED;
        fence(Ordering::SeqCst);
        Armed(self, state)
    }

    /// Lets a sleeper sleep through rings, until someone arms the doorbell again.
    pub fn disarm(&self) {
        self.0.fetch_and(!ARMED, Ordering::SeqCst);
    }

    /// Wakes the sleepers, if it is armed.
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        let state = self.0.load(Ordering::Relaxed);
        // Adding one both disarms the doorbell and changes the value that sleepers wait on.
        let next = state.wrapping_add(1);
        if state & ARMED != 0
            && self.0.compare_exchange(state, next, Ordering::SeqCst, Ordering::Relaxed).is_ok()
        {
            // Waking fails only for a bad address.
            let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

impl Armed<'_> {
    /// Returns when the doorbell has rung, `limit` has passed or a signal has come.
    pub fn sleep(self, limit: Duration) {
        let limit = limit.try_into().ok();
        // Each error is one of those three reasons to return.
        let _ = futex::wait(&self.0.0, futex::Flags::empty(), self.1, limit.as_ref());
    }
}

/// The two doorbells of a rank.
#[derive(Default)]
#[repr(C)]
pub struct Doorbells {
    /// Rung by every message, for a thread that waits on an operation.
    pub traffic: Doorbell,
    /// Rung only when the idle progress thread has work, so that ordinary traffic costs no wake-up.
    pub service: Doorbell,
}

impl Doorbells {
    /// Wakes whichever thread drives the engine.
    pub fn ring_both(&self) {
        self.traffic.ring();
        self.service.ring();
    }
}

/// A rank's doorbells, in whatever memory its peers can reach.
pub type SharedDoorbells = Arc<dyn Deref<Target = Doorbells> + Send + Sync>;
