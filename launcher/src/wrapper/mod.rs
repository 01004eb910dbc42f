//! The rank wrapper: the process that an agent, or mpirun, starts for each rank. It runs the user's
//! command, relays its input and output, and reports its exit to bfrun.
//!
//! A wrapper stays until bfrun releases it, even after its rank has ended. So an mpirun never sees
//! a rank fail, and bfrun alone decides when and how the other ranks stop.

mod environment;
mod relays;
mod signals;

use std::ffi::OsString;
use std::io::BufReader;
use std::process::{Command, Stdio};

use bluefog_control::{Client, Connection, Purpose, frame};
use crossbeam_channel::{Receiver, never, select};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::relays::Relays;
use self::signals::RankProcess;
use crate::diagnosis::{Context, Failure, SystemError};
use crate::options::UsageError;
use crate::probe::system::hostname;
use crate::process::{self, Exit, ProcessTree, Received};
use crate::protocol::{Order, Program, Report, WRAPPER_MODE, socket_name};
use crate::timeouts::Timeouts;
use crate::variables::Environment;

/// Returns the rank's exit code once released, and otherwise 1.
pub fn run(arguments: &[OsString]) -> Result<u8, Failure> {
    let job = arguments.first().and_then(|job| job.to_str());
    let client = job.and_then(|job| Client::of_rank_at(socket_name(job, &hostname())));
    let client = client.ok_or(UsageError::internal(WRAPPER_MODE))?;
    let signals = process::watch_signals(&process::HELPERS_SIGNALS)?;
    // If bfrun is gone, the job is over already, and there is nobody to tell.
    let Ok(control) = client.connect(Purpose::Wrapper, None) else { return Ok(1) };
    let mut reader = BufReader::new(control.try_clone().context("read bfrun's orders")?);
    let program = frame::send(&control, &hostname()).and_then(|()| frame::receive(&mut reader));
    let orders = frame::subscribe(reader);
    let Some(program) = program.ok().filter(|_| orders.iter().any(|it| it == Order::Start)) else {
        return Ok(1);
    };
    let wrapper = Wrapper { program, control, orders, signals, tree: ProcessTree::adopt()? };
    while let Some(exit) = wrapper.run_rank(&client)? {
        match wrapper.await_release() {
            Some(Order::Start) => {}
            Some(_) => return Ok(exit.code()),
            None => break,
        }
    }
    Ok(1)
}

struct Wrapper {
    program: Program,
    control: Connection,
    orders: Receiver<Order>,
    signals: Receiver<Received>,
    tree: ProcessTree,
}

impl Wrapper {
    fn run_rank(&self, client: &Client) -> Result<Option<Exit>, SystemError> {
        let (relays, [stdout, stderr]) = Relays::connect(client, self.program.outlives_bfrun)
            .context("relay the rank's output")?;
        let stdin = match client.number == self.program.stdin {
            true => relays::input(client).context("relay the rank's input")?,
            false => Stdio::null(),
        };
        process::raise_limit(Resource::Memlock); // InfiniBand pins the memory that it sends.
        let environment = environment::of_rank(&self.program, &Environment::current(), client);
        let mut command = Command::new(&self.program.command[0]);
        command.args(&self.program.command[1..]).env_clear().envs(&environment.0);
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
        Ok(exit)
    }

    /// Obeys orders until the rank ends. `None` means that bfrun is gone or mpirun is aborting.
    fn watch(&self, command: Pid) -> Option<Exit> {
        let (mut rank, mut exit) = (RankProcess::new(&self.tree, command), None);
        let mut orders = self.orders.clone();
        loop {
            select! {
                recv(orders) -> order => match order {
                    Err(_) if self.program.outlives_bfrun && rank.has_attached() => orders = never(),
                    Err(_) => return None,
                    Ok(Order::Attached(pid)) => rank.attach(pid),
                    Ok(Order::Signal(number)) => if let Some(signal) = Signal::from_named_raw(number) {
                        rank.signal(signal);
                        if signal == Signal::STOP {
                            self.report(Report::Suspended);
                        }
                    },
                    Ok(Order::KillIfFrozen) if !rank.is_frozen() => {}
                    Ok(Order::Kill | Order::KillIfFrozen) => self.tree.signal_all(Signal::KILL),
                    Ok(Order::Start | Order::Release) => {}
                },
                recv(self.signals) -> signal => match signal.ok()? {
                    signal if self.is_abort(signal) => {
                        self.report(Report::Aborted);
                        return None;
                    }
                    signal if signal.is_from_slurm() => rank.note_delivered(signal.number),
                    _ => {}
                },
            }
            exit = self.tree.reap().iter().find(|it| it.0 == command).map(|it| it.1).or(exit);
            if let Some(exit) = exit.filter(|_| !rank.is_stopping()) {
                self.report(Report::Ended(exit));
                return Some(exit);
            }
        }
    }

    /// Gives `Release` or `Start`, unless bfrun is gone or mpirun is aborting.
    fn await_release(&self) -> Option<Order> {
        loop {
            select! {
                recv(self.orders) -> order => if let Ok(Order::Release | Order::Start) | Err(_) = order {
                    return order.ok();
                },
                recv(self.signals) -> signal => if signal.is_ok_and(|it| self.is_abort(it)) {
                    return None;
                },
            }
        }
    }

    /// Any other signal was sent to all of a host's processes, and its agent reports it.
    fn is_abort(&self, signal: Received) -> bool {
        self.program.ranks.is_none() && matches!(signal.number, SIGHUP | SIGINT | SIGTERM)
    }

    fn report(&self, report: Report) {
        let _ = frame::send(&self.control, &report); // If bfrun is gone, `orders` says so.
    }
}
