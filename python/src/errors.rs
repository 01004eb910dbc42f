//! The engine's errors as Python exceptions.

use bluefog_core::{Cause, Communicator, Error, Waiter};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult, import_exception};

use crate::waiter::Program;

import_exception!(bluefog.errors, DeviceError);
import_exception!(bluefog.errors, MismatchError);
import_exception!(bluefog.errors, PeerLostError);
import_exception!(bluefog.errors, StallError);

/// The job's communicator, unless this process is a forked copy of the rank.
pub fn communicator(job: &bluefog_core::Job) -> PyResult<&Communicator> {
    if job.communicator().is_forked() {
        return Err(PyRuntimeError::new_err(
            "a forked process, such as a DataLoader worker, cannot communicate; only the rank itself can",
        ));
    }
    Ok(job.communicator())
}

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    let raise: fn(String) -> PyErr = match error.cause() {
        Cause::Arguments => return PyValueError::new_err(message),
        Cause::Device => return DeviceError::new_err(message),
        Cause::Mismatch => return MismatchError::new_err(message),
        Cause::PeerLost(_) => PeerLostError::new_err,
        Cause::Stall(_) => StallError::new_err,
    };
    match Program.location() {
        Ok(Some(location)) => raise(format!("{message} (at {location})")),
        Ok(None) => raise(message),
        Err(interruption) => interruption,
    }
}
