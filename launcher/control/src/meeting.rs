//! How the ranks tell one another their addresses as they start: each gives bfrun an entry, and
//! gets all entries back.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde::{Deserialize, Serialize};

use crate::frame;
use crate::messages::{Purpose, Rank};
use crate::socket::{Client, Connection, receive_unbuffered};

/// Where a rank runs. This is bfrun's first message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The same number for all ranks of a host.
    pub host: usize,
    /// The host's address on the job's network.
    pub address: IpAddr,
}

/// From a rank.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Its entry. The reply comes once every rank has sent one.
    Gather(Vec<u8>),
    /// This gets a reply only if the rank is waiting for the other one.
    WhoIsMissing,
}

/// From bfrun.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// In order of rank.
    Gathered(Vec<Vec<u8>>),
    /// The ranks that have sent no entry.
    Missing(Vec<Rank>),
}

/// A rank's end. Dropping it withdraws the rank's entry.
pub struct Meeting {
    /// This process's number in the job.
    pub rank: Rank,
    /// Where it runs.
    pub place: Place,
    connection: Connection,
    replies: Receiver<Reply>,
}

impl Meeting {
    /// `None` in a process that bfrun did not start.
    pub fn open() -> io::Result<Option<Self>> {
        let Some(client) = Client::of_rank() else { return Ok(None) };
        let connection = client.connect(Purpose::Meeting, None)?;
        let place = receive_unbuffered(&connection)?;
        let replies = frame::subscribe(connection.try_clone()?);
        Ok(Some(Self { rank: client.number, place, connection, replies }))
    }

    /// Does not wait for the reply.
    pub fn send(&self, request: &Request) -> io::Result<()> {
        frame::send(&self.connection, request)
    }

    /// The next reply, if it comes within `limit`.
    pub fn receive(&self, limit: Duration) -> io::Result<Option<Reply>> {
        match self.replies.recv_timeout(limit) {
            Err(RecvTimeoutError::Disconnected) => Err(ErrorKind::UnexpectedEof.into()),
            reply => Ok(reply.ok()),
        }
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let _ = self.connection.shutdown(Shutdown::Both); // The thread that reads has a copy.
    }
}
