//! The engine's errors as Python exceptions.

use bluefog_core::{Cause, Error};
use bluefog_launcher::{Notice, notify};
use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

import_exception!(bluefog.errors, DeviceError);
import_exception!(bluefog.errors, MismatchError);
import_exception!(bluefog.errors, PeerLostError);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.cause() {
        Cause::Arguments => PyValueError::new_err(message),
        Cause::Device => DeviceError::new_err(message),
        Cause::Mismatch => MismatchError::new_err(message),
        Cause::PeerLost(peer) => {
            // If this rank now fails, bfrun should blame the peer.
            notify(Notice::LostPeer(peer));
            PeerLostError::new_err(message)
        }
    }
}
