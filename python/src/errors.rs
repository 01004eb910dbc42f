//! The engine's errors as Python exceptions.

use bluefog_control::{Notice, notify};
use bluefog_core::{Cause, Error, Waiter};
use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

use crate::waiter::Program;

import_exception!(bluefog.errors, DeviceError);
import_exception!(bluefog.errors, MismatchError);
import_exception!(bluefog.errors, PeerLostError);
import_exception!(bluefog.errors, StallError);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    let (raise, notice): (fn(String) -> PyErr, _) = match error.cause() {
        Cause::Arguments => return PyValueError::new_err(message),
        Cause::Device => return DeviceError::new_err(message),
        Cause::Mismatch => return MismatchError::new_err(message),
        Cause::PeerLost(peer) => (PeerLostError::new_err, Some(Notice::LostPeer(peer))),
        Cause::Stall(peer) => (StallError::new_err, peer.map(Notice::Stalled)),
    };
    // If this rank now fails, bfrun should blame the peer.
    notice.into_iter().for_each(notify);
    match Program.place() {
        Ok(Some(place)) => raise(format!("{message} (at {place})")),
        Ok(None) => raise(message),
        Err(interruption) => interruption,
    }
}
