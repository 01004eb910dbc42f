//! The rendezvous of a job that starts with one rank, and may gain more.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use bluefog_membership::Rank;
use bluefog_tcp::Secret;

use crate::protocol::host;
use crate::provider::{Error, Rendezvous};

/// For the only rank of its job.
pub struct Alone;

impl Rendezvous for Alone {
    fn rank(&self) -> Rank {
        0
    }

    fn host(&self) -> String {
        host()
    }

    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
        Ok(vec![bytes])
    }

    fn local_address(&self) -> io::Result<IpAddr> {
        Ok(Ipv4Addr::LOCALHOST.into())
    }

    /// None is needed, since nothing leaves the process.
    fn secret(&self) -> Secret {
        Secret::from_text(b"")
    }
}
