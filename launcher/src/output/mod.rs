//! The thread that writes the job's output to bfrun's stdout and stderr.

mod lines;
mod tee;

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use bluefog_control::{Rank, Stream};
use crossbeam_channel::{Receiver, Sender, at, bounded, never, select};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::{Errno, retry_on_intr, write};
use signal_hook::consts::SIGPIPE;

use crate::diagnosis::{Diagnose, Diagnosis};
use crate::process::Exit;
use lines::Lines;
pub use lines::Source;
pub use tee::{Label, Tee};

/// Chunks in flight. Beyond that a slow reader holds the ranks back instead of filling memory.
const QUEUE: usize = 64;
const CHUNK: usize = 1 << 16;

/// bfrun cannot write to its stdout or stderr.
#[derive(Debug)]
pub struct OutputError(io::Error);

impl Diagnose for OutputError {
    fn diagnose(&self) -> Diagnosis {
        let is_silent = self.0.kind() == io::ErrorKind::BrokenPipe; // `bfrun ... | head` is fine.
        let code = if is_silent { Exit::Signal(SIGPIPE).code() } else { 1 };
        let error = Diagnosis::new("cannot write the ranks' output").cause(&self.0);
        Diagnosis { is_silent, ..error.exit_code(code) }
    }
}

enum Message {
    Open,
    Write(Source, Vec<u8>),
    Close(Source),
    EchoNewline,
    Finish { end_line: bool },
}

/// A handle on the thread. Any call but `notice` and `mute_mpirun` may block while bfrun's output
/// is not being read.
#[derive(Clone)]
pub struct Printer {
    sender: Sender<Message>,
    is_mpirun_muted: Arc<AtomicBool>,
}

impl Printer {
    /// The receiver gets the errors from writing, and disconnects when the printer has finished.
    /// `reader` is the rank that has bfrun's input.
    pub fn start(reader: Rank) -> (Self, Receiver<OutputError>) {
        let (sender, messages) = bounded(QUEUE);
        let (failed, errors) = bounded(2); // At most one from each destination.
        thread::spawn(move || print(&messages, &failed, reader));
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
    pub fn notice(&self, notice: &str) {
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

    /// Finishes once all attached readers have ended. `end_line` ends any open line on stderr.
    pub fn finish(&self, end_line: bool) {
        self.send(Message::Finish { end_line });
    }

    fn send(&self, message: Message) {
        let _ = self.sender.send(message); // After finishing there is nobody to tell.
    }
}

// These three print bfrun's own text, while no job runs.
pub fn print_text(text: impl AsRef<[u8]>) -> Result<(), OutputError> {
    write_all(io::stdout().as_fd(), text.as_ref()).map_err(OutputError)
}

pub fn print_error_text(text: impl AsRef<[u8]>) -> Result<(), OutputError> {
    write_all(io::stderr().as_fd(), text.as_ref()).map_err(OutputError)
}

pub fn print_notice(notice: &str) -> Result<(), OutputError> {
    print_error_text(format!("notice: {notice}\n"))
}

struct Destination<'a> {
    fd: BorrowedFd<'a>,
    lines: Lines,
    has_failed: bool,
}

fn print(messages: &Receiver<Message>, failed: &Sender<OutputError>, reader: Rank) {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let mut fds = vec![stdout.as_fd(), stderr.as_fd()];
    // On a terminal, or after `2>&1`, a line on one stream could land in a line on the other.
    fds.dedup_by_key(|fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)));
    let last = fds.len() - 1;
    let index = |source: Source| (source.stream as usize).min(last);
    let destination = |fd| Destination { fd, lines: Lines::new(reader), has_failed: false };
    let mut destinations: Vec<_> = fds.into_iter().map(destination).collect();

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

impl Destination<'_> {
    /// After a failure it discards, so that the ranks do not block on their way out.
    fn flush(&mut self, failed: &Sender<OutputError>) {
        let bytes = self.lines.poll_output(Instant::now());
        if !self.has_failed
            && let Err(error) = write_all(self.fd, &bytes)
        {
            self.has_failed = true;
            let _ = failed.send(OutputError(error));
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
