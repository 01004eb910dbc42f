//! Starting and ending MPI.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use mpi::environment::{self, Threading};
use mpi::ffi;

type Hook = (unsafe extern "C" fn(*mut c_void), *mut c_void);

pub extern "C" fn is_finalized() -> bool {
    environment::is_finalized()
}

pub extern "C" fn initialize() -> bool {
    // Dropping the universe would finalize MPI.
    mpi::initialize_with_threading(Threading::Multiple).map(mem::forget).is_some()
}

pub unsafe extern "C" fn is_threaded() -> bool {
    environment::threading_support() == Threading::Multiple
}

pub unsafe extern "C" fn before_finalize(
    hook: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
) {
    let hook: *mut Hook = Box::into_raw(Box::new((hook, context)));
    let mut key = 0;
    // SAFETY: MPI is running. It deletes MPI_COMM_SELF's attributes first when finalizing.
    unsafe {
        ffi::MPI_Comm_create_keyval(Some(no_copy), Some(run), &mut key, ptr::null_mut());
        ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook.cast());
    }
}

unsafe extern "C" fn run(_: ffi::MPI_Comm, _: c_int, hook: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: MPI passes back the box that `before_finalize` made, once.
    unsafe {
        let (hook, context) = *Box::from_raw(hook.cast::<Hook>());
        hook(context);
    }
    ffi::MPI_SUCCESS as c_int
}

unsafe extern "C" fn no_copy(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    keep: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a valid flag.
    unsafe { *keep = 0 };
    ffi::MPI_SUCCESS as c_int
}

pub unsafe extern "C" fn finalize() {
    // SAFETY: MPI is running.
    unsafe { ffi::MPI_Finalize() };
}
