//! The rank wrapper: the process that mpirun starts for each rank. It runs the user's command,
//! relays its input and output, and reports its exit to bfrun.
//!
//! A wrapper stays until bfrun releases it, even after its rank has ended. So mpirun never sees a
//! rank fail, and bfrun alone decides when and how the other ranks stop.

mod signals;

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use bluefog_control::{Client, Connection, Purpose, Stream, frame};
use crossbeam_channel::{Receiver, select};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use self::signals::RankProcess;
use crate::agent::passthrough;
use crate::diagnosis::{Context, Failure, SystemError};
use crate::options::UsageError;
use crate::process::{self, Exit, ProcessTree};
use crate::protocol::{Order, Report, WRAPPER_MODE};
use crate::timeouts::Timeouts;
use crate::variables::Environment;

/// Returns the code that mpirun is to see: the rank's, once released, and otherwise 1.
pub fn run() -> Result<u8, Failure> {
    let client = Client::of_rank().ok_or(UsageError::internal(WRAPPER_MODE))?;
    let control = client.connect(Purpose::Wrapper, None).context("reach bfrun")?;
    let orders = frame::subscribe(control.try_clone().context("read bfrun's orders")?);
    let Some(Order::Start(command)) = orders.iter().find(|it| matches!(it, Order::Start(_))) else {
        return Ok(1);
    };
    let signals = process::watch_signals(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let wrapper = Wrapper { control, orders, signals, tree: ProcessTree::adopt()? };
    Ok(wrapper.run_rank(&client, &command)?.map_or(1, Exit::code))
}

struct Wrapper {
    control: Connection,
    orders: Receiver<Order>,
    signals: Receiver<i32>,
    tree: ProcessTree,
}

impl Wrapper {
    fn run_rank(&self, client: &Client, words: &[OsString]) -> Result<Option<Exit>, SystemError> {
        let (relays, [stdout, stderr]) =
            Relays::connect(client).context("relay the rank's output")?;
        let stdin = input(client).context("relay the rank's input")?;
        let environment = passthrough::unpack(&Environment::current());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear().envs(&environment.0);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        let child = process::die_with_parent(process::new_session(&mut command)).spawn();
        drop(command); // It holds the rank's ends of the pipes.
        let exit = match child {
            Ok(child) => self.watch(Pid::from_child(&child)),
            Err(error) => {
                let errno = Errno::from_io_error(&error).unwrap_or(Errno::INVAL);
                self.report(Report::NotStarted(errno.raw_os_error()));
                Some(Exit::Code(1))
            }
        };
        self.tree.terminate(None, Timeouts::new(&environment).leftovers);
        relays.finish();
        self.report(Report::CleanedUp);
        Ok(exit.filter(|_| self.await_release()))
    }

    /// Obeys orders until the rank ends. `None` means that bfrun is gone or mpirun is aborting.
    fn watch(&self, command: Pid) -> Option<Exit> {
        let (mut rank, mut exit) = (RankProcess::new(&self.tree, command), None);
        loop {
            select! {
                recv(self.orders) -> order => match order.ok()? {
                    Order::Attached(pid) => rank.attach(pid),
                    Order::Signal(number) => if let Some(signal) = Signal::from_named_raw(number) {
                        rank.signal(signal);
                    },
                    Order::Kill => self.tree.signal_all(Signal::KILL),
                    Order::Start(_) | Order::Release => {}
                },
                recv(self.signals) -> signal => if signal != Ok(SIGCHLD) {
                    self.report(Report::Aborted);
                    return None;
                },
            }
            exit = self.tree.exit_of(command).or(exit);
            if let Some(exit) = exit.filter(|_| !rank.is_stopping()) {
                self.report(Report::Ended(exit));
                return Some(exit);
            }
        }
    }

    fn await_release(&self) -> bool {
        loop {
            select! {
                recv(self.orders) -> order => if let Ok(Order::Release) | Err(_) = order {
                    return order.is_ok();
                },
                recv(self.signals) -> signal => if signal != Ok(SIGCHLD) {
                    return false;
                },
            }
        }
    }

    fn report(&self, report: Report) {
        let _ = frame::send(&self.control, &report); // If bfrun is gone, `orders` says so.
    }
}

/// bfrun's stdin for rank 0, and nothing for the others.
fn input(client: &Client) -> io::Result<Stdio> {
    if client.rank != 0 {
        return Ok(Stdio::null());
    }
    let connection = client.connect(Purpose::Input, None)?;
    let (reader, writer) = io::pipe()?;
    thread::spawn(move || copy_while(&connection, &writer, || true));
    Ok(reader.into())
}

/// Copies a rank's stdout and stderr to bfrun. The rank gets pipes rather than the sockets
/// themselves, because `/dev/stdout` cannot be opened on a socket.
struct Relays {
    threads: Vec<JoinHandle<()>>,
    running: PipeWriter,
}

impl Relays {
    fn connect(client: &Client) -> io::Result<(Self, [PipeWriter; 2])> {
        let (stopped, running) = io::pipe()?;
        let mut threads = Vec::new();
        let mut relay = |stream| -> io::Result<PipeWriter> {
            let connection = client.connect(Purpose::Output(stream), None)?;
            let (reader, writer) = io::pipe()?;
            let stopped = stopped.try_clone()?;
            threads.push(thread::spawn(move || {
                copy_while(&reader, &connection, || has_more(&reader, &stopped));
            }));
            Ok(writer)
        };
        let pipes = [relay(Stream::Stdout)?, relay(Stream::Stderr)?];
        Ok((Self { threads, running }, pipes))
    }

    /// Copies what is left, without waiting for an outsider that holds a pipe open.
    fn finish(self) {
        drop(self.running);
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

fn has_more(pipe: &PipeReader, stopped: &PipeReader) -> bool {
    let mut watched = [pipe, stopped].map(|fd| PollFd::new(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut watched, None)).is_ok() && !watched[0].revents().is_empty()
}

/// Copies until either end closes or `ready` declines.
fn copy_while(mut from: impl Read, mut to: impl Write, ready: impl Fn() -> bool) {
    let mut buffer = vec![0; 1 << 16];
    while ready()
        && let Ok(length @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..length]).is_ok()
    {}
}
