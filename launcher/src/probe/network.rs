//! This host's interfaces and routes, and whether it can reach another host.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, thread};

use bluefog_control::random_token;
use if_addrs::IfAddr;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::system::entries;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// IPv4 first. Link-local IPv6 addresses are left out, since they need an interface's name.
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

/// A host's interface and address on the network that the job uses.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Endpoint {
    pub interface: String,
    pub address: IpAddr,
}

impl Endpoint {
    /// A job of one host has no endpoint, and uses loopback.
    pub fn address_of(endpoint: Option<&Self>) -> IpAddr {
        endpoint.map_or(Ipv4Addr::LOCALHOST.into(), |endpoint| endpoint.address)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.interface, self.address)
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
    let any = if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let socket = UdpSocket::bind(any).ok()?;
    socket.connect((target, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// A port that the system gives to nobody else, but on which nothing listens. A server that asks
/// for it with `SO_REUSEADDR` gets it, as torch's does.
pub struct ReservedPort {
    pub number: u16,
    _socket: Socket,
}

impl ReservedPort {
    pub fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
        let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
        Ok(Self { number: address.port(), _socket: socket })
    }
}

/// A port that answers with a random token, so a host that connects knows whom it has reached.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listener {
    address: SocketAddr,
    token: String,
}

/// Answers until the returned socket is shut down.
pub fn listen(address: IpAddr) -> io::Result<(Listener, TcpListener)> {
    let socket = TcpListener::bind((address, 0))?;
    let listener = Listener { address: socket.local_addr()?, token: random_token()? };
    let (serving, token) = (socket.try_clone()?, listener.token.clone());
    thread::spawn(move || {
        for mut client in serving.incoming().map_while(Result::ok) {
            let _ = client.write_all(token.as_bytes()); // The client reports a failure.
        }
    });
    Ok((listener, socket))
}

fn connect(listener: &Listener, limit: Duration) -> io::Result<()> {
    let stream = TcpStream::connect_timeout(&listener.address, limit)?;
    stream.set_read_timeout(Some(limit))?;
    let mut answer = Vec::new();
    match stream.take(listener.token.len() as u64).read_to_end(&mut answer) {
        Ok(_) if answer == listener.token.as_bytes() => Ok(()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
        _ => Err(io::Error::other("something else answers there")),
    }
}

/// Tries all at once.
pub fn connect_all(listeners: &[Listener], limit: Duration) -> Vec<Result<(), String>> {
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(listeners.iter().map(|it| scope.spawn(move || connect(it, limit))));
        let results = threads.into_iter().map(|it| it.join().expect("connecting cannot panic"));
        results.map(|result| result.map_err(|error| error.to_string())).collect()
    })
}
