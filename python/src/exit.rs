//! What a rank does when its process ends.
//!
//! A rank that succeeds waits for the others; one that fails must go at once, so that the launcher
//! stops the job. Python's `atexit` cannot see the exit status, but glibc's `on_exit` can.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use bluefog_control::{Call, CallCounter, Member, Notice, notify};
use bluefog_core::{Ending, Job, Kind, Timeline};
use pyo3::prelude::*;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Calls `action` with the exit status, and never drops it.
fn at_exit<F: Fn(c_int) + Send + 'static>(action: F) {
    extern "C" fn handler<F: Fn(c_int)>(status: c_int, action: *mut c_void) {
        // SAFETY: the pointer comes from `Box::into_raw` below, and is never released.
        let action = unsafe { &*action.cast::<F>() };
        action(status);
    }
    // SAFETY: Python never unloads an extension, so the handler stays mapped.
    unsafe { on_exit(handler::<F>, Box::into_raw(Box::new(action)).cast()) };
}

/// The tensors of unfinished operations outlive the interpreter, since we hold references to them.
pub fn leave_at_exit(job: Arc<Job>) {
    at_exit(move |status| {
        if status == 0 {
            job.leave();
        } else if !job.communicator().is_forked() {
            job.communicator().stop();
        }
    });
}

/// Under `--min-np`, bfrun compares how far the ranks have come, to choose the job's exit code.
pub fn count_call(member: Option<&Member>, kind: Kind) {
    let Some(member) = member.filter(|member| member.survives) else { return };
    member.calls.count(match kind {
        Kind::Join => Call::Join,
        Kind::Barrier | Kind::WinFree => Call::Barrier,
        Kind::Allreduce { local: false, .. }
        | Kind::Allgather
        | Kind::Broadcast { .. }
        | Kind::WinCreate => Call::Collective,
        Kind::Copy | Kind::WinRead | Kind::WinUpdate => return, // These move no data between ranks.
        _ => Call::Training,
    });
}

pub fn report_calls_at_exit(job: Arc<Job>, calls: CallCounter) {
    at_exit(move |_| {
        if !job.communicator().is_forked() {
            calls.report();
        }
    });
}

pub fn note_failure_at_exit(timeline: Arc<Timeline>) {
    at_exit(move |status| {
        if status != 0 {
            timeline.end(Ending::Failed);
        }
    });
}

/// Tells bfrun that this rank has an uncaught exception, in case its exit blocks, and whether a
/// peer has caused that.
#[pyfunction]
pub fn announce_failure(py: Python<'_>, has_followed: bool) {
    py.detach(|| {
        if !has_followed {
            notify(Notice::Recovered);
        }
        notify(Notice::Failing);
    });
}
