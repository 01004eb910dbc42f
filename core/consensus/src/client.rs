//! A connection to a job from a process that is not in it. Its calls block.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use bluefog_membership::{Address, Incarnation};
use bluefog_tcp::{Connection, Poller, Secret, Tls, is_other_secret, version};
use serde::de::DeserializeOwned;

use crate::messages::{
    Answer, Frame, Hello, MAX_FRAME, Refusal, Request, Status, Welcome, encoded,
};
use crate::network::REPLY;

/// How long a rank gets to accept. It may be frozen, and another may then be tried.
const ANSWER: Duration = Duration::from_secs(3);

/// Why a job has not answered.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// No rank has answered there. A later attempt can succeed.
    #[error("{0}")]
    Unreachable(io::Error),
    /// The two ends have not proved the same secret.
    #[error("the job has another secret; set BLUEFOG_SECRET to the job's")]
    OtherSecret,
    /// The job runs this other version.
    #[error("the job runs bluefog {0}, but this is {ours}", ours = version())]
    OtherVersion(String),
}

impl From<io::Error> for ClientError {
    fn from(error: io::Error) -> Self {
        if is_other_secret(&error) { Self::OtherSecret } else { Self::Unreachable(error) }
    }
}

/// A connection to one of a job's processes.
pub struct Client {
    connection: Connection,
    poller: Poller,
    dialled: IpAddr,
}

impl Client {
    /// Connects to the first of `addresses` that answers. It tries them all at once, and
    /// fails with `ConnectionRefused` only if all of them refuse.
    pub fn connect(addresses: &[SocketAddr], secret: &Secret) -> Result<Self, ClientError> {
        let (poller, tls, deadline) = (Poller::new()?, Tls::new(secret), Instant::now() + ANSWER);
        let hello = encoded(&Hello { version: version(), ends: None, is_lifeline: false });
        let (mut dialling, mut failures) = (Vec::new(), Vec::new());
        let mut note = |error: ClientError| failures.push(error);
        for address in addresses {
            match Connection::dial(&(*address).into(), &tls, &poller, 0) {
                Ok(connection) => dialling.push((connection, address.ip().to_canonical())),
                Err(error) => note(error.into()),
            }
        }
        dialling.iter_mut().for_each(|(connection, _)| connection.send(&[], &hello));
        while !dialling.is_empty() && Instant::now() < deadline {
            poller.wait(deadline - Instant::now(), drop);
            for (mut connection, dialled) in std::mem::take(&mut dialling) {
                match receive(&mut connection) {
                    Ok(None) => dialling.push((connection, dialled)),
                    Ok(Some(Answer::OtherVersion(theirs))) => {
                        note(ClientError::OtherVersion(theirs))
                    }
                    Ok(Some(_)) => {
                        connection.admit(0, MAX_FRAME)?;
                        return Ok(Self { connection, poller, dialled });
                    }
                    Err(error) => note(error.into()),
                }
            }
        }
        failures.extend(dialling.iter().map(|_| io::Error::from(ErrorKind::TimedOut).into()));
        let weight = |error: &ClientError| match error {
            ClientError::Unreachable(it) => u8::from(it.kind() != ErrorKind::ConnectionRefused),
            _ => 2,
        };
        let no_address = || io::Error::from(ErrorKind::AddrNotAvailable).into();
        Err(failures.into_iter().max_by_key(weight).unwrap_or_else(no_address))
    }

    /// This host's address on the network by which it has reached the job.
    pub fn local_address(&self) -> io::Result<IpAddr> {
        let address = self.connection.socket().local_addr()?.as_socket();
        Ok(address.ok_or(ErrorKind::NotConnected)?.ip().to_canonical())
    }

    /// The job's members and their steps.
    pub fn status(&mut self) -> Result<Status, ClientError> {
        self.call(Request::Status)
    }

    /// Asks for a rank, for a process that listens at `address`. It may be asked again.
    pub fn join(
        &mut self,
        incarnation: Incarnation,
        address: Address,
    ) -> Result<Result<Welcome, Refusal>, ClientError> {
        self.call(Request::Join { incarnation, address, dialled: self.dialled })
    }

    fn call<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, ClientError> {
        self.connection.send(&[], &encoded(&Frame::Request(0, request.into())));
        let deadline = Instant::now() + 3 * REPLY;
        while Instant::now() < deadline {
            self.poller.wait(deadline - Instant::now(), drop);
            if let Some(Frame::Reply(_, reply)) = receive(&mut self.connection)? {
                return Ok(serde_json::from_value(reply).map_err(io::Error::from)?);
            }
        }
        Err(io::Error::from(ErrorKind::TimedOut).into())
    }
}

fn receive<T: DeserializeOwned>(connection: &mut Connection) -> io::Result<Option<T>> {
    connection.on_ready();
    Ok(connection.receive()?.map(|frame| serde_json::from_slice(&frame)).transpose()?)
}
