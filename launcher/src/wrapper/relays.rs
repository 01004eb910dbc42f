//! Copies a rank's input from bfrun, and its output to bfrun.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::process::Stdio;
use std::thread::{self, JoinHandle};

use bluefog_control::{Client, Purpose, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// bfrun's stdin.
pub fn input(client: &Client) -> io::Result<Stdio> {
    let connection = client.connect(Purpose::Input, None)?;
    let (reader, writer) = io::pipe()?;
    thread::spawn(move || copy_while(&connection, &writer, || true));
    Ok(reader.into())
}

/// Copies a rank's stdout and stderr to bfrun. The rank gets pipes rather than the sockets
/// themselves, because `/dev/stdout` cannot be opened on a socket.
pub struct Relays {
    threads: Vec<JoinHandle<()>>,
    running: PipeWriter,
}

impl Relays {
    /// With `outlives_bfrun`, the output goes to a file in the working directory once bfrun is lost.
    pub fn connect(client: &Client, outlives_bfrun: bool) -> io::Result<(Self, [PipeWriter; 2])> {
        let (stopped, running) = io::pipe()?;
        let mut threads = Vec::new();
        let mut relay = |stream| -> io::Result<PipeWriter> {
            let connection = client.connect(Purpose::Output(stream), None)?;
            let (reader, writer) = io::pipe()?;
            let stopped = stopped.try_clone()?;
            let job = client.name.get(.."bfrun-12345678".len()).unwrap_or_default();
            let path = format!("{job}-rank{}.{stream:?}", client.number).to_lowercase();
            threads.push(thread::spawn(move || {
                let has_more = || has_more(&reader, &stopped);
                if let Some(unsent) =
                    copy_while(&reader, &connection, has_more).filter(|_| outlives_bfrun)
                {
                    // The rank must go on even if its output has nowhere to go.
                    let file = File::options().create(true).append(true).open(path);
                    let _ = file.and_then(|mut file| {
                        file.write_all(&unsent).map(|()| copy_while(&reader, file, has_more))
                    });
                    copy_while(&reader, io::sink(), has_more);
                }
                drop(reader);
                // The other end closes once all has arrived, through a tunnel too.
                let _ = connection.shutdown(Shutdown::Write).and((&connection).read(&mut [0]));
            }));
            Ok(writer)
        };
        let pipes = [relay(Stream::Stdout)?, relay(Stream::Stderr)?];
        Ok((Self { threads, running }, pipes))
    }

    /// Copies what is left, without waiting for an outsider that holds a pipe open.
    pub fn finish(self) {
        drop(self.running);
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

fn has_more(pipe: &PipeReader, stopped: &PipeReader) -> bool {
    let mut watched = [pipe, stopped].map(|fd| PollFd::new(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut watched, None)).is_ok() && !watched[0].revents().is_empty()
}

/// Copies until either end closes or `ready` declines. If `to` fails, gives what it did not take.
fn copy_while(
    mut from: impl Read,
    mut to: impl Write,
    ready: impl Fn() -> bool,
) -> Option<Vec<u8>> {
    let mut buffer = vec![0; 1 << 16];
    while ready()
        && let Ok(length @ 1..) = from.read(&mut buffer)
    {
        if to.write_all(&buffer[..length]).is_err() {
            return Some(buffer[..length].into());
        }
    }
    None
}
