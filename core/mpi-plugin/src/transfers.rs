//! The data path. rsmpi's safe calls discard error codes, so these are raw.
//!
//! Open MPI's handles are pointers, so they cross the interface as they are.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use bluefog_mpi_abi::{Comm, Matched, Reader, Request, SUCCESS};
use mpi::ffi;
use mpi::raw::AsRaw;

use crate::communicators::borrow;

const TAG: c_int = 0;
const _: () = assert!(SUCCESS == ffi::MPI_SUCCESS as c_int);
const _: () = assert!(size_of::<Request>() == size_of::<ffi::MPI_Request>());

fn raw(request: &mut Request) -> *mut ffi::MPI_Request {
    ptr::from_mut(request).cast()
}

pub unsafe extern "C" fn describe(code: c_int, read: Reader, context: *mut c_void) {
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the size that MPI asks for, and MPI says how much it has written.
    unsafe {
        ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len);
        read(context, text.as_ptr(), len as usize);
    }
}

pub unsafe extern "C" fn send(
    comm: Comm,
    peer: c_int,
    bytes: *const u8,
    len: c_int,
    request: &mut Request,
) -> c_int {
    // SAFETY: the handle is live, and the caller keeps the buffer until the request is done.
    unsafe {
        let comm = borrow(&comm).as_raw();
        ffi::MPI_Isend(bytes.cast(), len, ffi::RSMPI_UINT8_T, peer, TAG, comm, raw(request))
    }
}

pub unsafe extern "C" fn probe(comm: Comm, matched: &mut Matched) -> bool {
    let (mut found, mut message, mut status) = (0, MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the handle is live, and MPI initialises the locals when it finds a message.
    unsafe {
        let (source, comm) = (ffi::RSMPI_ANY_SOURCE, borrow(&comm).as_raw());
        let out = (message.as_mut_ptr(), status.as_mut_ptr());
        if ffi::MPI_Improbe(source, TAG, comm, &mut found, out.0, out.1) != SUCCESS || found == 0 {
            return false;
        }
        ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut matched.len);
        matched.source = status.assume_init().MPI_SOURCE;
        matched.message = message.assume_init().0.cast();
    }
    true
}

pub unsafe extern "C" fn receive(matched: Matched, room: *mut u8, request: &mut Request) -> c_int {
    let mut message = ffi::MPI_Message(matched.message.cast());
    // SAFETY: `probe` gave the message, and the caller keeps the room until the request is done.
    unsafe {
        ffi::MPI_Imrecv(room.cast(), matched.len, ffi::RSMPI_UINT8_T, &mut message, raw(request))
    }
}

pub unsafe extern "C" fn test(request: &mut Request, done: &mut bool) -> c_int {
    let mut flag = 0;
    // SAFETY: the request is live.
    let code = unsafe { ffi::MPI_Test(raw(request), &mut flag, ffi::RSMPI_STATUS_IGNORE) };
    *done = flag != 0;
    code
}
