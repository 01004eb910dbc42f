//! The end of every rank but 0.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bluefog_membership::Rank;
use bluefog_tcp::{Connection, Poller, Secret, Tls, is_other_secret, version};

use crate::protocol::{Address, Hello, MAX_ENTRY, Member, Reply, encoded, host};
use crate::provider::{Error, Rendezvous};

/// Something that takes longer to answer a greeting is not the server.
const ANSWER: Duration = Duration::from_secs(20);

/// A rank's connection to rank 0.
pub struct Client {
    member: Member,
    poller: Poller,
    connection: Connection,
    /// The ranks that the server has last said it waits for. `None` until it has answered.
    awaited: Option<String>,
    address: IpAddr,
}

impl Client {
    /// Makes one attempt to reach the server, and if that succeeds, waits for all other ranks.
    pub fn join(address: &Address, member: Member) -> Result<Self, Error> {
        let (poller, tls) = (Poller::new()?, Tls::new(&member.secret));
        let connection = Connection::dial(&address.socket_address()?, &tls, &poller, 0);
        let mut connection = connection.map_err(Error::Unreachable)?;
        if address.is_another_user(&connection) {
            return Err(Error::Refused("a process of another user listens for this job".into()));
        }
        let hello = Hello {
            version: version(),
            rank: member.rank,
            size: member.size,
            job: member.job.clone(),
        };
        connection.send(&encoded(&hello), &[]);
        let unknown = IpAddr::from([0; 4]);
        let mut client = Self { member, poller, connection, awaited: None, address: unknown };
        let Reply::Started(servers) = client.receive()? else { return Err(unexpected()) };
        client.connection.admit(0, (client.member.size + 3) * (MAX_ENTRY + 8))?;
        // On the server's own host, its name may stand for loopback.
        let own = address.ip_of(&client.connection)?;
        client.address = if own.is_loopback() { servers } else { own };
        Ok(client)
    }

    fn receive(&mut self) -> Result<Reply, Error> {
        let start = Instant::now();
        loop {
            self.connection.on_ready();
            while let Some(frame) = self.connection.receive().map_err(cause_of)? {
                match postcard::from_bytes(&frame).map_err(|_| unexpected())? {
                    Reply::Refused(reason) => return Err(Error::Refused(reason)),
                    Reply::Missing(ranks) => return Err(Error::Missing(ranks)),
                    Reply::Waiting(ranks) => self.awaited = Some(ranks),
                    reply => return Ok(reply),
                }
            }
            match (self.member.wait(&self.poller, drop)?, &self.awaited) {
                (true, Some(ranks)) => return Err(Error::Missing(ranks.clone())),
                (is_late, None) if is_late || start.elapsed() > ANSWER => {
                    return Err(Error::Unreachable(ErrorKind::TimedOut.into()));
                }
                _ => {}
            }
        }
    }
}

fn unexpected() -> Error {
    Error::Refused("rank 0 runs another version of bluefog".into())
}

fn cause_of(error: io::Error) -> Error {
    match is_other_secret(&error) {
        true => Error::Refused(
            "rank 0 has another secret; give all ranks the same BLUEFOG_SECRET, or none".into(),
        ),
        false => Error::Unreachable(error),
    }
}

impl Rendezvous for Client {
    fn rank(&self) -> Rank {
        self.member.rank
    }

    fn host(&self) -> String {
        host()
    }

    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
        self.connection.send(&bytes, &[]);
        self.awaited = Some("an answer from rank 0".into());
        match self.receive() {
            Ok(Reply::Gathered(all)) if all.len() == self.member.size => Ok(all),
            Ok(_) => Err(unexpected()),
            Err(Error::Unreachable(error)) => {
                Err(Error::Refused(format!("rank 0 has left ({error})")))
            }
            Err(error) => Err(error),
        }
    }

    fn local_address(&self) -> io::Result<IpAddr> {
        Ok(self.address)
    }

    fn secret(&self) -> Secret {
        self.member.secret
    }
}
