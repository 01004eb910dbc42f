//! Runs a plan: connects the decisions in [`job`] to processes, signals and the clock.

mod blame;
mod connections;
mod job;

use std::io::{self, PipeWriter};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, after, at, never, select, unbounded};
use signal_hook::consts::{
    SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};

use crate::control::{Order, Server, Stream, random_token};
use crate::error::{Context, Error, Result};
use crate::launch::Plan;
use crate::output::{Printer, Source};
use crate::process::{self, Exit};
use crate::scratch::Scratch;
use crate::{guard, variables};
use connections::Connections;
use job::{Event, Job};

const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// How long a signalled bfrun waits for someone to read the rest of its output.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// Returns when nothing is left of the job.
pub fn run(plan: &Plan) -> Result<()> {
    let mut watched = [&STOPPING[..], &[SIGTSTP, SIGUSR1, SIGUSR2]].concat();
    watched.retain(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let signals = process::watch_signals(&watched)?;
    let server = Server::bind(plan.ranks).context("listen for the ranks")?;
    let (sender, events) = unbounded();
    let (printer, output_errors) = Printer::start();
    let guard = Guard::start(plan, &server, &printer, sender.clone());
    let guard = guard.context("start the job")?;
    let connections = Connections::serve(server, plan.ranks, sender, printer.clone());

    let mut job = Job::new(plan.ranks, plan.program.clone());
    while !job.is_over(Instant::now()) {
        let event = select! {
            recv(events) -> event => event.ok(),
            recv(signals) -> signal => signal.ok().and_then(|it| route_signal(it, &connections)),
            recv(output_errors) -> error => error.ok().map(Error::Output).map(Event::Failed),
            recv(job.poll_deadline().map_or(never(), at)) -> _ => None,
        };
        let now = Instant::now();
        if let Some(event) = event {
            job.handle(now, event);
        }
        for (rank, order) in job.poll_orders(now) {
            connections.order(rank, &order);
        }
    }
    let was_signalled = job.was_signalled();
    let outcome = job.into_outcome();
    let is_explained = !matches!(outcome, Ok(()) | Err(Error::Mpirun(_)));
    if is_explained && !plan.verbose {
        printer.mute_mpirun(); // All it can add is a complaint about being killed.
    }
    guard.finish();
    // Keepers remain only if the guard was killed.
    (0..plan.ranks).for_each(|rank| connections.disconnect(rank));

    let end_line = outcome.is_err();
    thread::spawn(move || printer.finish(end_line));
    await_output(outcome, was_signalled, &output_errors, &signals)
}

/// Passes on the signals that do not stop the job.
fn route_signal(signal: i32, connections: &Connections) -> Option<Event> {
    if STOPPING.contains(&signal) {
        return Some(Event::Signal(signal));
    }
    if signal == SIGTSTP {
        connections.order_all(&Order::Signal(SIGSTOP));
        let _ = signal_hook::low_level::raise(SIGSTOP);
        connections.order_all(&Order::Signal(SIGCONT));
    } else {
        connections.order_all(&Order::Signal(signal));
    }
    None
}

/// Waits for the printer for as long as its reader takes, unless bfrun is told to stop.
fn await_output(
    mut outcome: Result<()>,
    was_signalled: bool,
    errors: &Receiver<io::Error>,
    signals: &Receiver<i32>,
) -> Result<()> {
    let mut limit = was_signalled.then(|| after(LAST_OUTPUT));
    loop {
        select! {
            recv(errors) -> error => match error {
                Ok(error) => outcome = outcome.and(Err(Error::Output(error))),
                Err(_) => return outcome,
            },
            recv(signals) -> signal => if let Ok(signal) = signal && STOPPING.contains(&signal) {
                outcome = outcome.and(Err(Error::Signalled(signal)));
                limit.get_or_insert_with(|| after(LAST_OUTPUT));
            },
            recv(limit.clone().unwrap_or(never())) -> _ => {
                // Without a message, which could block just as the output does.
                std::process::exit(outcome.map_or_else(|error| error.exit_code().into(), |()| 0));
            },
        }
    }
}

/// bfrun's hold on the [`guard`], and through it on mpirun.
struct Guard {
    lifeline: PipeWriter,
    waiter: JoinHandle<()>,
    _scratch: Scratch,
}

impl Guard {
    fn start(
        plan: &Plan,
        server: &Server,
        printer: &Printer,
        events: Sender<Event>,
    ) -> io::Result<Self> {
        let token = random_token()?;
        let (stdin, lifeline) = io::pipe()?;
        let output = |stream| -> io::Result<Stdio> {
            let (reader, writer) = io::pipe()?;
            printer.attach(Source { rank: None, stream }, reader);
            Ok(writer.into())
        };
        let mut child = process::new_session(&mut Command::new(&plan.executable))
            .arg(guard::MODE)
            .args(&plan.mpirun)
            .envs(plan.settings.iter().cloned())
            .envs(server.environment())
            .env(variables::SCRATCH, &token)
            .stdin(stdin)
            .stdout(output(Stream::Stdout)?)
            .stderr(output(Stream::Stderr)?)
            .spawn()?;
        let waiter = thread::spawn(move || {
            let exit = child.wait().map_or(Exit::Code(1), Exit::from);
            let _ = events.send(Event::MpirunEnded(exit));
        });
        Ok(Self { lifeline, waiter, _scratch: Scratch::new(&token) })
    }

    /// Has the guard remove what is left, and waits for that.
    fn finish(self) {
        drop(self.lifeline);
        let _ = self.waiter.join();
    }
}
