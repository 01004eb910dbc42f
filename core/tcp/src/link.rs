//! One rank's link to all its peers over TCP. It connects to a peer when it first has a message
//! for it, or from it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bluefog_engine::wire::{Body, Message};
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_links::SharedDoorbells;
use bluefog_tensor::Region;
use rustc_hash::{FxHashMap, FxHashSet};
use socket2::Socket;

use crate::listener::Listener;
use crate::peer::{CHUNK, Local, Peer};
use crate::poller::{Poller, Waker};
use crate::secret::{Secret, Tls};

/// A sender may run ahead of its receiver by what a link of so many bytes a second carries in a
/// round trip, within these bounds. A slower link holds the sender back by itself.
const FASTEST_LINK: f64 = 2.5e9;
const MIN_WINDOW: usize = 4 << 20;
const MAX_WINDOW: usize = 128 << 20;
/// The most that waits for a connection. The engine keeps the rest, and sends short messages first.
const BACKLOG: usize = CHUNK;
/// Long enough to notice a silent connection, and to send its messages again on another.
const LINGER: Duration = Duration::from_secs(30);
/// How often deadlines are looked at, at most.
const TICK: Duration = Duration::from_millis(1);

/// Where a rank listens.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    /// Its listener's.
    pub address: SocketAddr,
    /// False behind a firewall or NAT. Such a rank connects to all others from the start, since
    /// they could not when they first have a message for it.
    pub is_reachable: bool,
}

/// The link over TCP.
pub struct TcpLink {
    local: Local,
    contacts: Vec<Contact>,
    listener: Listener,
    waker: Waker,
    /// Only those that this rank has had to do with.
    peers: FxHashMap<Rank, Peer>,
    forgotten: FxHashSet<Rank>,
    next_tick: Instant,
}

impl TcpLink {
    /// `socket` comes from [`bind`](crate::bind), and `contacts` has an entry for every rank.
    /// The link is used for the ranks that are `far`.
    pub fn new(
        rank: Rank,
        socket: Socket,
        contacts: Vec<Contact>,
        far: impl Iterator<Item = Rank>,
        secret: &Secret,
        doorbells: SharedDoorbells,
    ) -> io::Result<Self> {
        let (poller, tls, now) = (Poller::new()?, Tls::new(secret), Instant::now());
        let listener = Listener::new(socket, tls.clone(), &poller)?;
        let waker = Waker::start(poller.clone(), move |is_idle| {
            if is_idle { doorbells.ring_both() } else { doorbells.traffic.ring() }
        })?;
        let local = Local {
            rank,
            tls,
            poller,
            timeout: Duration::MAX,
            is_closing: false,
            inbox: VecDeque::new(),
        };
        let (peers, forgotten) = Default::default();
        let mut link = Self { local, contacts, listener, waker, peers, forgotten, next_tick: now };
        if !link.contacts[rank].is_reachable {
            for peer in far.filter(|&peer| link.contacts[peer].is_reachable).collect::<Vec<_>>() {
                link.peer(peer, now);
            }
        }
        Ok(link)
    }

    /// Gives up a peer to which there has been no connection for so long.
    pub fn with_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.local.timeout = timeout.unwrap_or(Duration::MAX);
        self
    }

    fn peer(&mut self, rank: Rank, now: Instant) -> (&mut Peer, &mut Local) {
        let Contact { address, is_reachable } = self.contacts[rank];
        let new = || Peer::new(&self.local, rank, address, is_reachable, now);
        (self.peers.entry(rank).or_insert_with(new), &mut self.local)
    }

    /// Looks at the sockets and the deadlines, without waiting.
    fn poll(&mut self) -> Result<(), Broken> {
        let (now, mut has_arrivals) = (Instant::now(), false);
        self.local.poller.clone().wait(Duration::ZERO, |token| {
            match self.peers.get_mut(&(token as Rank)) {
                Some(peer) => peer.on_ready(&mut self.local, now),
                None => has_arrivals = true,
            }
        });
        let is_tick = now >= self.next_tick;
        if has_arrivals || is_tick && self.listener.needs_polling() {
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
        match peers.find_map(|(&peer, it)| Some(Broken { peer, reason: it.failure.take()? })) {
            Some(broken) => Err(self.give_up(broken)),
            None => Ok(()),
        }
    }

    fn accept(&mut self, now: Instant) {
        let had_failed = self.listener.failure.is_some();
        for (connection, frame) in self.listener.poll(now) {
            let is_known =
                |rank: &Rank| *rank < self.contacts.len() && !self.forgotten.contains(rank);
            if let Some(rank) = self.local.greeted_by(&frame).filter(is_known) {
                let (peer, local) = self.peer(rank, now);
                peer.accept(local, connection, now);
                peer.on_ready(local, now);
            }
        }
        if let (Some(error), false) = (&self.listener.failure, had_failed) {
            let rank = self.local.rank;
            tracing::warn!("rank {rank} cannot accept a connection: {error}; is `ulimit -n` low?");
        }
    }

    fn give_up(&mut self, broken: Broken) -> Broken {
        self.forget(broken.peer);
        broken
    }
}

fn window(peer: Option<&Peer>) -> usize {
    let round_trip = peer.map_or(Duration::ZERO, |peer| peer.session.round_trip());
    let bytes = (round_trip.as_secs_f64() * FASTEST_LINK) as usize;
    bytes.clamp(MIN_WINDOW, MAX_WINDOW).next_multiple_of(CHUNK)
}

impl Link for TcpLink {
    fn limits(&self, peer: Rank) -> Limits {
        Limits { inline: CHUNK, chunk: CHUNK, window: window(self.peers.get(&peer)) }
    }

    fn try_send(
        &mut self,
        rank: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        if self.forgotten.contains(&rank) {
            return Err(Broken { peer: rank, reason: "it has been given up".into() });
        }
        let now = Instant::now();
        let (peer, local) = self.peer(rank, now);
        let session = &peer.session;
        if session.unsent_bytes() >= BACKLOG || session.kept_bytes() >= 2 * window(Some(peer)) {
            return Ok(false);
        }
        let mut bytes = Vec::with_capacity(128 + payload.map_or(0, Region::len));
        message.encode(&mut bytes);
        payload.into_iter().for_each(|payload| payload.append_to(&mut bytes));
        peer.session.push(bytes, matches!(message.body, Body::Data | Body::Credit(_)));
        if peer.is_connected() {
            peer.flush(local, now)
        } else {
            peer.tick(local, now)
        }
        Ok(true)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        if self.local.inbox.is_empty() {
            self.poll()?;
        }
        let Some((from, bytes)) = self.local.inbox.pop_front() else { return Ok(None) };
        match Message::decode(&bytes) {
            Ok((message, payload)) => {
                Ok(Some(Frame { from, message, payload: bytes.slice_ref(payload) }))
            }
            Err(reason) => Err(self.give_up(Broken { peer: from, reason })),
        }
    }

    fn is_sending(&self) -> bool {
        self.peers.values().any(|peer| peer.is_sending(&self.local))
    }

    fn forget(&mut self, peer: Rank) {
        self.peers.remove(&peer);
        self.forgotten.insert(peer);
        self.local.inbox.retain(|message| message.0 != peer);
    }

    fn begin_closing(&mut self) -> Duration {
        self.local.is_closing = true;
        let now = Instant::now();
        self.peers.values_mut().for_each(|peer| peer.flush(&self.local, now));
        LINGER
    }

    /// The time to dial is announced by no socket.
    fn rings_doorbell(&self) -> bool {
        self.peers.values().all(Peer::is_connected)
    }

    fn before_sleep(&mut self, is_idle: bool) {
        self.waker.arm(is_idle);
    }
}
