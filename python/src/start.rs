//! What a process needs before it joins its job: its launcher's word, or a rank in a running job.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bluefog_bfrun::Greeting;
use bluefog_core::membership::Terms;
use bluefog_core::{ClientError, Refusal, SetupError, Supervisor, Survival};
use parking_lot::Mutex;
use pyo3::exceptions::{PyBlockingIOError, PyRuntimeError};
use pyo3::prelude::*;

use crate::rendezvous::setup_exception;

/// `None` for infinity.
pub fn duration(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok()
}

/// The fewest ranks, the most, and the port.
pub type Limits = (usize, Option<usize>, Option<u16>);

pub fn survival((min_ranks, max_ranks, port): Limits, secret: Vec<u8>) -> Survival {
    Survival {
        terms: Terms { min_ranks, max_ranks, port, eviction_ms: Terms::EVICTION_MS },
        secret,
    }
}

/// The connection to the bfrun that has started this process.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Launcher {
    pub supervisor: Mutex<Option<Box<dyn Supervisor>>>,
    greeting: Greeting,
}

#[pymethods]
impl Launcher {
    /// `None` if there is none. `timeout` is in seconds.
    #[staticmethod]
    fn attach(py: Python<'_>, timeout: f64) -> PyResult<Option<Self>> {
        let attached = py.detach(|| bluefog_bfrun::attach_with_greeting(duration(timeout)));
        let attached = attached
            .map_err(|error| PyRuntimeError::new_err(format!("cannot reach bfrun: {error}")))?;
        Ok(attached
            .map(|(supervisor, greeting)| Self { supervisor: Some(supervisor).into(), greeting }))
    }

    /// Empty unless the job takes newcomers.
    #[getter]
    fn secret(&self) -> &str {
        &self.greeting.secret
    }

    /// Empty unless the job is running already.
    #[getter]
    fn contacts(&self) -> Vec<String> {
        self.greeting.contacts.iter().map(ToString::to_string).collect()
    }

    #[getter]
    fn is_replacement(&self) -> bool {
        self.greeting.is_replacement
    }
}

/// A rank in a running job.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Reservation(pub Mutex<Option<bluefog_core::Reservation>>);

#[pymethods]
impl Reservation {
    /// `None` if the job has ended. It raises `ConnectionError` if no rank can answer now,
    /// which is a `ConnectionRefusedError` if nothing listens anywhere, and `BlockingIOError` if the job is full.
    #[staticmethod]
    fn ask(py: Python<'_>, contacts: Vec<(IpAddr, u16)>, secret: &[u8]) -> PyResult<Option<Self>> {
        let contacts: Vec<_> = contacts.into_iter().map(SocketAddr::from).collect();
        match py.detach(|| bluefog_core::Reservation::ask(&contacts, secret)) {
            Ok(reservation) => Ok(Some(Self(Some(reservation).into()))),
            Err(SetupError::Refused(Refusal::Ended)) => Ok(None),
            Err(SetupError::Refused(it @ Refusal::Full(_))) => {
                Err(PyBlockingIOError::new_err(it.to_string()))
            }
            Err(SetupError::Contact(ClientError::Unreachable(it)))
                if it.kind() == ErrorKind::ConnectionRefused =>
            {
                Err(it.into())
            }
            Err(error) => Err(setup_exception(py, error)),
        }
    }
}
