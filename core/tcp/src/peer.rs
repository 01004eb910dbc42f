//! The connections to one peer: when to dial, which to send on, and when to give the peer up.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bluefog_membership::{Incarnation, Rank};
use bytes::Bytes;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::connection::{Connection, is_other_secret};
use crate::listener::HANDSHAKE;
use crate::poller::{Poller, Token};
use crate::secret::Tls;
use crate::session::{HEAD, Session};

/// The version of all that ranks send one another. Raise it with any change of a message.
pub(crate) const PROTOCOL: u32 = 2;
/// The largest payload of one message.
pub const CHUNK: usize = 64 << 10;
/// That, and room for its sender's header.
pub const MAX_MESSAGE: usize = CHUNK + (16 << 10);

/// Linux's buffers let one connection have about 3 MB in flight, so another is opened when the
/// others come near that. More would only compete, and the slowest would hold up the rest.
const BYTES_PER_CONNECTION: usize = 3 << 19;
const MAX_CONNECTIONS: usize = 16;
/// Both ends of an edge want a connection at the same moment. The higher rank waits so long for the
/// lower one's, before it dials too.
const HEAD_START: Duration = Duration::from_millis(5);
/// The longest pause between two attempts to connect.
const REDIAL: Duration = Duration::from_secs(1);

/// A peer whose port has refused us for so long has ended. A firewall can refuse too, so we wait.
const REFUSED: Duration = Duration::from_secs(30);
/// The same if it has closed its last connection in good order, as the kernel does for the dead.
const REFUSED_AFTER_CLOSING: Duration = Duration::from_secs(2);
/// An outage is logged after so long.
const NOTEWORTHY: Duration = Duration::from_secs(20);

/// A process: its number, and which of those that have had this number it is.
pub(crate) type Identity = (Rank, Incarnation);

/// The first frame in each direction. It need not name the job, since the secret is drawn anew for
/// each start.
#[derive(Serialize, Deserialize, PartialEq)]
struct Hello {
    protocol: u32,
    from: Identity,
    to: Identity,
}

fn hello(from: Identity, to: Identity) -> Vec<u8> {
    postcard::to_stdvec(&Hello { protocol: PROTOCOL, from, to }).expect("a vector has room")
}

/// How a process is reached.
#[derive(Clone, Copy, Debug)]
pub enum Contact {
    /// It listens here.
    At(SocketAddr),
    /// It listens here, but behind a firewall or NAT. It must connect from the start, since others
    /// could not when they first have a message for it. A refusal says nothing about its process.
    Shielded(SocketAddr),
    /// It does not listen.
    Nowhere,
}

/// What all of a rank's peers share.
pub(crate) struct Local {
    pub rank: Rank,
    pub incarnation: Incarnation,
    pub tls: Tls,
    pub poller: Poller,
    /// How long an outage may last.
    pub timeout: Duration,
    /// How long a connection may be silent before it counts as broken.
    pub silence: Duration,
    /// Whether there is another sign that a peer whose port refuses has ended.
    pub trusts_refusals: bool,
    /// Whether this rank will soon exit, so that its peers must not wait for acknowledgements.
    pub is_closing: bool,
    /// Messages that have come, in order for each peer.
    pub inbox: VecDeque<(Rank, Bytes)>,
}

impl Local {
    /// The sender of a connection's first frame, if that is a greeting for this rank.
    pub fn greeted_by(&self, frame: &[u8]) -> Option<Identity> {
        let Hello { protocol, from, to } = postcard::from_bytes(frame).ok()?;
        (protocol == PROTOCOL && to == self.identity() && from != to).then_some(from)
    }

    fn identity(&self) -> Identity {
        (self.rank, self.incarnation)
    }
}

/// A time in which there is no connection to the peer.
struct Outage {
    since: Instant,
    /// Whether the peer closed the last connection in good order.
    was_closed: bool,
    /// Since when the signs have been that its process has ended.
    refused_since: Option<Instant>,
    last_error: Option<io::Error>,
    is_logged: bool,
}

impl Outage {
    fn new(since: Instant, was_closed: bool) -> Self {
        Self { since, was_closed, refused_since: None, last_error: None, is_logged: false }
    }
}

pub(crate) struct Peer {
    rank: Rank,
    incarnation: Incarnation,
    contact: Contact,
    pub session: Session,
    connections: Vec<Connection>,
    /// The connection that had the last long frame.
    turn: usize,
    /// An attempt to connect, and its start.
    dialling: Option<(Connection, Instant)>,
    next_dial: Instant,
    outage: Option<Outage>,
    /// Why it has been given up.
    pub failure: Option<String>,
}

impl Peer {
    pub fn new(
        local: &Local,
        (rank, incarnation): Identity,
        contact: Contact,
        now: Instant,
    ) -> Self {
        let (session, connections, turn, dialling, outage, failure) = Default::default();
        let mut peer = Self {
            rank,
            incarnation,
            contact,
            session,
            connections,
            turn,
            dialling,
            next_dial: now,
            outage,
            failure,
        };
        peer.begin_outage(local, false, now);
        peer
    }

    fn begin_outage(&mut self, local: &Local, was_closed: bool, now: Instant) {
        self.next_dial = now + HEAD_START * u32::from(local.rank > self.rank);
        self.outage = Some(Outage::new(now, was_closed));
    }

    fn identity(&self) -> Identity {
        (self.rank, self.incarnation)
    }

    fn address(&self) -> Option<SocketAddr> {
        match self.contact {
            Contact::At(address) | Contact::Shielded(address) => Some(address),
            Contact::Nowhere => None,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.outage.is_none()
    }

    /// Whether some message has yet to reach the kernel; or while closing, the peer.
    pub fn is_sending(&self, local: &Local) -> bool {
        if local.is_closing {
            let seems_gone =
                self.outage.as_ref().is_some_and(|it| it.was_closed || it.refused_since.is_some());
            return self.session.kept_bytes() > 0 && !seems_gone;
        }
        self.session.unsent_bytes() > 0 || self.connections.iter().any(Connection::is_blocked)
    }

    /// Takes a connection on which the peer has greeted this rank.
    pub fn accept(&mut self, local: &Local, mut connection: Connection, now: Instant) {
        connection.send(&[], &hello(local.identity(), self.identity()));
        self.open(local, connection, now);
    }

    fn open(&mut self, local: &Local, mut connection: Connection, now: Instant) {
        let admitted = connection.admit(self.rank as Token, HEAD + MAX_MESSAGE);
        if admitted.and(connection.limit_silence(local.silence)).is_err() {
            return;
        }
        if self.outage.take().is_some_and(|outage| outage.is_logged) {
            tracing::warn!("rank {} is connected to rank {} again", local.rank, self.rank);
        }
        self.connections.push(connection);
        if self.connections.len() > 2 * MAX_CONNECTIONS {
            self.close(local, 0, &ErrorKind::TimedOut.into(), now);
        }
    }

    fn close(&mut self, local: &Local, index: usize, error: &io::Error, now: Instant) {
        tracing::debug!("rank {} lost a connection to rank {}: {error}", local.rank, self.rank);
        self.connections.remove(index);
        self.session.resend();
        if self.connections.is_empty() {
            self.begin_outage(local, error.kind() == ErrorKind::UnexpectedEof, now);
            if let (Some(outage), ErrorKind::TimedOut) = (&mut self.outage, error.kind()) {
                outage.since = now.checked_sub(local.silence).unwrap_or(now);
            }
        }
    }

    /// Some of its sockets are ready. Moves what has come to the inbox, and sends what can be sent.
    pub fn on_ready(&mut self, local: &mut Local, now: Instant) {
        self.advance_dialling(local, now);
        for index in (0..self.connections.len()).rev() {
            if let Err(error) = self.read(local, index, now) {
                self.close(local, index, &error, now);
            }
        }
        self.flush(local, now);
    }

    fn read(&mut self, local: &mut Local, index: usize, now: Instant) -> io::Result<()> {
        let connection = &mut self.connections[index];
        connection.on_ready();
        while let Some(frame) = connection.receive()? {
            let deliver = |message| local.inbox.push_back((self.rank, message));
            if let Err(reason) = self.session.on_frame(frame.into(), now, deliver) {
                self.failure = Some(reason);
                break;
            }
        }
        Ok(())
    }

    /// Hands frames to the connections, for as long as one has room.
    pub fn flush(&mut self, local: &Local, now: Instant) {
        loop {
            // Short frames keep to one connection, where none can overtake another.
            let count = self.connections.len();
            let first = if self.session.unsent_bytes() >= CHUNK { self.turn + 1 } else { 0 };
            let mut order = (first..first + count).map(|index| index % count);
            let Some(index) = order.find(|&index| !self.connections[index].is_blocked()) else {
                return;
            };
            let Some((head, message)) = self.session.next_frame(now, local.is_closing) else {
                return;
            };
            self.turn = if message.len() >= CHUNK { index } else { self.turn };
            self.connections[index].send(&head, message);
        }
    }

    /// Does what depends on time: dials, acknowledges, and gives up.
    pub fn tick(&mut self, local: &Local, now: Instant) {
        let wanted = self.session.path_bytes() / BYTES_PER_CONNECTION + 1;
        let is_short = self.connections.len() < wanted.min(MAX_CONNECTIONS);
        if let Some((_, since)) = self.dialling {
            if now - since > HANDSHAKE {
                self.on_failed_dial(ErrorKind::TimedOut.into(), now);
            }
        } else if let Some(address) = self.address().filter(|_| is_short && now >= self.next_dial) {
            let (address, token) = (address.into(), self.rank as Token);
            match Connection::dial(&address, &local.tls, &local.poller, token) {
                Ok(mut connection) => {
                    connection.send(&[], &hello(local.identity(), self.identity()));
                    self.dialling = Some((connection, now));
                }
                Err(error) => self.on_failed_dial(error, now),
            }
        }
        self.flush(local, now);
        self.judge_outage(local, now);
    }

    fn advance_dialling(&mut self, local: &Local, now: Instant) {
        let Some((mut connection, since)) = self.dialling.take() else { return };
        connection.on_ready();
        match connection.receive() {
            Ok(None) => self.dialling = Some((connection, since)),
            Ok(Some(frame)) if local.greeted_by(&frame) == Some(self.identity()) => {
                self.contact = self.address().map_or(self.contact, Contact::At);
                self.open(local, connection, now);
            }
            Ok(Some(_)) => self.on_failed_dial(io::Error::other("another rank answered"), now),
            Err(error) => self.on_failed_dial(error, now),
        }
    }

    fn on_failed_dial(&mut self, error: io::Error, now: Instant) {
        self.dialling = None;
        let Some(outage) = &mut self.outage else {
            // It was to be one more connection.
            return self.next_dial = now + HANDSHAKE;
        };
        self.next_dial = now + ((now - outage.since) / 4).clamp(HEAD_START, REDIAL);
        if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
            self.failure = Some(format!("cannot open a socket: {error}; raise `ulimit -n`"));
        }
        // With another secret, it is some later job that has the port now.
        let is_refused = error.kind() == ErrorKind::ConnectionRefused || is_other_secret(&error);
        // After an orderly close any failure counts, since a pod's address goes when its process does.
        let is_gone = outage.was_closed || is_refused && matches!(self.contact, Contact::At(_));
        outage.refused_since = is_gone.then(|| outage.refused_since.unwrap_or(now));
        outage.last_error = Some(error);
    }

    fn judge_outage(&mut self, local: &Local, now: Instant) {
        let address = self.address();
        let Some(outage) = &mut self.outage else { return };
        let (refused_since, is_sure) = match (self.contact, &outage.last_error) {
            (Contact::Nowhere, _) => (outage.was_closed.then_some(outage.since), true),
            (Contact::At(_), Some(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                (outage.refused_since, outage.was_closed || local.trusts_refusals)
            }
            _ => (outage.refused_since, false),
        };
        let patience = if is_sure { REFUSED_AFTER_CLOSING } else { REFUSED };
        let attempt = address.zip(outage.last_error.as_ref());
        let detail = || attempt.map_or(String::new(), |(at, error)| format!(" ({at}: {error})"));
        if refused_since.is_some_and(|since| now - since >= patience) {
            self.failure = Some(format!("its process has ended{}", detail()));
        } else if now - outage.since >= local.timeout {
            let seconds = local.timeout.as_secs_f32();
            self.failure = Some(format!("there was no connection for {seconds} s{}", detail()));
        } else if now - outage.since >= NOTEWORTHY && !outage.is_logged {
            tracing::warn!(
                "rank {} has had no connection to rank {} for {} s, and keeps trying{}",
                local.rank,
                self.rank,
                NOTEWORTHY.as_secs(),
                detail(),
            );
            outage.is_logged = true;
        }
    }
}
