//! Which sockets are ready, by epoll.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

/// The number by which a poller reports a socket. Several may share one.
pub type Token = u64;

/// A set of sockets. Each is reported for as long as it is ready.
#[derive(Clone)]
pub struct Poller(Arc<OwnedFd>);

impl Poller {
    /// An empty one.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?.into()))
    }

    /// Closing the socket removes it again.
    pub fn add(&self, socket: impl AsFd, token: Token, on: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, socket, EventData::new_u64(token), on)?)
    }

    pub(crate) fn change(&self, socket: impl AsFd, token: Token, on: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.0, socket, EventData::new_u64(token), on)?)
    }

    /// Closing a socket would not do this while a forked child has a copy.
    pub(crate) fn remove(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.0, socket);
    }

    /// Waits for at most `limit`, or until a signal comes, and gives `ready` some ready sockets.
    pub fn wait(&self, limit: Duration, ready: impl FnMut(Token)) {
        let mut events = [MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, limit.try_into().ok().as_ref()) {
            events.iter().map(|event| event.data.u64()).for_each(ready);
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A thread that waits for a poller's sockets in place of a rank's threads. Those sleep on a futex,
/// which the ranks of their host wake, and nothing can wait for a futex and for sockets at once.
///
/// It acts once for each [`arm`](Self::arm), so a rank that polls by itself pays nothing for it.
pub struct Waker {
    sockets: Poller,
    outer: Poller,
    stop: Arc<OwnedFd>,
}

/// The tokens 0 and 1 are the flag that `arm` was given.
const STOP: Token = 2;

impl Waker {
    /// The thread ends when this is dropped.
    pub fn start(sockets: Poller, wake: impl Fn(bool) + Send + 'static) -> io::Result<Self> {
        let (outer, stop) = (Poller::new()?, Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?));
        outer.add(&sockets.0, 0, EventFlags::ONESHOT)?;
        outer.add(&stop, STOP, EventFlags::IN)?;
        // The thread keeps `stop` open, or its event could vanish before the thread has seen it.
        let (waiting, kept_open) = (outer.clone(), stop.clone());
        thread::Builder::new().name("bluefog-tcp".into()).spawn(move || {
            let mut is_stopped = false;
            while !is_stopped {
                waiting.wait(Duration::MAX, |token| match token {
                    STOP => is_stopped = true,
                    flag => wake(flag == 1),
                });
            }
            drop(kept_open);
        })?;
        Ok(Self { sockets, outer, stop })
    }

    /// Has the thread call `wake(flag)` as soon as a socket is ready.
    pub fn arm(&self, flag: bool) {
        // If this failed, the sleeper would only wake at its next tick.
        let _ =
            self.outer.change(&self.sockets.0, flag.into(), EventFlags::IN | EventFlags::ONESHOT);
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}
