//! Rank 0's end. It admits one process for each rank, and then stops listening.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bluefog_membership::Rank;
use bluefog_tcp::{Connection, Listener, Poller, Secret, Tls, Token, bind, version};

use crate::protocol::{Address, Hello, MAX_ENTRY, Member, Reply, encoded, host};
use crate::provider::{Error, Rendezvous, WARNING, in_words};

/// How often the clients hear who is missing.
const NEWS: Duration = Duration::from_millis(250);

/// Rank 0's connections to all others.
pub struct Server {
    member: Member,
    address: Address,
    poller: Poller,
    listener: Option<Listener>,
    clients: BTreeMap<Rank, Connection>,
    /// At which the ranks of other hosts have reached it.
    ip: IpAddr,
}

impl Server {
    /// Starts to listen. With port 0 the system chooses one.
    pub fn bind(mut address: Address, member: Member) -> io::Result<Self> {
        let (socket, poller) = (bind(&address.socket_address()?)?, Poller::new()?);
        let ip = match &mut address {
            Address::Local(_, loopback) => *loopback,
            Address::Tcp(address) => {
                *address = socket.local_addr()?.as_socket().unwrap_or(*address);
                address.ip()
            }
        };
        let listener = Some(Listener::new(socket, Tls::new(&member.secret), &poller)?);
        Ok(Self { member, address, poller, listener, clients: BTreeMap::new(), ip })
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    fn missing(&self) -> String {
        in_words((1..self.member.size).filter(|rank| !self.clients.contains_key(rank)))
    }

    fn tell_all(&mut self, reply: &Reply) {
        let frame = encoded(reply);
        self.clients.values_mut().for_each(|client| client.send(&frame, &[]));
    }

    /// Waits until all ranks have come. One that leaves before that may come again.
    pub fn admit_all(&mut self) -> Result<(), Error> {
        let (mut next_news, mut next_warning) = (Instant::now(), Instant::now() + WARNING);
        while self.clients.len() + 1 < self.member.size {
            let mut ready = Vec::new();
            let is_late = self.member.wait(&self.poller, |token| ready.push(token as Rank))?;
            for rank in ready {
                if self.receive(rank).is_err() {
                    self.clients.remove(&rank);
                }
            }
            let (now, listener) = (Instant::now(), self.listener.as_mut().expect("it listens"));
            let arrivals = listener.poll(now);
            if let Some(error) = listener.failure.take().filter(|_| !listener.has_pending()) {
                let (size, hint) = (self.member.size, "raise `ulimit -n`");
                return Err(
                    self.fail(format!("rank 0 cannot accept {size} ranks: {error}; {hint}"))
                );
            }
            arrivals.into_iter().for_each(|(connection, frame)| self.admit(connection, &frame));
            if is_late && self.clients.len() + 1 < self.member.size {
                return Err(self.give_up(self.missing()));
            }
            if now >= next_news {
                next_news = now + NEWS;
                self.tell_all(&Reply::Waiting(self.missing()));
            }
            if now >= next_warning {
                next_warning = now + WARNING;
                tracing::warn!("rank 0 is still waiting for {} to call init", self.missing());
            }
        }
        // First, so that a program may use the port as soon as any rank has started.
        self.listener = None;
        let mut ips = self.clients.values().filter_map(|client| self.address.ip_of(client).ok());
        let fallback = ips.clone().next().unwrap_or(self.ip);
        self.ip = ips.find(|ip| !ip.is_loopback()).unwrap_or(fallback);
        self.tell_all(&Reply::Started(self.ip));
        Ok(())
    }

    fn admit(&mut self, mut connection: Connection, frame: &[u8]) {
        let rank = self.check(&connection, frame).and_then(|rank| {
            let admitted = connection.admit(rank as Token, MAX_ENTRY);
            admitted.map(|()| rank).map_err(|error| error.to_string())
        });
        match rank {
            Ok(rank) => {
                self.clients.insert(rank, connection);
                let news = encoded(&Reply::Waiting(self.missing()));
                self.clients.entry(rank).and_modify(|client| client.send(&news, &[]));
            }
            Err(reason) => {
                tracing::warn!("rank 0 has refused a process: {reason}");
                connection.send(&encoded(&Reply::Refused(reason)), &[]);
            }
        }
    }

    /// The rank of a process that has sent this first frame, or why it cannot have one.
    fn check(&self, connection: &Connection, frame: &[u8]) -> Result<Rank, String> {
        let hello = postcard::from_bytes(frame).map_err(|_| "its greeting is unreadable")?;
        let (Hello { version: theirs, rank, size, job }, ours) = (hello, self.member.size);
        Err(if self.address.is_another_user(connection) {
            "the job belongs to another user".into()
        } else if theirs != version() {
            format!("rank {rank} runs bluefog {theirs:?}, but rank 0 runs {:?}", version())
        } else if job != self.member.job {
            format!("rank {rank} is of the job {job:?}, but rank 0 of {:?}", self.member.job)
        } else if size != ours {
            format!("the job's size is {size} on rank {rank}, but {ours} on rank 0")
        } else if rank >= size {
            format!("there is no rank {rank} in a job of {size}")
        } else if rank == 0 || self.clients.contains_key(&rank) {
            format!("another process is rank {rank} already")
        } else {
            return Ok(rank);
        })
    }

    fn receive(&mut self, rank: Rank) -> io::Result<Option<Vec<u8>>> {
        let Some(client) = self.clients.get_mut(&rank) else { return Ok(None) };
        client.on_ready();
        client.receive()
    }

    fn fail(&mut self, reason: String) -> Error {
        self.tell_all(&Reply::Refused(reason.clone()));
        Error::Refused(reason)
    }

    fn give_up(&mut self, ranks: String) -> Error {
        self.tell_all(&Reply::Missing(ranks.clone()));
        Error::Missing(ranks)
    }
}

impl Rendezvous for Server {
    fn rank(&self) -> Rank {
        0
    }

    fn host(&self) -> String {
        host()
    }

    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
        let (mut entries, size) = (BTreeMap::from([(0, bytes)]), self.member.size);
        while entries.len() < size {
            let mut ready = Vec::new();
            let is_late = self.member.wait(&self.poller, |token| ready.push(token as Rank))?;
            for rank in ready {
                match self.receive(rank) {
                    Ok(entry) => entries.extend(entry.map(|entry| (rank, entry))),
                    Err(error) => return Err(self.fail(format!("rank {rank} has left ({error})"))),
                }
            }
            if is_late && entries.len() < size {
                let silent = in_words((1..size).filter(|rank| !entries.contains_key(rank)));
                return Err(self.give_up(format!("an answer from {silent}")));
            }
        }
        let all: Vec<_> = entries.into_values().collect();
        self.tell_all(&Reply::Gathered(all.clone()));
        // This may be the last call, after which nothing would send the rest.
        while self.clients.values().any(Connection::is_blocked) {
            let is_late = self.member.wait(&self.poller, drop)?;
            for (rank, client) in self.clients.iter_mut().filter(|it| it.1.is_blocked()) {
                client.on_ready();
                if is_late || client.is_blocked() && client.receive().is_err() {
                    return Err(Error::Refused(format!("rank {rank} has stopped listening")));
                }
            }
        }
        Ok(all)
    }

    fn local_address(&self) -> io::Result<IpAddr> {
        Ok(self.ip)
    }

    fn secret(&self) -> Secret {
        self.member.secret
    }
}
