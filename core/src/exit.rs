//! Hooks that run when the process exits. Unlike those of `atexit`, they see its status.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Calls `action` with the exit status, and never drops it.
pub(crate) fn at_exit<F: Fn(c_int) + Send + 'static>(action: F) {
    extern "C" fn handler<F: Fn(c_int)>(status: c_int, action: *mut c_void) {
        // SAFETY: the pointer comes from `Box::into_raw` below, and is never released.
        let action = unsafe { &*action.cast::<F>() };
        action(status);
    }
    // SAFETY: the handler stays mapped, since the progress thread already forbids unloading us.
    unsafe { on_exit(handler::<F>, Box::into_raw(Box::new(action)).cast()) };
}
