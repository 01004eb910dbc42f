//! Accepts connections. One is *pending* until it has proved the secret and sent its first frame.
//! Anyone can make pending connections, so they are bounded in number and in time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::net::{SocketFlags, accept_with};
use socket2::{SockAddr, Socket, Type};

use crate::connection::Connection;
use crate::inherited::set_open;
use crate::poller::{Poller, Token};
use crate::secret::Tls;

pub(crate) const MAX_PENDING: usize = 64;
/// The longest that a handshake may take.
pub(crate) const HANDSHAKE: Duration = Duration::from_secs(10);
/// The same while others wait for its place.
const CROWDED_HANDSHAKE: Duration = Duration::from_secs(1);

/// A socket that listens at `address`. The IPv6 wildcard takes IPv4 too.
pub fn bind(address: &SockAddr) -> io::Result<Socket> {
    listen(Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?, address)
}

/// A socket that listens on all interfaces. With `is_shared`, other processes of this user can
/// listen at that port too, and each connection goes to one of them.
pub fn bind_everywhere(port: u16, is_shared: bool) -> io::Result<Socket> {
    let at = |ip: IpAddr| {
        let address = SockAddr::from(SocketAddr::new(ip, port));
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_port(is_shared)?;
        listen(socket, &address)
    };
    match at(Ipv6Addr::UNSPECIFIED.into()) {
        Err(error) if error.kind() != ErrorKind::AddrInUse => at(Ipv4Addr::UNSPECIFIED.into()),
        result => result,
    }
}

fn listen(socket: Socket, address: &SockAddr) -> io::Result<Socket> {
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// A listening socket and its pending connections.
pub struct Listener {
    socket: Socket,
    tls: Tls,
    poller: Poller,
    /// Oldest first, each with the time of its arrival.
    pending: VecDeque<(Connection, Instant)>,
    /// Whether connections were left in the kernel's queue. The poller then ignores the socket.
    is_paused: bool,
    /// Why the last connection could not be accepted, such as a lack of descriptors.
    pub failure: Option<io::Error>,
}

impl Listener {
    /// Under which the poller reports all its sockets.
    pub const TOKEN: Token = Token::MAX;

    /// `socket` comes from [`bind`].
    pub fn new(socket: Socket, tls: Tls, poller: &Poller) -> io::Result<Self> {
        poller.add(&socket, Self::TOKEN, EventFlags::IN)?;
        set_open(&socket, true);
        let (pending, is_paused, failure) = Default::default();
        Ok(Self { socket, tls, poller: poller.clone(), pending, is_paused, failure })
    }

    /// Whether [`poll`](Self::poll) has work that no socket will announce, such as a deadline.
    pub fn needs_polling(&self) -> bool {
        self.is_paused || self.has_pending()
    }

    /// Whether some connection is in its handshake.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The connections that have stopped being pending, each with its first frame.
    pub fn poll(&mut self, now: Instant) -> Vec<(Connection, Vec<u8>)> {
        let must_pause = !self.accept(now);
        if std::mem::replace(&mut self.is_paused, must_pause) != must_pause {
            let events = if must_pause { EventFlags::empty() } else { EventFlags::IN };
            let changed = self.poller.change(&self.socket, Self::TOKEN, events);
            self.failure = self.failure.take().or(changed.err());
        }
        let mut arrivals = Vec::new();
        for (mut connection, since) in std::mem::take(&mut self.pending) {
            connection.on_ready();
            match connection.receive() {
                Ok(Some(frame)) => arrivals.push((connection, frame)),
                Ok(None) if now - since < HANDSHAKE => self.pending.push_back((connection, since)),
                Ok(None) => tracing::debug!("dropped a connection whose handshake took too long"),
                Err(error) => tracing::debug!("dropped a connection in its handshake: {error}"),
            }
        }
        arrivals
    }

    /// Returns whether the kernel's queue is empty.
    fn accept(&mut self, now: Instant) -> bool {
        self.failure = None;
        loop {
            let is_full = self.pending.len() == MAX_PENDING;
            if is_full && now - self.pending[0].1 < CROWDED_HANDSHAKE {
                return false;
            }
            let accepted = accept_with(&self.socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
            let connection = accepted.map_err(io::Error::from).and_then(|socket| {
                Connection::new(socket.into(), self.tls.server()?, &self.poller, Self::TOKEN)
            });
            match connection {
                Ok(connection) => {
                    self.pending.drain(..usize::from(is_full));
                    self.pending.push_back((connection, now));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(error) => {
                    self.failure = Some(error);
                    return false;
                }
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        set_open(&self.socket, false);
        self.poller.remove(&self.socket);
        // A child that is about to run another program may still have a copy.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
