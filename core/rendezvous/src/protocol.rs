//! What the server and its clients say to one another, and what both know beforehand.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use bluefog_membership::Rank;
use bluefog_tcp::{Connection, Poller, Secret};
use serde::{Deserialize, Serialize};
use socket2::SockAddr;

use crate::provider::{Error, Interrupted, TICK};

/// The most that one rank may give to an `allgather`.
pub(crate) const MAX_ENTRY: usize = 16 << 10;

/// Where rank 0 listens.
#[derive(Clone, Debug)]
pub enum Address {
    /// For a job on one host: the name of an abstract Unix socket, and the loopback address that
    /// the TCP link should use, if it is needed.
    Local(String, IpAddr),
    /// For any job.
    Tcp(SocketAddr),
}

impl Address {
    pub(crate) fn socket_address(&self) -> io::Result<SockAddr> {
        match self {
            Self::Local(name, _) => SockAddr::unix(format!("\0{name}")),
            Self::Tcp(address) => Ok((*address).into()),
        }
    }

    /// This end's address, on a connection to or from here.
    pub(crate) fn ip_of(&self, connection: &Connection) -> io::Result<IpAddr> {
        match (self, connection.socket().local_addr()?.as_socket()) {
            (Self::Local(_, loopback), _) => Ok(*loopback),
            (_, address) => {
                address.map(|it| it.ip().to_canonical()).ok_or(io::ErrorKind::NotConnected.into())
            }
        }
    }

    /// Any user can bind or dial an abstract socket.
    pub(crate) fn is_another_user(&self, connection: &Connection) -> bool {
        let user = || rustix::net::sockopt::socket_peercred(connection.socket()).map(|it| it.uid);
        matches!(self, Self::Local(..)) && user() != Ok(rustix::process::geteuid())
    }
}

/// One process that wants to start a job with the others.
pub struct Member {
    /// The number that its launcher has given it.
    pub rank: Rank,
    /// How many ranks the job has.
    pub size: usize,
    /// What the launcher calls the job, in case two share an address by mistake.
    pub job: String,
    /// Only those that have the same are admitted.
    pub secret: Secret,
    /// When to stop waiting for the others.
    pub deadline: Option<Instant>,
    /// Whether to stop sooner.
    pub is_interrupted: Interrupted,
}

impl Member {
    /// Waits a moment for news. Returns whether the deadline has passed.
    pub(crate) fn wait(&mut self, poller: &Poller, ready: impl FnMut(u64)) -> Result<bool, Error> {
        poller.wait(TICK, ready);
        if (self.is_interrupted)() {
            return Err(Error::Interrupted);
        }
        Ok(self.deadline.is_some_and(|deadline| Instant::now() >= deadline))
    }
}

/// A client's first frame. Its later ones are its entries for `allgather`. Every version must be
/// able to read this, and [`Reply::Refused`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    pub rank: Rank,
    pub size: usize,
    pub job: String,
}

/// The server's frames.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Refused(String),
    /// For these ranks, in words.
    Waiting(String),
    /// All have come. This is the address at which those of other hosts reached the server.
    Started(IpAddr),
    Gathered(Vec<Vec<u8>>),
    /// The server's deadline has passed, with these ranks missing.
    Missing(String),
}

pub(crate) fn encoded(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("a vector has room")
}

/// A name that the processes of this host share, and no others. Containers have their own host
/// names, and cloned machines their own boot ids.
pub fn host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", rustix::system::uname().nodename().to_string_lossy(), boot.trim())
}
