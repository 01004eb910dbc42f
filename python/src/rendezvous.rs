//! Meeting the other ranks at an address, in a job that MPI has not started.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_core::rendezvous::{self, Address, Client, Error, Member, Secret, Server};
use bluefog_core::{ClientError, Refusal, SetupError};
use parking_lot::Mutex;
use pyo3::exceptions::{PyConnectionError, PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;

/// A TCP port, or the name of a Unix socket.
#[derive(FromPyObject)]
enum Port {
    Number(u16),
    Name(String),
}

fn address(ip: IpAddr, port: Port) -> Address {
    match port {
        Port::Number(port) => Address::Tcp((ip, port).into()),
        Port::Name(name) => Address::Local(name, ip),
    }
}

/// Runs the handlers of signals. Their exception waits in the interpreter, for `setup_exception`.
pub fn has_signal_raised() -> bool {
    Python::attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err())
}

pub fn setup_exception(py: Python<'_>, error: impl Into<SetupError>) -> PyErr {
    match error.into() {
        SetupError::Rendezvous(Error::Interrupted) => PyErr::fetch(py),
        SetupError::Rendezvous(Error::Unreachable(it))
        | SetupError::Contact(ClientError::Unreachable(it)) => {
            PyConnectionError::new_err(it.to_string())
        }
        SetupError::Refused(it @ Refusal::NoMajority) => PyConnectionError::new_err(it.to_string()),
        SetupError::Rendezvous(it @ Error::Missing(_)) => PyTimeoutError::new_err(it.to_string()),
        error => PyRuntimeError::new_err(error.to_string()),
    }
}

/// One rank's part. Rank 0 calls `listen` and `admit_all`, and the others `join`.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Rendezvous {
    rank: usize,
    size: usize,
    job: String,
    secret: Secret,
    deadline: Option<Instant>,
    /// Is called while it waits. An exception ends the wait.
    on_tick: Arc<Py<PyAny>>,
    server: Mutex<Option<Server>>,
    /// Once all ranks have met.
    pub met: Mutex<Option<Box<dyn rendezvous::Rendezvous + Send>>>,
}

impl Rendezvous {
    fn member(&self) -> Member {
        let Self { rank, size, secret, deadline, .. } = *self;
        let on_tick = self.on_tick.clone();
        let has_tick_raised = move || {
            Python::attach(|py| on_tick.call0(py).map_err(|error| error.restore(py)).is_err())
        };
        Member {
            rank,
            size,
            job: self.job.clone(),
            secret,
            deadline,
            is_interrupted: Box::new(move || has_signal_raised() || has_tick_raised()),
        }
    }
}

#[pymethods]
impl Rendezvous {
    /// `timeout` is in seconds from now.
    #[new]
    fn new(
        rank: usize,
        size: usize,
        job: String,
        secret: &[u8],
        timeout: f64,
        on_tick: Py<PyAny>,
    ) -> Self {
        let timeout = Duration::try_from_secs_f64(timeout).ok();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (secret, (server, met)) = (Secret::from_text(secret), Default::default());
        Self { rank, size, job, secret, deadline, on_tick: on_tick.into(), server, met }
    }

    /// Returns the number of the port, or 0 for a Unix socket.
    fn listen(&self, ip: IpAddr, port: Port) -> PyResult<u16> {
        let server = Server::bind(address(ip, port), self.member())?;
        Ok(match self.server.lock().insert(server).address() {
            Address::Tcp(address) => address.port(),
            Address::Local(..) => 0,
        })
    }

    fn admit_all(&self, py: Python<'_>) -> PyResult<()> {
        let server = self.server.lock().take();
        let mut server = server.ok_or_else(|| PyRuntimeError::new_err("call listen first"))?;
        py.detach(|| server.admit_all()).map_err(|error| setup_exception(py, error))?;
        *self.met.lock() = Some(Box::new(server));
        Ok(())
    }

    /// After a `ConnectionError` it may be called again.
    fn join(&self, py: Python<'_>, ip: IpAddr, port: Port) -> PyResult<()> {
        let client = py.detach(|| Client::join(&address(ip, port), self.member()));
        *self.met.lock() = Some(Box::new(client.map_err(|error| setup_exception(py, error))?));
        Ok(())
    }
}
