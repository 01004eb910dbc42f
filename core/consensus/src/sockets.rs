//! A node's connections. Whichever end has dialled one, it carries requests both ways.
//!
//! A *lifeline* is a connection on which nothing is sent. When a process ends, its kernel closes
//! such a connection in good order, which neither a cut link nor a firewall does. If the process
//! then also fails to answer a new one, it is known to be dead.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bluefog_membership::{Address, Incarnation, State};
use bluefog_tcp::{Connection, Listener, Poller, Tls, Token, is_other_secret, version};
use serde_json::Value;
use socket2::{SockAddr, Socket};
use tokio::sync::oneshot;

use crate::messages::{Answer, Frame, Hello, MAX_FRAME, Request, encoded};

/// How long a dial may take, how long one to confirm a death may, and the pause between two.
const DIAL: Duration = Duration::from_secs(4);
const CONFIRMATION: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(500);

/// Where a process's node listens.
pub fn control_address(incarnation: Incarnation, address: &Address) -> SockAddr {
    match address.control_port {
        Some(port) => SocketAddr::new(address.ip, port).into(),
        None => SockAddr::unix(format!("\0bluefog-node-{incarnation:016x}")).expect("it is short"),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Calls,
    Lifeline,
    /// A lifeline that takes the place of one that was closed.
    Confirmation,
}

struct Channel {
    connection: Connection,
    /// `None` for a client.
    peer: Option<Incarnation>,
    role: Role,
    /// When this end dialled, until the other has answered.
    dialled: Option<Instant>,
    awaited: HashMap<u64, oneshot::Sender<Value>>,
}

/// Where a request's reply must go.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub peer: Option<Incarnation>,
    token: Token,
    number: u64,
}

pub(crate) enum Event {
    Request(Caller, Box<Request>),
    Death(Incarnation),
}

pub(crate) struct Sockets {
    own: Incarnation,
    tls: Tls,
    pub poller: Poller,
    listeners: Vec<Listener>,
    channels: HashMap<Token, Channel>,
    /// Numbers both channels and requests.
    counter: u64,
    /// Of every process that has been in the state. One that has left may still vote.
    addresses: HashMap<Incarnation, Address>,
    present: HashSet<Incarnation>,
    last_lifeline: HashMap<Incarnation, Instant>,
    /// Since when each process's port has refused, if it has.
    pub refusals: HashMap<Incarnation, Instant>,
    /// A connection that is silent for so long is broken.
    silence: Duration,
    events: Vec<Event>,
    /// Calls to these fail, as in a partition.
    #[cfg(test)]
    pub unreachable: HashSet<Incarnation>,
}

impl Sockets {
    pub fn new(own: Incarnation, tls: Tls, silence: Duration) -> io::Result<Self> {
        let (listeners, channels, addresses, present, last_lifeline, refusals, events) =
            Default::default();
        let (poller, counter) = (Poller::new()?, 0);
        Ok(Self {
            own,
            tls,
            poller,
            listeners,
            channels,
            counter,
            addresses,
            present,
            last_lifeline,
            refusals,
            silence,
            events,
            #[cfg(test)]
            unreachable: HashSet::new(),
        })
    }

    pub fn listen(&mut self, socket: Socket) -> io::Result<()> {
        self.listeners.push(Listener::new(socket, self.tls.clone(), &self.poller)?);
        Ok(())
    }

    pub fn follow(&mut self, state: &State) {
        self.addresses
            .extend(state.processes.iter().map(|it| (it.incarnation, it.address.clone())));
        self.present = state.processes.iter().map(|it| it.incarnation).collect();
    }

    /// Sends a request. The receiver fails if the connection does.
    pub fn call(&mut self, peer: Incarnation, request: Request) -> oneshot::Receiver<Value> {
        let (sender, receiver) = oneshot::channel();
        #[cfg(test)]
        if self.unreachable.contains(&peer) {
            return receiver;
        }
        let usable =
            self.channels.iter().filter(|(_, it)| it.peer == Some(peer) && it.role == Role::Calls);
        let best = usable.min_by_key(|(token, it)| (it.dialled, !**token)).map(|(&token, _)| token);
        let token = best.or_else(|| self.dial(peer, Role::Calls));
        let channel = token.and_then(|token| self.channels.get_mut(&token));
        if let Some(channel) =
            channel.filter(|it| it.dialled.is_some() || !it.connection.is_blocked())
        {
            self.counter += 1;
            channel.awaited.insert(self.counter, sender);
            channel.connection.send(&[], &encoded(&Frame::Request(self.counter, request.into())));
        }
        receiver
    }

    pub fn reply(&mut self, caller: Caller, reply: Value) {
        if let Some(channel) = self.channels.get_mut(&caller.token) {
            channel.connection.send(&[], &encoded(&Frame::Reply(caller.number, reply)));
        }
    }

    /// Opens a lifeline, unless there is one.
    pub fn watch(&mut self, peer: Incarnation, now: Instant) {
        let is_lifeline = |it: &Channel| it.peer == Some(peer) && it.role != Role::Calls;
        if self.last_lifeline.get(&peer).is_none_or(|&last| now - last >= REDIAL)
            && !self.channels.values().any(is_lifeline)
        {
            self.last_lifeline.insert(peer, now);
            self.dial(peer, Role::Lifeline);
        }
    }

    pub fn has_lifeline(&self, peer: Incarnation) -> bool {
        let is_open = |it: &Channel| it.role != Role::Calls && it.dialled.is_none();
        self.channels.values().any(|it| it.peer == Some(peer) && is_open(it))
    }

    /// Looks at the sockets and the deadlines, without waiting.
    pub fn poll(&mut self, now: Instant) -> Vec<Event> {
        let mut ready = Vec::new();
        self.poller.wait(Duration::ZERO, |token| ready.push(token));
        if ready.contains(&Listener::TOKEN) || self.listeners.iter().any(Listener::needs_polling) {
            let arrivals: Vec<_> = self.listeners.iter_mut().flat_map(|it| it.poll(now)).collect();
            ready.extend(arrivals.into_iter().filter_map(|(it, hello)| self.accept(it, &hello)));
        }
        for token in ready {
            if let Err(error) = self.read(token) {
                self.close(token, &error);
            }
        }
        let is_late = |it: &Channel| {
            let limit = if it.role == Role::Confirmation { CONFIRMATION } else { DIAL };
            it.dialled.is_some_and(|since| now > since + limit)
        };
        let late: Vec<_> =
            self.channels.iter().filter(|it| is_late(it.1)).map(|it| *it.0).collect();
        late.into_iter().for_each(|token| self.close(token, &ErrorKind::TimedOut.into()));
        self.channels
            .values_mut()
            .for_each(|it| it.awaited.retain(|_, caller| !caller.is_closed()));
        std::mem::take(&mut self.events)
    }

    fn add(
        &mut self,
        mut connection: Connection,
        peer: Option<Incarnation>,
        role: Role,
        dialled: Option<Instant>,
    ) -> Option<Token> {
        self.counter += 1;
        connection
            .admit(self.counter, MAX_FRAME)
            .and(connection.limit_silence(self.silence))
            .ok()?;
        let channel = Channel { connection, peer, role, dialled, awaited: HashMap::new() };
        self.channels.insert(self.counter, channel);
        Some(self.counter)
    }

    fn dial(&mut self, peer: Incarnation, role: Role) -> Option<Token> {
        let address = control_address(peer, self.addresses.get(&peer)?);
        let connection = Connection::dial(&address, &self.tls, &self.poller, 0);
        let mut connection =
            connection.map_err(|error| self.on_failed_dial(peer, role, &error)).ok()?;
        let (ends, is_lifeline) = (Some([self.own, peer]), role != Role::Calls);
        connection.send(&[], &encoded(&Hello { version: version(), ends, is_lifeline }));
        self.add(connection, Some(peer), role, Some(Instant::now()))
    }

    fn accept(&mut self, mut connection: Connection, hello: &[u8]) -> Option<Token> {
        let Hello { version: theirs, ends, is_lifeline } = serde_json::from_slice(hello).ok()?;
        let answer = match ends {
            _ if theirs != version() => Answer::OtherVersion(version()),
            Some([_, to]) if to != self.own => Answer::Mistaken,
            Some([from, _]) if is_lifeline && !self.present.contains(&from) => Answer::Stranger,
            _ => Answer::Accepted,
        };
        connection.send(&[], &encoded(&answer));
        let role = if is_lifeline { Role::Lifeline } else { Role::Calls };
        matches!(answer, Answer::Accepted).then_some(())?;
        self.add(connection, ends.map(|[from, _]| from), role, None)
    }

    fn read(&mut self, token: Token) -> io::Result<()> {
        let Some(channel) = self.channels.get_mut(&token) else { return Ok(()) };
        channel.connection.on_ready();
        while let Some(frame) = channel.connection.receive()? {
            if let (Some(_), Some(peer)) = (channel.dialled, channel.peer) {
                let answer = serde_json::from_slice(&frame)?;
                if !matches!(answer, Answer::Accepted | Answer::Stranger) {
                    return Err(ErrorKind::ConnectionRefused.into());
                }
                self.refusals.remove(&peer);
                if matches!(answer, Answer::Stranger) {
                    self.channels.remove(&token);
                    return Ok(());
                }
                channel.dialled = None;
                continue;
            }
            match serde_json::from_slice(&frame)? {
                Frame::Request(number, request) => {
                    let caller = Caller { peer: channel.peer, token, number };
                    self.events.push(Event::Request(caller, request));
                }
                Frame::Reply(number, reply) => {
                    channel.awaited.remove(&number).map(|caller| caller.send(reply));
                }
            }
        }
        Ok(())
    }

    fn close(&mut self, token: Token, error: &io::Error) {
        let Some(Channel { peer: Some(peer), role, dialled, .. }) = self.channels.remove(&token)
        else {
            return;
        };
        if dialled.is_some() {
            self.on_failed_dial(peer, role, error);
        } else if role != Role::Calls && error.kind() == ErrorKind::UnexpectedEof {
            self.dial(peer, Role::Confirmation);
        }
    }

    fn on_failed_dial(&mut self, peer: Incarnation, role: Role, error: &io::Error) {
        // With another secret, it is some later job that has the port now.
        let is_refused = error.kind() == ErrorKind::ConnectionRefused || is_other_secret(error);
        if is_refused {
            self.refusals.entry(peer).or_insert_with(Instant::now);
        } else {
            self.refusals.remove(&peer);
        }
        // No firewall lies between two processes of one host.
        let [ours, theirs] = [self.own, peer].map(|it| self.addresses.get(&it).map(|it| &it.host));
        if role == Role::Confirmation || is_refused && ours == theirs {
            self.events.push(Event::Death(peer));
        }
    }
}
