//! Opening a control connection. It is an abstract Unix socket, which needs neither a file nor a
//! port, and admits only the same user. On another host, bfrun's agent listens in its place, and
//! passes each connection on.

use std::env;
use std::io::{self, BufReader, ErrorKind, Read};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::frame;
use crate::messages::Purpose;

/// An open control connection.
pub type Connection = Socket;

/// The variable that gives a rank the name of its host's socket.
pub const ADDRESS: &str = "BLUEFOG_CONTROL";
/// The variable that gives a rank, and its wrapper, its number.
pub const RANK: &str = "OMPI_COMM_WORLD_RANK";

const HELLO_LIMIT: u64 = 1024;

/// 128 random bits, in hexadecimal.
pub fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// The end that listens.
pub struct Server(pub Socket);

impl Server {
    /// Listens under this name.
    pub fn bind(name: &str) -> io::Result<Self> {
        let listener = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        listener.bind(&address_of(name)?)?;
        listener.listen(i32::MAX)?;
        Ok(Self(listener))
    }

    /// The next connection from a process of this user.
    pub fn accept(&self) -> io::Result<Connection> {
        loop {
            match self.0.accept() {
                Ok((connection, _)) if check_user(&connection).is_ok() => return Ok(connection),
                Err(error) if error.kind() != ErrorKind::ConnectionAborted => return Err(error),
                _ => {}
            }
        }
    }

    /// Reads the client's number and purpose. The client waits until [`Self::acknowledge`].
    pub fn identify(connection: &Connection) -> io::Result<(usize, Purpose)> {
        frame::receive(BufReader::new(connection.take(HELLO_LIMIT)))
    }

    /// Ends the handshake, so that the client's `connect` returns.
    pub fn acknowledge(connection: &Connection) -> io::Result<()> {
        frame::send(connection, &())
    }
}

/// The end that connects.
pub struct Client {
    /// The socket's name.
    pub name: String,
    /// The rank that its connections concern; or for an agent, its host's place in the list.
    pub number: usize,
}

impl Client {
    /// `None` in a process that bfrun did not start.
    pub fn of_rank() -> Option<Self> {
        Self::of_rank_at(env::var(ADDRESS).ok().filter(|name| !name.is_empty())?)
    }

    /// For a process that knows the socket's name from elsewhere.
    pub fn of_rank_at(name: String) -> Option<Self> {
        Some(Self { name, number: env::var(RANK).ok()?.parse().ok()? })
    }

    /// Returns once bfrun has acknowledged the connection.
    pub fn connect(&self, purpose: Purpose, timeout: Option<Duration>) -> io::Result<Connection> {
        let connection = dial(&self.name, timeout)?;
        frame::send(&connection, &(self.number, purpose))?;
        receive_unbuffered::<()>(&connection)?;
        Ok(connection)
    }
}

/// A connection on which nothing has been said. `timeout` limits each read and write too.
pub fn dial(name: &str, timeout: Option<Duration>) -> io::Result<Connection> {
    let connection = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    connection.set_write_timeout(timeout)?; // On Linux, this limits `connect` too.
    connection.set_read_timeout(timeout)?;
    connection.connect(&address_of(name)?)?;
    check_user(&connection).map(|()| connection)
}

/// Reads one short message, and leaves whatever follows it in the socket.
pub(crate) fn receive_unbuffered<T: DeserializeOwned>(connection: &Connection) -> io::Result<T> {
    frame::receive(BufReader::with_capacity(1, connection))
}

fn address_of(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

/// An abstract socket has no permissions, and anyone may take its name once bfrun is gone.
fn check_user(connection: &Connection) -> io::Result<()> {
    let is_ours = socket_peercred(connection)?.uid == geteuid();
    is_ours.then_some(()).ok_or(ErrorKind::PermissionDenied.into())
}
