//! Opening a control connection. Only this file knows that it is an abstract Unix socket, which
//! needs neither a file nor a port.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{env, fs::File};

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::{Purpose, Rank, frame};
use crate::variables;

pub type Connection = UnixStream;

const HELLO_LIMIT: u64 = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Hello {
    secret: String,
    rank: Rank,
    purpose: Purpose,
}

/// 128 random bits, in hexadecimal.
pub fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// bfrun's end.
pub struct Server {
    listener: UnixListener,
    address: String,
    secret: String,
    ranks: usize,
}

impl Server {
    pub fn bind(ranks: usize) -> io::Result<Self> {
        let address = format!("bfrun-{}", random_token()?);
        Ok(Self {
            listener: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&address)?)?,
            secret: random_token()?,
            address,
            ranks,
        })
    }

    /// What [`Client::from_environment`] needs, apart from the rank.
    pub fn environment(&self) -> [(&str, &str); 2] {
        [(variables::CONTROL, &self.address), (variables::SECRET, &self.secret)]
    }

    /// The next connection from this user.
    pub fn accept(&self) -> io::Result<Connection> {
        loop {
            let (connection, _) = self.listener.accept()?;
            if check_user(&connection).is_ok() {
                return Ok(connection);
            }
        }
    }

    /// Reads and checks the greeting. The client waits until [`Self::welcome`].
    pub fn identify(&self, connection: &Connection) -> io::Result<(Rank, Purpose)> {
        connection.set_read_timeout(Some(HELLO_TIMEOUT))?;
        let hello: Hello = frame::receive(connection.take(HELLO_LIMIT))?;
        connection.set_read_timeout(None)?;
        if !equal_in_constant_time(&hello.secret, &self.secret) || hello.rank >= self.ranks {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok((hello.rank, hello.purpose))
    }

    pub fn welcome(connection: &Connection) -> io::Result<()> {
        frame::send(connection, &())
    }
}

/// A keeper's or a rank's end.
pub struct Client {
    address: String,
    secret: String,
    pub rank: Rank,
}

impl Client {
    pub fn from_environment() -> Option<Self> {
        Some(Self {
            address: env::var(variables::CONTROL).ok()?,
            secret: env::var(variables::SECRET).ok()?,
            rank: env::var(variables::RANK).ok()?.parse().ok()?,
        })
    }

    /// Returns once bfrun has welcomed the connection.
    pub fn connect(&self, purpose: Purpose, timeout: Option<Duration>) -> io::Result<Connection> {
        let connection = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.address)?)?;
        check_user(&connection)?;
        connection.set_read_timeout(timeout)?;
        let hello = Hello { secret: self.secret.clone(), rank: self.rank, purpose };
        frame::send(&connection, &hello)?;
        frame::receive::<()>(&connection)?;
        Ok(connection)
    }
}

/// An abstract socket has no permissions, and anyone may take its name once bfrun is gone.
fn check_user(connection: &Connection) -> io::Result<()> {
    if socket_peercred(connection)?.uid != geteuid() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

fn equal_in_constant_time(a: &str, b: &str) -> bool {
    let differences = a.bytes().zip(b.bytes()).map(|(a, b)| a ^ b);
    a.len() == b.len() && differences.fold(0, |all, bits| all | bits) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a server of two ranks makes of a client that it never answers.
    fn greet(rank: Rank, secret: Option<&str>) -> io::Result<(Rank, Purpose)> {
        let server = Server::bind(2).unwrap();
        let client = Client {
            address: server.address.clone(),
            secret: secret.unwrap_or(&server.secret).into(),
            rank,
        };
        let unanswered = client.connect(Purpose::Input, Some(Duration::from_millis(1)));
        assert_eq!(unanswered.unwrap_err().kind(), ErrorKind::WouldBlock);
        server.identify(&server.accept().unwrap())
    }

    #[test]
    fn only_a_rank_of_the_job_with_its_secret_is_identified() {
        assert_eq!(greet(1, None).unwrap(), (1, Purpose::Input));
        assert!(greet(2, None).is_err());
        assert!(greet(1, Some("")).is_err());
        assert!(greet(1, Some(&random_token().unwrap())).is_err());
    }
}
