//! What start-up needs of a rendezvous.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use bluefog_membership::Rank;
use bluefog_tcp::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How often a rank that waits asks whether it is [`Interrupted`].
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// How often the log hears who is missing.
pub(crate) const WARNING: Duration = Duration::from_secs(60);

/// As in "ranks 1, 4 and 7 more".
pub(crate) fn in_words(mut ranks: impl Iterator<Item = Rank>) -> String {
    let first: Vec<_> = ranks.by_ref().take(16).map(|rank| rank.to_string()).collect();
    let rest = Some(ranks.count()).filter(|&count| count > 0).map(|it| format!(" and {it} more"));
    let plural = if first.len() > 1 { "s" } else { "" };
    format!("rank{plural} {}{}", first.join(", "), rest.unwrap_or_default())
}

/// Why the ranks have not met.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Rank 0 did not answer, or went away. It may yet come, so a later attempt can succeed.
    #[error("{0}")]
    Unreachable(io::Error),
    /// This rank does not fit the job, or the job has failed to start.
    #[error("{0}")]
    Refused(String),
    /// The deadline has passed, and these ranks, in words, are missing.
    #[error("{0} never came")]
    Missing(String),
    /// The program wants to stop.
    #[error("the start was interrupted")]
    Interrupted,
    /// The system refused a resource.
    #[error(transparent)]
    System(#[from] io::Error),
}

/// Says whether to give up, as after Ctrl-C. A rank that waits asks it 20 times a second.
pub type Interrupted = Box<dyn FnMut() -> bool + Send>;

/// The ranks of a job that have all met. All of them must make the same calls of `allgather`.
pub trait Rendezvous {
    /// This process's number in the job.
    fn rank(&self) -> Rank;

    /// A name that the ranks of this host share, and no others.
    fn host(&self) -> String;

    /// Gives every rank the bytes of all, in order of rank.
    fn allgather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, Error>;

    /// This rank's address on the network by which the ranks reach one another.
    fn local_address(&self) -> io::Result<IpAddr>;

    /// What the ranks knew before they met, and nobody who only listens to `allgather` does.
    fn secret(&self) -> Secret;
}

/// [`Rendezvous::allgather`] for any value.
pub fn gather<T: Serialize + DeserializeOwned>(
    rendezvous: &mut dyn Rendezvous,
    value: &T,
) -> Result<Vec<T>, Error> {
    let all = rendezvous.allgather(postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    let values = all.iter().map(|bytes| postcard::from_bytes(bytes)).collect::<Result<_, _>>();
    values.map_err(|_| Error::Refused("the ranks run different versions of bluefog".into()))
}
