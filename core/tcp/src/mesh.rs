//! One process's connections to all its peers. It connects to a peer when it first has a message
//! for it, or from it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use bluefog_membership::{Incarnation, Rank};
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use socket2::Socket;

use crate::connection::SILENCE;
use crate::listener::Listener;
use crate::peer::{CHUNK, Contact, Identity, Local, Peer};
use crate::poller::Poller;
use crate::secret::{Secret, Tls};

/// A sender may run ahead of its receiver by what a link of so many bytes a second carries in a
/// round trip, within these bounds. A slower link holds the sender back by itself.
const FASTEST_LINK: f64 = 2.5e9;
const MIN_WINDOW: usize = 4 << 20;
const MAX_WINDOW: usize = 128 << 20;
/// The most that should wait for a connection. The sender keeps the rest, and can then put short
/// messages first.
const BACKLOG: usize = CHUNK;
/// How often deadlines are looked at, at most.
const TICK: Duration = Duration::from_millis(1);

/// A peer that has been given up.
#[derive(Debug)]
pub struct Lost {
    /// Its number.
    pub peer: Rank,
    /// Why, in words.
    pub reason: String,
}

/// Carries messages between numbered processes, in order for each pair, and without blocking. It
/// works only while its owner calls [`receive`](Self::receive).
pub struct Mesh {
    local: Local,
    contacts: Vec<(Contact, Incarnation)>,
    listener: Option<Listener>,
    /// Only those that this process has had to do with.
    peers: FxHashMap<Rank, Peer>,
    forgotten: FxHashSet<Rank>,
    next_tick: Instant,
}

impl Mesh {
    /// `socket` comes from [`bind`](crate::bind), and `contacts` has an entry for every process.
    pub fn new(
        rank: Rank,
        socket: Option<Socket>,
        contacts: Vec<Contact>,
        secret: &Secret,
    ) -> io::Result<Self> {
        let (poller, tls) = (Poller::new()?, Tls::new(secret));
        let listener = socket.map(|it| Listener::new(it, tls.clone(), &poller)).transpose()?;
        let (timeout, silence, inbox) = (Duration::MAX, SILENCE, VecDeque::new());
        let (incarnation, trusts_refusals, is_closing) = Default::default();
        let contacts = contacts.into_iter().map(|contact| (contact, incarnation)).collect();
        let local = Local {
            rank,
            incarnation,
            tls,
            poller,
            timeout,
            silence,
            trusts_refusals,
            is_closing,
            inbox,
        };
        let (peers, forgotten) = Default::default();
        Ok(Self { local, contacts, listener, peers, forgotten, next_tick: Instant::now() })
    }

    /// Gives up a peer that has been out of reach for about so long.
    pub fn with_timeout(mut self, timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::MAX);
        self.local.silence = (timeout / 2).clamp(Duration::from_secs(2), SILENCE);
        self.local.timeout = timeout;
        self
    }

    /// For a mesh whose numbers pass from process to process: which one this is. It then connects
    /// only to those that it has [admitted](Self::admit).
    pub fn with_incarnation(mut self, incarnation: Incarnation) -> Self {
        self.local.incarnation = incarnation;
        self
    }

    /// From now on the number `peer` means this process.
    pub fn admit(&mut self, peer: Rank, contact: Contact, incarnation: Incarnation) {
        self.forgotten.extend(self.contacts.len()..peer);
        self.contacts.resize(self.contacts.len().max(peer + 1), (Contact::Nowhere, 0));
        self.forget(peer);
        self.forgotten.remove(&peer);
        self.contacts[peer] = (contact, incarnation);
    }

    /// From now on a peer whose port refuses is soon given up, though a firewall can look the same.
    pub fn trust_refusals(&mut self) {
        self.local.trusts_refusals = true;
    }

    /// It is ready whenever [`receive`](Self::receive) has a socket to attend to.
    pub fn poller(&self) -> &Poller {
        &self.local.poller
    }

    /// From now on keeps a connection to the peer, although there is no message for it yet.
    pub fn connect(&mut self, peer: Rank) {
        self.peer(peer, Instant::now());
    }

    /// If not, time alone can bring work: no socket announces the moment to dial.
    pub fn is_connected(&self) -> bool {
        self.peers.values().all(Peer::is_connected)
    }

    /// How many bytes should be on their way to the peer, to keep the path full.
    pub fn window(&self, peer: Rank) -> usize {
        let round_trip = self.peers.get(&peer).map(|peer| peer.session.round_trip());
        let bytes = (round_trip.unwrap_or_default().as_secs_f64() * FASTEST_LINK) as usize;
        bytes.clamp(MIN_WINDOW, MAX_WINDOW).next_multiple_of(CHUNK)
    }

    /// Whether another message for the peer would leave soon.
    pub fn has_room(&self, peer: Rank) -> bool {
        self.peers.get(&peer).is_none_or(|Peer { session, .. }| {
            session.unsent_bytes() < BACKLOG && session.kept_bytes() < 2 * self.window(peer)
        })
    }

    /// Takes a message of 1 to [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes. Say `is_awaited` if the
    /// peer is sure to read it at once, so that it can serve to measure the round trip.
    pub fn send(&mut self, rank: Rank, message: Vec<u8>, is_awaited: bool) -> Result<(), Lost> {
        if self.forgotten.contains(&rank) {
            return Err(Lost { peer: rank, reason: "it has been given up".into() });
        }
        let now = Instant::now();
        let (peer, local) = self.peer(rank, now);
        peer.session.push(message, is_awaited);
        match peer.is_connected() {
            true => peer.flush(local, now),
            false => peer.tick(local, now),
        }
        Ok(())
    }

    /// The next message that has come, and its sender. A lost peer is reported once.
    pub fn receive(&mut self) -> Result<Option<(Rank, Bytes)>, Lost> {
        if self.local.inbox.is_empty() {
            self.poll()?;
        }
        Ok(self.local.inbox.pop_front())
    }

    /// Whether some message has yet to reach the kernel; or while closing, its peer.
    pub fn is_sending(&self) -> bool {
        self.peers.values().any(|peer| peer.is_sending(&self.local))
    }

    /// Gives a peer up.
    pub fn forget(&mut self, peer: Rank) {
        self.peers.remove(&peer);
        self.forgotten.insert(peer);
        self.local.inbox.retain(|message| message.0 != peer);
    }

    /// This process will soon exit, so it acknowledges all that comes at once.
    pub fn begin_closing(&mut self) {
        self.local.is_closing = true;
        let now = Instant::now();
        self.peers.values_mut().for_each(|peer| peer.flush(&self.local, now));
    }

    fn peer(&mut self, rank: Rank, now: Instant) -> (&mut Peer, &mut Local) {
        let (contact, incarnation) = self.contacts[rank];
        let new = || Peer::new(&self.local, (rank, incarnation), contact, now);
        (self.peers.entry(rank).or_insert_with(new), &mut self.local)
    }

    /// Looks at the sockets and the deadlines, without waiting.
    fn poll(&mut self) -> Result<(), Lost> {
        let (now, mut has_arrivals) = (Instant::now(), false);
        self.local.poller.clone().wait(Duration::ZERO, |token| {
            match self.peers.get_mut(&(token as Rank)) {
                Some(peer) => peer.on_ready(&mut self.local, now),
                None => has_arrivals = true,
            }
        });
        let is_tick = now >= self.next_tick;
        if has_arrivals || is_tick && self.listener.as_ref().is_some_and(Listener::needs_polling) {
            self.accept(now);
        }
        if !is_tick {
            return Ok(());
        }
        self.next_tick = now + TICK;
        self.peers.values_mut().for_each(|peer| peer.tick(&self.local, now));
        // What a failed peer has sent is delivered first.
        let has_sent = |rank| self.local.inbox.iter().any(|message| message.0 == rank);
        let mut peers =
            self.peers.iter_mut().filter(|(rank, it)| it.failure.is_some() && !has_sent(**rank));
        let lost = peers.find_map(|(&peer, it)| Some(Lost { peer, reason: it.failure.take()? }));
        lost.inspect(|lost| self.forget(lost.peer)).map_or(Ok(()), Err)
    }

    fn accept(&mut self, now: Instant) {
        let Some(listener) = &mut self.listener else { return };
        let had_failed = listener.failure.is_some();
        let arrivals = listener.poll(now);
        if let (Some(error), false) = (&listener.failure, had_failed) {
            let rank = self.local.rank;
            tracing::warn!("rank {rank} cannot accept a connection: {error}; is `ulimit -n` low?");
        }
        for (connection, frame) in arrivals {
            let is_known = |(rank, incarnation): &Identity| {
                self.contacts.get(*rank).is_some_and(|it| it.1 == *incarnation)
                    && !self.forgotten.contains(rank)
            };
            if let Some((rank, _)) = self.local.greeted_by(&frame).filter(is_known) {
                let (peer, local) = self.peer(rank, now);
                peer.accept(local, connection, now);
                peer.on_ready(local, now);
            }
        }
    }
}
