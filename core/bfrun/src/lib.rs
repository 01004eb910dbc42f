//! bfrun as a job's [`Supervisor`]: the library's end of its connection to the launcher.
//!
//! With it bfrun notices frozen ranks, names the rank that failed first, and goes on under `--min-np`.

use std::io;
use std::time::Duration;

use bluefog_control::{Call, Member, News, Notice, notify};
use bluefog_core::membership::{Change, State};
use bluefog_core::{Cause, Kind, OnLoss, Report, Supervisor, Survival};

pub use bluefog_control::Greeting;

struct Bfrun(Member);

/// Connects to bfrun and starts the heartbeats; `None` in a process that bfrun did not start.
/// bfrun evicts the rank if it is silent for `timeout`.
///
/// Call this before [`Job::join_with`](bluefog_core::Job::join_with), so that bfrun
/// can stop the job if another rank exits without joining.
pub fn attach(timeout: Option<Duration>) -> io::Result<Option<Box<dyn Supervisor>>> {
    Ok(attach_with_greeting(timeout)?.map(|(supervisor, _)| supervisor))
}

/// The same, for a program that can be a newcomer. The greeting says whether it is one.
pub fn attach_with_greeting(
    timeout: Option<Duration>,
) -> io::Result<Option<(Box<dyn Supervisor>, Greeting)>> {
    Ok(Member::attach(timeout)?.map(|member| {
        let greeting = member.greeting.clone();
        (Box::new(Bfrun(member)) as _, greeting)
    }))
}

/// Tells bfrun that this rank's program has failed, in case its exit then blocks. `has_followed`
/// says that a peer caused the failure.
pub fn announce_failure(has_followed: bool) {
    if !has_followed {
        notify(Notice::Recovered);
    }
    notify(Notice::Failing);
}

/// How bfrun counts a call. `None` for those that move no data between ranks.
fn classify(kind: Kind) -> Option<Call> {
    Some(match kind {
        Kind::Drain => Call::Drain,
        Kind::Barrier | Kind::WinFree => Call::Barrier,
        Kind::Allreduce { local: false, .. }
        | Kind::Allgather
        | Kind::Broadcast { .. }
        | Kind::WinCreate => Call::Collective,
        Kind::Copy | Kind::WinRead | Kind::WinUpdate => return None,
        _ => Call::Training,
    })
}

impl Supervisor for Bfrun {
    fn survival(&self) -> Option<Survival> {
        let Greeting { terms, secret, .. } = &self.0.greeting;
        Some(Survival { terms: (*terms)?, secret: secret.clone().into() })
    }

    fn watch(&self, on_loss: OnLoss) -> io::Result<()> {
        self.0.listen(move |loss| on_loss(loss.rank, loss.incarnation, &loss.reason))
    }

    fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.set_timeout(timeout);
    }

    fn report(&self, report: Report) {
        let Member { survives, calls, .. } = &self.0;
        match report {
            Report::Joined(rank, incarnation) => notify(Notice::Joined(rank, incarnation)),
            Report::Left => notify(Notice::Left),
            Report::Stopped => notify(Notice::Stopped),
            Report::Evicted => notify(Notice::Evicted),
            Report::Admission(view) => calls.note_admission(view),
            Report::Ready => notify(Notice::Ready),
            Report::Finished => notify(Notice::Finished),
            // If this rank now fails, bfrun should blame the peer.
            Report::Failure(Cause::PeerLost(peer)) => notify(Notice::LostPeer(peer)),
            Report::Failure(Cause::Stall(Some(peer))) => notify(Notice::Stalled(peer)),
            // Under `--min-np`, bfrun compares how far the ranks have come, to choose the exit code.
            Report::Call(kind) if *survives => {
                classify(kind).into_iter().for_each(|it| calls.count(it))
            }
            Report::Step if *survives => calls.count(Call::Training),
            Report::Exiting if *survives => calls.report(),
            _ => {}
        }
    }

    fn follow(&self, state: &State, change: Option<&Change>) {
        let members = state.members().map(|it| (it.rank, it.incarnation)).collect();
        let (view, contacts) = (state.view.number(), state.contacts());
        self.0.tell(News { view, members, contacts, change: change.cloned() });
    }
}
