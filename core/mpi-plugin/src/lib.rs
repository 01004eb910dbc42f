//! All calls of rsmpi, as a shared library that `bluefog-mpi` loads when a job chooses MPI.
//!
//! rsmpi refers to data in libmpi, so whatever links it cannot even be loaded without Open MPI.
//! [`Calls`] says what each function does, and what its caller promises.
#![allow(unsafe_code)]

mod communicators;
mod lifetime;
mod transfers;

use bluefog_mpi_abi::Calls;

/// The only export.
// SAFETY: no other library uses this name.
#[unsafe(no_mangle)]
pub static BLUEFOG_MPI_CALLS_1: Calls = Calls {
    is_finalized: lifetime::is_finalized,
    initialize: lifetime::initialize,
    is_threaded: lifetime::is_threaded,
    before_finalize: lifetime::before_finalize,
    finalize: lifetime::finalize,
    describe: transfers::describe,
    world: communicators::world,
    on_this_host: communicators::on_this_host,
    duplicate: communicators::duplicate,
    free: communicators::free,
    rank: communicators::rank,
    size: communicators::size,
    allgather: communicators::allgather,
    send: transfers::send,
    probe: transfers::probe,
    receive: transfers::receive,
    test: transfers::test,
};
