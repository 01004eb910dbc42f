//! How the program names a GPU and a stream on it.
#![allow(unsafe_code)]

use std::ffi::c_void;

/// A GPU's number in its process.
pub type Device = u32;

/// A `CUstream`, ours or the program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The stream with this handle; 0 is the default one.
    ///
    /// # Safety
    /// The handle must be valid when the stream is used.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }

    /// The handle, for the driver.
    pub fn as_ptr(self) -> *mut c_void {
        self.0 as _
    }
}
