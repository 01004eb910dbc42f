//! The rendezvous of a job that `bfrun` has started without MPI. bfrun gathers the ranks' entries,
//! over their control connections.

use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{env, io};

use bluefog_control::Meeting;
use bluefog_control::meeting::{Reply, Request};
use bluefog_membership::Rank;
use bluefog_tcp::Secret;

use crate::provider::{Error, Interrupted, Rendezvous, TICK, WARNING, in_words};

/// How long bfrun gets to say who is missing, once the deadline has passed.
const ANSWER: Duration = Duration::from_secs(2);

struct AtBfrun {
    meeting: Meeting,
    deadline: Option<Instant>,
    is_interrupted: Option<Interrupted>,
}

/// The rendezvous that this process's launcher offers, if any. Its `allgather` waits for the other
/// ranks until `timeout` from now.
pub fn at_launcher(
    timeout: Option<Duration>,
    is_interrupted: Option<Interrupted>,
) -> Result<Option<Box<dyn Rendezvous + Send>>, Error> {
    // Only `bfrun --mpi` leaves this in a rank's environment.
    if env::var_os("PMIX_RANK").is_some() {
        return Ok(None);
    }
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let meeting = Meeting::open().map_err(unreachable)?;
    Ok(meeting.map(|meeting| Box::new(AtBfrun { meeting, deadline, is_interrupted }) as _))
}

fn unreachable(error: io::Error) -> Error {
    Error::Refused(format!("cannot reach bfrun: {error}"))
}

impl Rendezvous for AtBfrun {
    fn rank(&self) -> Rank {
        self.meeting.rank
    }

    fn host(&self) -> String {
        self.meeting.place.host.to_string()
    }

    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
        self.meeting.send(&Request::Gather(bytes)).map_err(unreachable)?;
        let (rank, deadline) = (self.rank(), self.deadline);
        let is_late_by = |time| deadline.is_some_and(|it| Instant::now() >= it + time);
        let mut next_question = Instant::now() + WARNING;
        loop {
            match self.meeting.receive(TICK).map_err(unreachable)? {
                Some(Reply::Gathered(all)) => return Ok(all),
                Some(Reply::Missing(ranks)) if is_late_by(Duration::ZERO) => {
                    return Err(Error::Missing(in_words(ranks.into_iter())));
                }
                // Only the lowest rank that waits says so.
                Some(Reply::Missing(ranks)) if (0..rank).all(|it| ranks.contains(&it)) => {
                    let ranks = in_words(ranks.into_iter());
                    tracing::warn!("rank {rank} is still waiting for {ranks} to call init");
                }
                _ if self.is_interrupted.as_mut().is_some_and(|it| it()) => {
                    return Err(Error::Interrupted);
                }
                _ if is_late_by(ANSWER) => {
                    return Err(Error::Missing("an answer from bfrun".into()));
                }
                _ if is_late_by(Duration::ZERO) || Instant::now() >= next_question => {
                    next_question = Instant::now() + WARNING;
                    self.meeting.send(&Request::WhoIsMissing).map_err(unreachable)?;
                }
                _ => {}
            }
        }
    }

    fn local_address(&self) -> io::Result<IpAddr> {
        Ok(self.meeting.place.address)
    }

    /// None is needed, since nobody can listen to a control connection.
    fn secret(&self) -> Secret {
        Secret::from_text(b"")
    }
}
