//! The thread that writes the job's output to bfrun's stdout and stderr.

mod copies;
mod lines;

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, at, bounded, never, select};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::{Errno, retry_on_intr, write};

use crate::control::{Rank, Stream};
use crate::error::Error;
pub use copies::Copies;
use lines::Lines;

/// Chunks in flight. Beyond that a slow reader holds the ranks back instead of filling memory.
const QUEUE: usize = 64;
const CHUNK: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// `None` is mpirun, its daemons and their logins.
    pub rank: Option<Rank>,
    pub stream: Stream,
}

enum Message {
    Open,
    Write(Source, Vec<u8>),
    Close(Source),
    EchoNewline,
    Finish { end_line: bool },
}

/// A handle on the thread. Any call but `tell` and `mute_mpirun` may block while bfrun's output is not being read.
#[derive(Clone)]
pub struct Printer {
    sender: Sender<Message>,
    is_mpirun_muted: Arc<AtomicBool>,
}

impl Printer {
    /// The receiver gets the errors from writing, and disconnects when the printer has finished.
    pub fn start() -> (Self, Receiver<io::Error>) {
        let (sender, messages) = bounded(QUEUE);
        let (failed, errors) = bounded(2); // At most one from each destination.
        thread::spawn(move || print(&messages, &failed));
        let is_mpirun_muted = Arc::default();
        (Self { sender, is_mpirun_muted }, errors)
    }

    /// Prints what `filter` makes of all that `reader` gives, from a thread of its own.
    pub fn attach(
        &self,
        source: Source,
        mut reader: impl Read + Send + 'static,
        mut filter: impl FnMut(&[u8]) -> Vec<u8> + Send + 'static,
    ) {
        self.send(Message::Open);
        let printer = self.clone();
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                if source.rank.is_some() || !printer.is_mpirun_muted.load(Ordering::SeqCst) {
                    printer.send(Message::Write(source, filter(&buffer[..length])));
                }
            }
            printer.send(Message::Close(source));
        });
    }

    /// Prints a notice of bfrun's own between the ranks' lines. This never blocks.
    pub fn tell(&self, notice: &str) {
        // No rank has this number, so the line waits for theirs as any other would.
        let source = Source { rank: Some(Rank::MAX), stream: Stream::Stderr };
        let (printer, line) = (self.clone(), format!("notice: {notice}\n"));
        thread::spawn(move || printer.send(Message::Write(source, line.into_bytes())));
    }

    /// Drops what mpirun says from now on.
    pub fn mute_mpirun(&self) {
        self.is_mpirun_muted.store(true, Ordering::SeqCst);
    }

    /// The user ended a line of input at the terminal.
    pub fn echo_newline(&self) {
        self.send(Message::EchoNewline);
    }

    /// Finishes once all attached readers have ended. `end_line` makes room for a message on stderr.
    pub fn finish(&self, end_line: bool) {
        self.send(Message::Finish { end_line });
    }

    fn send(&self, message: Message) {
        let _ = self.sender.send(message); // After finishing there is nobody to tell.
    }
}

/// For bfrun's own text, when there is no job.
pub fn print_text(text: impl AsRef<[u8]>) -> Result<(), Error> {
    write_all(io::stdout().as_fd(), text.as_ref()).map_err(Error::Output)
}

/// A notice of bfrun's own, when there is no job.
pub fn tell(notice: &str) -> Result<(), Error> {
    write_all(io::stderr().as_fd(), format!("notice: {notice}\n").as_bytes()).map_err(Error::Output)
}

struct Destination<'a> {
    fd: BorrowedFd<'a>,
    lines: Lines,
    has_failed: bool,
}

fn print(messages: &Receiver<Message>, failed: &Sender<io::Error>) {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let mut fds = vec![stdout.as_fd(), stderr.as_fd()];
    // On a terminal, or after `2>&1`, a line on one stream could land in a line on the other.
    fds.dedup_by_key(|fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)));
    let last = fds.len() - 1;
    let index = |source: Source| (source.stream as usize).min(last);
    let mut destinations: Vec<_> = fds.into_iter().map(Destination::new).collect();

    let (mut open, mut finish) = (0, None);
    while open > 0 || finish.is_none() {
        let deadlines = destinations.iter().flat_map(|to| to.lines.poll_deadline());
        let message = select! {
            recv(messages) -> message => match message {
                Ok(message) => Some(message),
                Err(_) => return,
            },
            recv(deadlines.min().map_or(never(), at)) -> _ => None,
        };
        let now = Instant::now();
        match message {
            Some(Message::Open) => open += 1,
            Some(Message::Write(from, bytes)) => {
                destinations[index(from)].lines.write(now, from, &bytes);
            }
            Some(Message::Close(from)) => {
                destinations[index(from)].lines.close(now, from);
                open -= 1;
            }
            Some(Message::EchoNewline) => (destinations.iter_mut())
                .filter(|to| rustix::termios::isatty(to.fd))
                .for_each(|to| to.lines.echo_newline()),
            Some(Message::Finish { end_line }) => finish = Some(end_line),
            None => {}
        }
        destinations.iter_mut().for_each(|to| to.flush(failed));
    }
    if finish == Some(true) {
        destinations[last].lines.break_line();
        destinations[last].flush(failed);
    }
}

impl<'a> Destination<'a> {
    fn new(fd: BorrowedFd<'a>) -> Self {
        Self { fd, lines: Lines::default(), has_failed: false }
    }

    /// After a failure it discards, so that the ranks do not block on their way out.
    fn flush(&mut self, failed: &Sender<io::Error>) {
        let bytes = self.lines.poll_output(Instant::now());
        if !self.has_failed
            && let Err(error) = write_all(self.fd, &bytes)
        {
            self.has_failed = true;
            let _ = failed.send(error);
        }
    }
}

/// Unlike the standard library's, this copes with a descriptor that was left nonblocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| write(fd, bytes)) {
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None))?;
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
