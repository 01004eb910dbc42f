//! This host's interfaces and routes, and whether it can reach another host.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use if_addrs::IfAddr;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Answer, entries};
use crate::control::random_token;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// IPv4 first. Link-local IPv6 addresses are left out, since Open MPI ignores them.
    pub addresses: Vec<IpNet>,
    /// The bridge or bond that holds it.
    pub master: Option<String>,
    pub is_down: bool,
}

impl Interface {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(IpNet::addr)
    }
}

pub fn interfaces() -> Vec<Interface> {
    let mut all = BTreeMap::<String, Interface>::new();
    for (name, path) in entries(Path::new("/sys/class/net")).filter(|(_, path)| path.is_dir()) {
        let master = fs::read_link(path.join("master")).ok();
        let master = master.and_then(|it| Some(it.file_name()?.to_string_lossy().into()));
        let state = fs::read_to_string(path.join("operstate")).unwrap_or_default();
        let is_down = state.trim().ends_with("down");
        all.insert(name.clone(), Interface { name, master, is_down, addresses: Vec::new() });
    }
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        let prefix = match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) if address.ip.is_unicast_link_local() => continue,
            IfAddr::V6(address) => address.prefixlen,
        };
        let interface = all.entry(found.name.clone()).or_default();
        interface.addresses.extend(IpNet::new(found.ip(), prefix));
        interface.addresses.sort_by_key(|address| address.addr().is_ipv6());
        interface.name = found.name;
    }
    all.into_values().collect()
}

/// The address from which the kernel would send to `target`. Nothing is sent.
pub fn source_towards(target: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = match target {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((target, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// A port that proves which host answers at an address, as a rank's port would be reached.
#[derive(Clone, Serialize, Deserialize)]
pub struct Beacon {
    address: SocketAddr,
    token: String,
}

impl Beacon {
    /// Answers until the returned listener is shut down.
    pub fn light(address: IpAddr) -> io::Result<(Self, TcpListener)> {
        let listener = TcpListener::bind((address, 0))?;
        let beacon = Self { address: listener.local_addr()?, token: random_token()? };
        let (serving, token) = (listener.try_clone()?, beacon.token.clone());
        thread::spawn(move || {
            for mut visitor in serving.incoming().map_while(Result::ok) {
                let _ = visitor.write_all(token.as_bytes()); // The visitor reports a failure.
            }
        });
        Ok((beacon, listener))
    }

    fn visit(&self, limit: Duration) -> io::Result<()> {
        let stream = TcpStream::connect_timeout(&self.address, limit)?;
        stream.set_read_timeout(Some(limit))?;
        let mut answer = Vec::new();
        match stream.take(self.token.len() as u64).read_to_end(&mut answer) {
            Ok(_) if answer == self.token.as_bytes() => Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            _ => Err(io::Error::other("something else answers there")),
        }
    }
}

/// Visits all at once.
pub fn visit(beacons: &[Beacon], limit: Duration) -> Vec<Answer<()>> {
    thread::scope(|scope| {
        let visits: Vec<_> =
            beacons.iter().map(|it| scope.spawn(move || it.visit(limit))).collect();
        let results = visits.into_iter().map(|visit| visit.join().expect("a visit cannot panic"));
        results.map(|result| result.map_err(|error| error.to_string())).collect()
    })
}
