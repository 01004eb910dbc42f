//! Carries the control connections of other hosts to bfrun, as `ssh -R` would.
//!
//! An agent listens under its host's name for the control socket. Each connection that it accepts
//! becomes a *stream* on the encrypted [`Mesh`], and bfrun's end connects that to the real socket.
//! The mesh outlasts resets and outages, so neither end of a connection notices those.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bluefog_control::{Connection, Server, dial};
use bluefog_tcp::{CHUNK, Contact, Mesh, Poller, Secret, Token, bind};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

/// The most bytes of one stream that may be on their way. So output that nobody reads holds back
/// only the rank that writes it.
const WINDOW: usize = 4 * CHUNK;
/// How often the mesh gets to dial and to acknowledge, if nothing else happens.
const TICK: Duration = Duration::from_millis(20);
/// bfrun's number in the mesh. A host's is its place in the list, plus one.
const BFRUN: usize = 0;
/// A stream's token is its host's number, and then 32 bits of its own.
const NO_STREAM: Token = 0;

/// What an agent needs to reach bfrun's end.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entrance {
    address: SocketAddr,
    secret: Secret,
    timeout: Duration,
}

#[derive(Serialize, Deserialize)]
enum Message<'a> {
    Open,
    Data(&'a [u8]),
    /// So many more bytes may be sent.
    Credit(usize),
    /// No more data follows. The other end delivers what it has, closes, and sends this too.
    End,
}

struct Stream {
    socket: Connection,
    peer: usize,
    credit: usize,
    unwritten: VecDeque<u8>,
    has_ended_here: bool,
    has_ended_there: bool,
}

enum End {
    /// With the name of the real socket.
    Bfrun(String),
    Agent {
        server: Server,
        /// The token of the latest stream.
        latest: Token,
        is_orphan: Arc<AtomicBool>,
    },
}

struct Tunnel {
    end: End,
    mesh: Mesh,
    poller: Poller,
    streams: HashMap<Token, Stream>,
}

/// Starts bfrun's end at `address`, for the `hosts` with these places in the list.
///
/// A host is given up when its agent ends, or has been out of reach for `timeout`. `on_lost` hears
/// of that before the host's connections close.
pub fn listen(
    address: IpAddr,
    name: String,
    hosts: &[usize],
    timeout: Duration,
    on_lost: impl Fn(usize) + Send + 'static,
) -> io::Result<Entrance> {
    let (socket, secret) = (bind(&SocketAddr::new(address, 0).into())?, Secret::random()?);
    let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
    let contacts = vec![Contact::Nowhere; hosts.iter().max().map_or(1, |last| last + 2)];
    let mut mesh = Mesh::new(BFRUN, Some(socket), contacts, &secret)?.with_timeout(Some(timeout));
    hosts.iter().for_each(|host| mesh.connect(host + 1));
    let mut tunnel = Tunnel::new(End::Bfrun(name), mesh)?;
    thread::spawn(move || {
        loop {
            let lost = tunnel.run_until_a_loss();
            on_lost(lost - 1);
            tunnel.streams.retain(|_, stream| stream.peer != lost);
        }
    });
    Ok(Entrance { address, secret, timeout })
}

/// Starts an agent's end, which listens under `name`. All its connections close if bfrun is lost.
/// That is noticed sooner once `is_orphan` is set.
pub fn connect(
    entrance: &Entrance,
    host: usize,
    name: &str,
    is_orphan: Arc<AtomicBool>,
) -> io::Result<()> {
    let Entrance { address, secret, timeout } = entrance;
    let mesh = Mesh::new(host + 1, None, vec![Contact::At(*address)], secret)?;
    let server = Server::bind(name)?;
    server.0.set_nonblocking(true)?;
    let end = End::Agent { server, latest: (host as Token + 1) << 32, is_orphan };
    let mut tunnel = Tunnel::new(end, mesh.with_timeout(Some(*timeout)))?;
    thread::spawn(move || tunnel.run_until_a_loss());
    Ok(())
}

fn send(mesh: &mut Mesh, peer: usize, token: Token, message: &Message) {
    let bytes = postcard::to_stdvec(&(token, message)).expect("a vector has room");
    let _ = mesh.send(peer, bytes, false); // A lost peer's streams are about to be dropped.
}

impl Tunnel {
    fn new(end: End, mesh: Mesh) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.add(mesh.poller().as_fd(), NO_STREAM, EventFlags::IN)?;
        if let End::Agent { server, .. } = &end {
            poller.add(&server.0, NO_STREAM, EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self { end, mesh, poller, streams: HashMap::new() })
    }

    /// Returns the number of the peer.
    fn run_until_a_loss(&mut self) -> usize {
        loop {
            let mut ready = Vec::new();
            self.poller.wait(TICK, |token| ready.push(token));
            if matches!(&self.end, End::Agent { is_orphan, .. } if is_orphan.load(Ordering::Relaxed))
            {
                self.mesh.trust_refusals();
            }
            while let End::Agent { server, latest, .. } = &mut self.end
                && let Ok(socket) = server.accept()
            {
                *latest += 1;
                let token = *latest;
                send(&mut self.mesh, BFRUN, token, &Message::Open);
                self.add(BFRUN, token, Ok(socket));
            }
            ready.into_iter().for_each(|token| self.advance(token));
            loop {
                match self.mesh.receive() {
                    Ok(Some((peer, bytes))) => self.handle(peer, &bytes),
                    Ok(None) => break,
                    Err(lost) => return lost.peer,
                }
            }
        }
    }

    fn add(&mut self, peer: usize, token: Token, socket: io::Result<Connection>) {
        let watched = socket.and_then(|socket| {
            socket.set_nonblocking(true)?;
            self.poller.add(&socket, token, EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
            Ok(socket)
        });
        let Ok(socket) = watched else { return send(&mut self.mesh, peer, token, &Message::End) };
        let (unwritten, has_ended_here, has_ended_there) = Default::default();
        let stream =
            Stream { socket, peer, credit: WINDOW, unwritten, has_ended_here, has_ended_there };
        self.streams.insert(token, stream);
    }

    fn handle(&mut self, peer: usize, bytes: &[u8]) {
        let Ok((token, message)) = postcard::from_bytes(bytes) else { return };
        match (message, self.streams.get_mut(&token), &self.end) {
            (Message::Open, None, End::Bfrun(name)) => self.add(peer, token, dial(name, None)),
            (Message::Data(data), Some(stream), _) => stream.unwritten.extend(data),
            (Message::Credit(bytes), Some(stream), _) => stream.credit += bytes,
            (Message::End, Some(stream), _) => stream.has_ended_there = true,
            _ => {}
        }
        self.advance(token);
    }

    /// Moves all that can be moved, since the poller reports only changes.
    fn advance(&mut self, token: Token) {
        let Some(stream) = self.streams.get_mut(&token) else { return };
        let peer = stream.peer;
        let mut send = |message: &Message| send(&mut self.mesh, peer, token, message);
        stream.write(&mut send);
        let is_over = stream.has_ended_there && stream.unwritten.is_empty();
        if !stream.has_ended_here && (is_over || !stream.read(&mut send)) {
            stream.has_ended_here = true;
            send(&Message::End);
        }
        if is_over {
            self.streams.remove(&token);
        }
    }
}

impl Stream {
    fn write(&mut self, send: &mut impl FnMut(&Message)) {
        while !self.unwritten.is_empty() {
            match self.socket.send(self.unwritten.as_slices().0) {
                Ok(len) => {
                    self.unwritten.drain(..len);
                    send(&Message::Credit(len));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.unwritten.clear(), // Reading shows that it has closed.
            }
        }
    }

    /// Returns whether more may come.
    fn read(&mut self, send: &mut impl FnMut(&Message)) -> bool {
        let mut buffer = [0; CHUNK];
        while self.credit > 0 {
            match (&self.socket).read(&mut buffer[..self.credit.min(CHUNK)]) {
                Ok(len @ 1..) => {
                    self.credit -= len;
                    send(&Message::Data(&buffer[..len]));
                }
                end => return end.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Ipv4Addr, Shutdown};

    use bluefog_control::random_token;
    use crossbeam_channel::unbounded;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);
    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    #[test]
    fn a_stream_that_nobody_reads_holds_up_no_other_and_loses_nothing() {
        let [near, far] = [(); 2].map(|()| random_token().unwrap());
        let server = Server::bind(&near).unwrap();
        connect(&listen(LOOPBACK, near, &[2], PATIENCE, drop).unwrap(), 2, &far, Arc::default())
            .unwrap();
        let pair = || (dial(&far, Some(PATIENCE)).unwrap(), server.accept().unwrap());
        let ((mut writer, mut unread), (mut asker, mut answerer)) = (pair(), pair());

        let data: Vec<u8> = (0..9 * WINDOW).map(|index| (index % 251) as u8).collect();
        thread::scope(|threads| {
            threads.spawn(|| {
                writer.write_all(&data).and(writer.shutdown(Shutdown::Write)).unwrap();
                assert_eq!(writer.read(&mut [0]).unwrap(), 0);
            });
            for byte in 0..100 {
                let mut heard = [0];
                asker.write_all(&[byte]).and(answerer.read_exact(&mut heard)).unwrap();
                answerer.write_all(&[heard[0] + 1]).and(asker.read_exact(&mut heard)).unwrap();
                assert_eq!(heard, [byte + 1]);
            }
            let mut arrived = Vec::new();
            unread.read_to_end(&mut arrived).unwrap();
            assert!(arrived == data);
        });
    }

    #[test]
    fn an_agent_with_another_secret_never_gets_in() {
        let ([near, far], (lose, lost)) = ([(); 2].map(|()| random_token().unwrap()), unbounded());
        let server = Server::bind(&near).unwrap();
        let limit = Duration::from_millis(300);
        let entrance = listen(LOOPBACK, near, &[1], limit, move |it| lose.send(it).unwrap());
        let wrong = Entrance { secret: Secret::random().unwrap(), ..entrance.unwrap() };
        connect(&wrong, 1, &far, Arc::default()).unwrap();
        assert_eq!(dial(&far, Some(PATIENCE)).unwrap().read(&mut [0]).unwrap(), 0);
        assert_eq!(lost.recv_timeout(PATIENCE), Ok(1));
        server.0.set_nonblocking(true).unwrap();
        assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}
