//! The MPI calls of the data path. rsmpi's safe calls discard error codes, so these are raw.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::mem::{self, MaybeUninit};

use bluefog_engine::wire::MAX_ENCODED;
use bluefog_membership::Rank;
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;

/// With its header a chunk stays under Open MPI's eager limit for TCP (64 KiB). Larger messages
/// wait for an acknowledgement behind the opposite stream, which halves a two-way exchange.
pub(crate) const CHUNK: usize = 60 << 10;
const TAG: c_int = 0;

fn check(code: c_int) -> Result<(), String> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

/// Makes failures on `comm` come back as codes instead of aborting the process.
pub(crate) fn return_errors(comm: &SimpleCommunicator) {
    // SAFETY: both handles are valid.
    unsafe { ffi::MPI_Comm_set_errhandler(comm.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
}

/// A message that has been matched and not yet received.
pub(crate) struct Arrival {
    pub source: Rank,
    len: usize,
    handle: ffi::MPI_Message,
}

/// The next message from any rank. An error here names no peer, and counts as no message: it
/// comes again from the transfer that it belongs to.
pub(crate) fn probe(comm: &SimpleCommunicator) -> Option<Arrival> {
    let (mut found, mut len) = (0, 0);
    let (mut handle, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the pointers are to locals, which MPI initialises when it finds a message.
    unsafe {
        let (source, comm) = (ffi::RSMPI_ANY_SOURCE, comm.as_raw());
        let out = (handle.as_mut_ptr(), status.as_mut_ptr());
        check(ffi::MPI_Improbe(source, TAG, comm, &mut found, out.0, out.1)).ok()?;
        (found != 0).then(|| {
            ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len);
            let source = status.assume_init().MPI_SOURCE as Rank;
            Arrival { source, len: len as usize, handle: handle.assume_init() }
        })
    }
}

/// A send or a receive in flight, with the buffer that MPI is using.
pub(crate) struct Transfer {
    request: ffi::MPI_Request,
    buffer: Vec<u8>,
    /// The buffer's length once the transfer has finished.
    len: usize,
}

// SAFETY: MPI runs with MPI_THREAD_MULTIPLE, so any thread may test a request.
unsafe impl Send for Transfer {}

impl Transfer {
    fn start(
        buffer: Vec<u8>,
        len: usize,
        call: impl FnOnce(*mut u8, &mut ffi::MPI_Request) -> c_int,
    ) -> Result<Self, String> {
        // SAFETY: reads a constant.
        let mut transfer = Self { request: unsafe { ffi::RSMPI_REQUEST_NULL }, buffer, len };
        check(call(transfer.buffer.as_mut_ptr(), &mut transfer.request))?;
        Ok(transfer)
    }

    pub fn send(comm: &SimpleCommunicator, peer: Rank, buffer: Vec<u8>) -> Result<Self, String> {
        let (len, peer, comm) = (buffer.len(), peer as c_int, comm.as_raw());
        // SAFETY: the buffer lives, unmoved, until the request has finished.
        Self::start(buffer, len, |bytes, request| unsafe {
            ffi::MPI_Isend(bytes.cast(), len as c_int, ffi::RSMPI_UINT8_T, peer, TAG, comm, request)
        })
    }

    pub fn receive(arrival: Arrival, mut buffer: Vec<u8>) -> Result<Self, String> {
        let Arrival { len, mut handle, .. } = arrival;
        if len > CHUNK + MAX_ENCODED {
            return Err(format!("it sent a message of {len} bytes, which is over the limit"));
        }
        buffer.reserve(len);
        // SAFETY: the buffer has room for `len` bytes, and lives until the request has finished.
        Self::start(buffer, len, |bytes, request| unsafe {
            ffi::MPI_Imrecv(bytes.cast(), len as c_int, ffi::RSMPI_UINT8_T, &mut handle, request)
        })
    }

    /// The buffer, once the transfer has finished. Not to be called again after that.
    pub fn test(&mut self) -> Result<Option<Vec<u8>>, String> {
        let mut done = 0;
        // SAFETY: the request is live, and once it is done all `len` bytes are initialised.
        unsafe {
            check(ffi::MPI_Test(&mut self.request, &mut done, ffi::RSMPI_STATUS_IGNORE))?;
            Ok((done != 0).then(|| {
                self.buffer.set_len(mem::take(&mut self.len));
                mem::take(&mut self.buffer)
            }))
        }
    }
}

impl Drop for Transfer {
    /// MPI may still use the buffer of an unfinished request, so it is never freed.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.buffer));
    }
}
