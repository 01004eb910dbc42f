//! The MPI calls of the data path, and the buffers that they use.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{mem, ptr};

use bluefog_engine::wire::MAX_ENCODED;
use bluefog_membership::Rank;
use bluefog_mpi_abi::{Calls, Matched, Request, SUCCESS};

use crate::plugin;
use crate::ranks::Ranks;

/// With its header a chunk stays under Open MPI's eager limit for TCP (64 KiB). Larger messages
/// wait for an acknowledgement behind the opposite stream, which halves a two-way exchange.
pub(crate) const CHUNK: usize = 60 << 10;

fn check(calls: &Calls, code: c_int) -> Result<(), String> {
    if code == SUCCESS {
        return Ok(());
    }
    // SAFETY: the reader comes with its context.
    let text = plugin::collect(|read, context| unsafe { (calls.describe)(code, read, context) });
    Err(String::from_utf8_lossy(&text.concat()).into_owned())
}

/// A message that has been matched and not yet received.
pub(crate) struct Arrival {
    pub source: Rank,
    matched: Matched,
    calls: &'static Calls,
}

/// The next message from any rank. An error here names no peer, and counts as no message: it
/// comes again from the transfer that it belongs to.
pub(crate) fn probe(&Ranks { calls, comm }: &Ranks) -> Option<Arrival> {
    let mut matched = Matched { source: 0, len: 0, message: ptr::null_mut() };
    // SAFETY: the handle is live.
    let found = unsafe { (calls.probe)(comm, &mut matched) };
    found.then_some(Arrival { source: matched.source as Rank, matched, calls })
}

/// A send or a receive in flight, with the buffer that MPI is using.
pub(crate) struct Transfer {
    calls: &'static Calls,
    request: Request,
    buffer: Vec<u8>,
    /// The buffer's length once the transfer has finished.
    len: usize,
}

// SAFETY: MPI runs with MPI_THREAD_MULTIPLE, so any thread may test a request.
unsafe impl Send for Transfer {}

impl Transfer {
    fn start(
        calls: &'static Calls,
        buffer: Vec<u8>,
        len: usize,
        call: impl FnOnce(*mut u8, &mut Request) -> c_int,
    ) -> Result<Self, String> {
        let mut transfer = Self { calls, request: Request(ptr::null_mut()), buffer, len };
        check(calls, call(transfer.buffer.as_mut_ptr(), &mut transfer.request))?;
        Ok(transfer)
    }

    pub fn send(ranks: &Ranks, peer: Rank, buffer: Vec<u8>) -> Result<Self, String> {
        let (&Ranks { calls, comm }, len) = (ranks, buffer.len());
        // SAFETY: the buffer lives, unmoved, until the request has finished.
        Self::start(calls, buffer, len, |bytes, request| unsafe {
            (calls.send)(comm, peer as c_int, bytes, len as c_int, request)
        })
    }

    pub fn receive(arrival: Arrival, mut buffer: Vec<u8>) -> Result<Self, String> {
        let Arrival { matched, calls, .. } = arrival;
        let len = matched.len as usize;
        if len > CHUNK + MAX_ENCODED {
            return Err(format!("it sent a message of {len} bytes, which is over the limit"));
        }
        buffer.reserve(len);
        // SAFETY: the buffer has room for `len` bytes, and lives until the request has finished.
        Self::start(calls, buffer, len, |room, request| unsafe {
            (calls.receive)(matched, room, request)
        })
    }

    /// The buffer, once the transfer has finished. Not to be called again after that.
    pub fn test(&mut self) -> Result<Option<Vec<u8>>, String> {
        let mut done = false;
        // SAFETY: the request is live, and once it is done all `len` bytes are initialised.
        unsafe {
            check(self.calls, (self.calls.test)(&mut self.request, &mut done))?;
            Ok(done.then(|| {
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
