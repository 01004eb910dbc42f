//! A rank's end of the control connection: it sends bfrun heartbeats and notices, and is told which
//! ranks are lost.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use crossbeam_channel::{RecvTimeoutError, Sender, unbounded};
use rustix::process::getpid;

use crate::frame;
use crate::messages::{Greeting, Heartbeat, Loss, News, Notice, Purpose, Update};
use crate::progress::{Call, Progress};
use crate::socket::{Client, Connection, receive_unbuffered};

/// The longest time between two heartbeats.
const INTERVAL: Duration = Duration::from_millis(500);

/// A rank's lasting connection to bfrun. A thread of its own sends the heartbeats, so they stop
/// only if the whole process does.
pub struct Member {
    /// Whether the job goes on after a loss.
    pub survives: bool,
    /// How the rank is to join its job.
    pub greeting: Greeting,
    /// A job that survives should count its calls here.
    pub calls: CallCounter,
    connection: Arc<Connection>,
    tasks: Sender<Task>,
}

/// For the thread that sends the heartbeats, so that no caller waits for bfrun.
enum Task {
    SetTimeout(Option<Duration>),
    Tell(News),
}

impl Member {
    /// Call this before waiting for the other ranks: if one exits without having done the same,
    /// bfrun stops the job. `None` in a process that bfrun did not start.
    ///
    /// bfrun evicts the rank if it is silent for `timeout`.
    pub fn attach(mut timeout: Option<Duration>) -> io::Result<Option<Self>> {
        let Some(client) = Client::of_rank() else { return Ok(None) };
        let pid = getpid().as_raw_pid();
        let connection = Arc::new(client.connect(Purpose::Member { pid }, None)?);
        let greeting: Greeting = receive_unbuffered(&connection)?;
        let ((tasks, given), shared) = (unbounded(), connection.clone());
        let calls = CallCounter::default();
        let counter = calls.clone();
        thread::Builder::new().name("bluefog-heartbeat".into()).spawn(move || {
            let heartbeat =
                |timeout| Update::Heartbeat(Heartbeat { timeout, progress: *counter.lock() });
            while frame::send(&*shared, &heartbeat(timeout)).is_ok() {
                let interval = timeout.map_or(INTERVAL, |limit| INTERVAL.min(limit / 8));
                match given.recv_timeout(interval) {
                    Ok(Task::SetTimeout(changed)) => timeout = changed,
                    Ok(Task::Tell(news)) => _ = frame::send(&*shared, &Update::News(news)),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => thread::sleep(INTERVAL),
                }
            }
        })?;
        Ok(Some(Self { survives: greeting.terms.is_some(), greeting, calls, connection, tasks }))
    }

    /// Changes the timeout.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let _ = self.tasks.send(Task::SetTimeout(timeout));
    }

    /// Passes on what the members have agreed on. It does not wait.
    pub fn tell(&self, news: News) {
        let _ = self.tasks.send(Task::Tell(news));
    }

    /// Has a thread pass on every loss since `attach`. All ranks hear of them in the same order.
    pub fn listen(&self, on_loss: impl Fn(Loss) + Send + 'static) -> io::Result<()> {
        let connection = self.connection.clone();
        let listening = move || frame::receive_all(&*connection).for_each(on_loss);
        thread::Builder::new().name("bluefog-losses".into()).spawn(listening).map(drop)
    }
}

/// Counts a rank's calls for its heartbeats. If no rank counts, bfrun takes every loss as survived.
#[derive(Clone, Default)]
pub struct CallCounter(Arc<Mutex<Option<Progress>>>);

impl CallCounter {
    /// Call this as each call starts.
    pub fn count(&self, call: Call) {
        let mut progress = self.lock();
        *progress = Some(progress.unwrap_or_default().after(call));
    }

    /// Call this when the view with this number has admitted newcomers.
    pub fn note_admission(&self, view: u64) {
        *self.lock() = Some(Progress::admitted(view));
    }

    /// Tells bfrun the exact count. Call this as the rank exits, with any status.
    pub fn report(&self) {
        let progress = self.lock().unwrap_or_default();
        notify(Notice::Progress(progress));
    }

    fn lock(&self) -> MutexGuard<'_, Option<Progress>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Tells bfrun, and returns once it has taken note, so the notice counts before the rank's exit.
///
/// Does nothing in a process that bfrun did not start. If bfrun does not answer, it gives up after
/// half a second, except on the notices that decide the job's exit code.
///
/// ```
/// use bluefog_control::{Notice, notify};
///
/// notify(Notice::LostPeer(3));
/// ```
pub fn notify(notice: Notice) {
    if let Some(client) = Client::of_rank() {
        let is_decisive =
            matches!(notice, Notice::Finished | Notice::Progress(_) | Notice::Joined(..));
        let timeout = (!is_decisive).then_some(Duration::from_millis(500));
        let _ = client.connect(Purpose::Notice(notice), timeout);
    }
}
