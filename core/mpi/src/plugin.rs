//! Loading Open MPI and the plugin, and reading what the plugin hands back.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::slice;

use bluefog_mpi_abi::{Calls, LIBRARY, Reader, SYMBOL};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

use crate::error::MpiError;

/// Open MPI 4 and 5 both have this name.
const LIBMPI: &str = "libmpi.so.40";

/// Each is the copy that the process has already, or else the one on the loader's path. Neither is
/// ever unloaded.
pub(crate) fn load() -> Result<&'static Calls, MpiError> {
    // SAFETY: the initialisers of these two libraries have no preconditions.
    let open = |name, scope| unsafe { Library::open(Some(name), RTLD_NOW | scope) };
    // Global, since the plugin does not name the libmpi whose symbols it uses.
    open(LIBMPI, RTLD_GLOBAL).map_err(MpiError::NoLibrary)?.into_raw();
    let plugin = ManuallyDrop::new(open(LIBRARY, RTLD_LOCAL).map_err(MpiError::NoPlugin)?);
    // SAFETY: the symbol's name carries the version of its type, and the library stays loaded.
    unsafe {
        let calls = plugin.get::<*const Calls>(SYMBOL.to_bytes_with_nul());
        Ok(&**calls.map_err(MpiError::NoPlugin)?)
    }
}

/// Copies of the byte strings that `call` has the plugin give to a reader.
pub(crate) fn collect(call: impl FnOnce(Reader, *mut c_void)) -> Vec<Vec<u8>> {
    unsafe extern "C" fn push(all: *mut c_void, bytes: *const u8, len: usize) {
        // SAFETY: the context is the list below, and the bytes are valid during this call.
        unsafe { (*all.cast::<Vec<Vec<u8>>>()).push(slice::from_raw_parts(bytes, len).into()) };
    }
    let mut all: Vec<Vec<u8>> = Vec::new();
    call(push, (&raw mut all).cast());
    all
}
