//! Communicators, and the collective of start-up. A handle is a box of rsmpi's communicator.

use std::ffi::c_void;
use std::{mem, slice};

use bluefog_mpi_abi::{Comm, Reader};
use mpi::datatype::PartitionMut;
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

fn handle(comm: SimpleCommunicator) -> Comm {
    Comm(Box::into_raw(Box::new(comm)).cast())
}

/// # Safety
/// The handle must be live for as long as the result is used.
pub unsafe fn borrow(comm: &Comm) -> &SimpleCommunicator {
    // SAFETY: a live handle is a box that `handle` made.
    unsafe { &*comm.0.cast() }
}

pub unsafe extern "C" fn world() -> Comm {
    handle(SimpleCommunicator::world())
}

pub unsafe extern "C" fn on_this_host(comm: Comm) -> Comm {
    // SAFETY: the handle is live.
    let comm = unsafe { borrow(&comm) };
    handle(comm.split_shared(comm.rank()))
}

pub unsafe extern "C" fn duplicate(comm: Comm) -> Comm {
    // SAFETY: the handle is live, and so is the copy.
    unsafe {
        let copy = borrow(&comm).duplicate();
        ffi::MPI_Comm_set_errhandler(copy.as_raw(), ffi::RSMPI_ERRORS_RETURN);
        handle(copy)
    }
}

pub unsafe extern "C" fn free(comm: Comm) {
    // SAFETY: the handle is live, and is not used again.
    drop(unsafe { Box::from_raw(comm.0.cast::<SimpleCommunicator>()) });
}

pub unsafe extern "C" fn rank(comm: Comm) -> usize {
    // SAFETY: the handle is live.
    unsafe { borrow(&comm) }.rank() as usize
}

pub unsafe extern "C" fn size(comm: Comm) -> usize {
    // SAFETY: the handle is live.
    unsafe { borrow(&comm) }.size() as usize
}

pub unsafe extern "C" fn allgather(
    comm: Comm,
    bytes: *const u8,
    len: usize,
    read: Reader,
    context: *mut c_void,
) {
    // SAFETY: the handle is live, and the bytes are a slice of the caller's.
    let (comm, bytes) = unsafe { (borrow(&comm), slice::from_raw_parts(bytes, len)) };
    let mut lens = vec![0; comm.size() as usize];
    comm.all_gather_into(&(len as i32), &mut lens[..]);
    let starts = lens.iter().scan(0, |end, len| Some(mem::replace(end, *end + len)));
    let starts: Vec<i32> = starts.collect();
    let mut all = vec![0u8; lens.iter().sum::<i32>() as usize];
    let mut parts = PartitionMut::new(&mut all[..], &lens[..], &starts[..]);
    comm.all_gather_varcount_into(bytes, &mut parts);
    for (at, len) in starts.into_iter().zip(lens) {
        let part = &all[at as usize..][..len as usize];
        // SAFETY: the context is the one that came with `read`, and `part` outlives the call.
        unsafe { read(context, part.as_ptr(), part.len()) };
    }
}
