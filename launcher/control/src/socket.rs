//! Opening a control connection. Only this file knows what it is: on one host an abstract Unix
//! socket, which needs neither a file nor a port, and across hosts TCP on the chosen network.

use std::env;
use std::io::{self, BufReader, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};
use subtle::ConstantTimeEq;

use crate::frame;
use crate::messages::{Purpose, Rank};

/// An open control connection.
pub type Connection = Socket;

/// The variable that says where bfrun listens.
const ADDRESS: &str = "BLUEFOG_CONTROL";
/// The variable with what a client must know. The secret never appears on a command line.
const SECRET: &str = "BLUEFOG_SECRET";
/// mpirun sets this variable for each rank's wrapper, and the rank inherits it.
const RANK: &str = "OMPI_COMM_WORLD_RANK";

const HELLO_LIMIT: u64 = 1024;
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Hello {
    secret: String,
    rank: Rank,
    purpose: Purpose,
}

/// 128 random bits, in hexadecimal.
pub fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// bfrun's end.
pub struct Server {
    listener: Socket,
    address: String,
    secret: String,
    ranks: usize,
}

impl Server {
    /// `network` is this host's address, if there are others.
    pub fn bind(ranks: usize, network: Option<IpAddr>) -> io::Result<Self> {
        let address = match network {
            Some(address) => SocketAddr::new(address, 0).to_string(),
            None => format!("bfrun-{}", random_token()?),
        };
        let (listener, target) = socket_for(&address)?;
        listener.bind(&target)?;
        listener.listen(i32::MAX)?;
        let address = listener.local_addr()?.as_socket().map_or(address, |it| it.to_string());
        Ok(Self { listener, address, secret: random_token()?, ranks })
    }

    /// What a [`Client`] needs, apart from the rank.
    pub fn environment(&self) -> [(&str, &str); 2] {
        [(ADDRESS, &self.address), (SECRET, &self.secret)]
    }

    /// The next connection that may be the job's.
    pub fn accept(&self) -> io::Result<Connection> {
        loop {
            match self.listener.accept() {
                Ok((connection, _)) if prepare(&connection).is_ok() => return Ok(connection),
                Err(error) if error.kind() != ErrorKind::ConnectionAborted => return Err(error),
                _ => {}
            }
        }
    }

    /// Reads and checks the client's first message. The client waits until [`Self::acknowledge`].
    pub fn identify(&self, connection: &Connection) -> io::Result<(Rank, Purpose)> {
        connection.set_read_timeout(Some(HELLO_TIMEOUT))?;
        let hello: Hello = frame::receive(BufReader::new(connection.take(HELLO_LIMIT)))?;
        connection.set_read_timeout(None)?;
        let knows_secret = hello.secret.as_bytes().ct_eq(self.secret.as_bytes());
        if !bool::from(knows_secret) || hello.rank >= self.ranks {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok((hello.rank, hello.purpose))
    }

    /// Ends the handshake, so that the client's `connect` returns.
    pub fn acknowledge(connection: &Connection) -> io::Result<()> {
        frame::send(connection, &())
    }
}

/// The end that connects.
pub struct Client {
    address: String,
    secret: String,
    /// The rank that its connections concern.
    pub rank: Rank,
}

impl Client {
    /// For a purpose that concerns no rank. `variable` looks up [`Server::environment`].
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        Some(Self { address: variable(ADDRESS)?, secret: variable(SECRET)?, rank: 0 })
    }

    /// For a rank or its wrapper. `None` in a process that bfrun did not start.
    pub fn of_rank() -> Option<Self> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        Some(Self { rank: variable(RANK)?.parse().ok()?, ..Self::new(variable)? })
    }

    /// Returns once bfrun has acknowledged the connection.
    pub fn connect(&self, purpose: Purpose, timeout: Option<Duration>) -> io::Result<Connection> {
        let (connection, target) = socket_for(&self.address)?;
        connection.set_write_timeout(timeout)?; // On Linux, this limits `connect` too.
        connection.connect(&target)?;
        prepare(&connection)?;
        connection.set_read_timeout(timeout)?;
        let hello = Hello { secret: self.secret.clone(), rank: self.rank, purpose };
        frame::send(&connection, &hello)?;
        receive_unbuffered::<()>(&connection)?;
        Ok(connection)
    }
}

/// Reads one short message, and leaves whatever follows it in the socket.
pub(crate) fn receive_unbuffered<T: DeserializeOwned>(connection: &Connection) -> io::Result<T> {
    frame::receive(BufReader::with_capacity(1, connection))
}

fn socket_for(address: &str) -> io::Result<(Socket, SockAddr)> {
    let target = match address.parse::<SocketAddr>() {
        Ok(address) => address.into(),
        Err(_) => SockAddr::unix(format!("\0{address}"))?,
    };
    Ok((Socket::new(target.domain(), Type::STREAM, None)?, target))
}

/// Has a TCP connection fail once the other host has been silent for six times `interval`. The
/// kernel answers the probes, so a suspended process stays connected.
pub fn set_keepalive(connection: &Connection, interval: Duration) -> io::Result<()> {
    let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(5);
    if connection.local_addr()?.is_unix() {
        Ok(())
    } else {
        connection.set_tcp_keepalive(&keepalive)
    }
}

fn prepare(connection: &Connection) -> io::Result<()> {
    if !connection.local_addr()?.is_unix() {
        connection.set_tcp_nodelay(true)?;
        return set_keepalive(connection, KEEPALIVE_INTERVAL);
    }
    // An abstract socket has no permissions, and anyone may take its name once bfrun is gone.
    if socket_peercred(connection)?.uid != geteuid() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a server of two ranks makes of a client that it never answers.
    fn identify(
        network: Option<IpAddr>,
        rank: Rank,
        secret: Option<&str>,
    ) -> io::Result<(Rank, Purpose)> {
        let server = Server::bind(2, network).unwrap();
        let client = Client {
            address: server.address.clone(),
            secret: secret.unwrap_or(&server.secret).into(),
            rank,
        };
        let unanswered = client.connect(Purpose::Input, Some(Duration::from_millis(50)));
        assert_eq!(unanswered.unwrap_err().kind(), ErrorKind::WouldBlock);
        server.identify(&server.accept().unwrap())
    }

    #[test]
    fn only_a_rank_of_the_job_with_its_secret_is_identified() {
        for network in [None, Some([127, 0, 0, 1].into())] {
            assert_eq!(identify(network, 1, None).unwrap(), (1, Purpose::Input));
            assert!(identify(network, 2, None).is_err());
            assert!(identify(network, 1, Some("")).is_err());
            assert!(identify(network, 1, Some(&random_token().unwrap())).is_err());
        }
    }
}
