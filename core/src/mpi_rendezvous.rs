//! The rendezvous of a job that `mpirun` has started.

use std::io;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs, UdpSocket};

use bluefog_mpi::{Ranks, Session};
use bluefog_rendezvous::{Error, Rendezvous};
use bluefog_tcp::Secret;

use crate::Rank;

pub(crate) struct MpiRendezvous<'a> {
    world: Ranks,
    /// The ranks of this host, as text.
    local: Vec<Vec<u8>>,
    secret: &'a [u8],
    network: Option<IpAddr>,
}

impl<'a> MpiRendezvous<'a> {
    /// Collective. See [`Start`](crate::Start) for the arguments.
    pub fn new(session: &Session, secret: &'a [u8], network: Option<IpAddr>) -> Self {
        let world = session.world();
        let local = world.on_this_host().allgather(world.rank().to_string().as_bytes());
        Self { world, local, secret, network }
    }
}

impl Rendezvous for MpiRendezvous<'_> {
    fn rank(&self) -> Rank {
        self.world.rank()
    }

    fn host(&self) -> String {
        String::from_utf8_lossy(&self.local[0]).into()
    }

    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
        Ok(self.world.allgather(&bytes))
    }

    fn local_address(&self) -> io::Result<IpAddr> {
        if self.local.len() == self.world.size() {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        if let Some(known) = self.network {
            // Connecting a UDP socket sends nothing, but chooses the route.
            let socket = UdpSocket::bind(if known.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            return socket.connect((known, 1)).and(socket.local_addr()).map(|it| it.ip());
        }
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut own = (name.as_str(), 0).to_socket_addrs()?.map(|address| address.ip());
        let advice =
            || format!("the name {name} stands for loopback only; start the job with bfrun");
        own.find(|ip| !ip.is_loopback()).ok_or_else(|| io::Error::other(advice()))
    }

    fn secret(&self) -> Secret {
        Secret::from_text(self.secret)
    }
}
