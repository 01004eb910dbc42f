//! The process that mpirun starts for each rank. It runs the user's command for bfrun.
//!
//! A keeper stays until bfrun releases it, even after its rank has ended. So mpirun never sees a
//! rank fail, and bfrun alone decides when and how the other ranks stop.

mod signals;

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, select};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use self::signals::RankProcess;
use crate::control::{Client, Connection, Order, Program, Purpose, Report, Stream, frame};
use crate::error::{Context, Error, Result};
use crate::guard::handover;
use crate::process::{self, Exit, Family};
use crate::variables::Environment;

/// The argument that makes the executable a keeper.
pub const MODE: &str = "__keeper";

/// Returns the code that mpirun is to see: the rank's, once released, and otherwise 1.
pub fn run() -> Result<u8> {
    let client = Client::of_rank().ok_or(Error::Internal(MODE))?;
    let control = client.connect(Purpose::Wrapper, None);
    let control = control.context("reach bfrun")?;
    let orders = frame::subscribe(control.try_clone().context("read bfrun's orders")?);
    let Some(Order::Start(program)) = orders.iter().find(|order| matches!(order, Order::Start(_)))
    else {
        return Ok(1);
    };
    let keeper = Keeper {
        signals: process::watch_signals(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM])?,
        orders,
        family: Family::adopt()?,
        control,
    };
    Ok(keeper.keep(&client, &program)?.map_or(1, Exit::code))
}

struct Keeper {
    control: Connection,
    orders: Receiver<Order>,
    signals: Receiver<i32>,
    family: Family,
}

impl Keeper {
    fn keep(&self, client: &Client, program: &Program) -> Result<Option<Exit>> {
        let pipes = Relays::connect(client).context("relay the rank's output")?;
        let (relays, [stdout, stderr]) = pipes;
        let stdin = input(client).context("relay the rank's input")?;
        let exit = match start(program, stdin, stdout, stderr) {
            Ok(command) => self.watch(Pid::from_child(&command)),
            Err(error) => {
                let errno = error.raw_os_error();
                let errno = errno.unwrap_or(Errno::INVAL.raw_os_error());
                self.report(Report::NotStarted { errno });
                Some(Exit::Code(1))
            }
        };
        self.family.terminate(None);
        relays.finish();
        self.report(Report::Cleared);
        Ok(exit.filter(|_| self.await_release()))
    }

    /// Obeys orders until the rank ends. `None` means that bfrun is gone or mpirun is aborting.
    fn watch(&self, command: Pid) -> Option<Exit> {
        let (mut rank, mut exit) = (RankProcess::new(&self.family, command), None);
        loop {
            select! {
                recv(self.orders) -> order => match order.ok()? {
                    Order::Attached { pid } => rank.attach(pid),
                    Order::Signal(number) => if let Some(signal) = Signal::from_named_raw(number) {
                        rank.signal(signal);
                    },
                    Order::Kill => self.family.signal_all(Signal::KILL),
                    Order::Start(_) | Order::Release | Order::Tell(_) => {}
                },
                recv(self.signals) -> signal => if signal != Ok(SIGCHLD) {
                    self.report(Report::Aborted);
                    return None;
                },
            }
            exit = self.family.exit_of(command).or(exit);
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
        // If bfrun is gone, `orders` says so.
        let _ = frame::send(&self.control, &report);
    }
}

fn start(
    program: &Program,
    stdin: Stdio,
    stdout: PipeWriter,
    stderr: PipeWriter,
) -> io::Result<Child> {
    let mut command = Command::new(&program.name);
    command.args(&program.arguments);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    command.env_clear().envs(handover::unpack(&Environment::current()).0);
    process::die_with_parent(process::new_session(&mut command)).spawn()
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
        for thread in self.threads {
            let _ = thread.join();
        }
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
