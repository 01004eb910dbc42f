//! Runs a job that has passed the checks. This is the event loop that connects the state machine
//! in [`job`] to processes, signals and the clock.

mod connections;
mod error;
mod hosts;
mod job;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Instant;

use bluefog_control::Server;
use crossbeam_channel::{Receiver, after, at, never, select, unbounded};
use rustix::process::Resource;
use signal_hook::consts::signal::*;

use crate::diagnosis::{Context, Diagnose};
use crate::output::{OutputError, Printer, Tee, print_notice};
use crate::plan::Plan;
use crate::process;
use crate::protocol::Order;
use connections::Connections;
use error::JobError;
pub use hosts::CheckedHost;
use hosts::Hosts;
use job::{Action, Event, Job};

const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Returns when nothing is left of the job. A stopping signal sets `was_signalled`, even later.
pub fn run(
    plan: &Plan,
    hosts: Vec<CheckedHost>,
    tee: Tee,
    was_signalled: &Arc<AtomicBool>,
) -> Result<(), JobError> {
    let mut watched = [&STOPPING[..], &[SIGTSTP, SIGUSR1, SIGUSR2]].concat();
    watched.retain(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let signals = process::watch_signals(&watched)?;
    for &signal in watched.iter().filter(|signal| STOPPING.contains(signal)) {
        signal_hook::flag::register(signal, was_signalled.clone()).context("handle signals")?;
    }
    process::raise_limit(Resource::Nofile); // Each rank takes six descriptors.
    let network = hosts[plan.local()].endpoint.as_ref().map(|endpoint| endpoint.address);
    let server = Server::bind(plan.ranks(), network).context("listen for the ranks")?;
    let (sender, events) = unbounded();
    let (printer, output_errors) = Printer::start();
    let mut hosts =
        Hosts::start(plan, hosts, &server, &printer, &sender).context("start the job")?;
    let connections = Connections::serve(server, plan, sender, printer.clone(), tee);

    let mut job = Job::new(plan.ranks(), plan.options, plan.timeouts);
    while !job.is_over(Instant::now()) {
        let event = select! {
            recv(events) -> event => match event {
                Ok(Event::DaemonWanted(words)) => hosts.start_daemon(&words).err().map(Event::Failed),
                event => event.ok(),
            },
            recv(signals) -> signal => signal.ok().and_then(|it| route_signal(it, &connections)),
            recv(output_errors) -> error => error.ok().map(JobError::Output).map(Event::Failed),
            recv(job.poll_deadline().map_or(never(), at)) -> _ => None,
        };
        if let Some(Event::HostEnded(_, ranks, None)) = &event {
            ranks.clone().for_each(|rank| connections.disconnect(rank));
        }
        let now = Instant::now();
        event.into_iter().for_each(|event| job.handle(now, event));
        for action in job.poll(now) {
            match action {
                Action::Order(rank, order) => connections.order(rank, &order),
                Action::Announce(rank, loss) => connections.announce(rank, &loss),
                Action::Notice(notice) => printer.notice(&notice),
            }
        }
    }
    let (has_signal, summary) = (job.signalled_at.is_some(), job.policy.summary());
    let (running, outcome) = (job.running(), job.into_outcome());
    let is_explained = match outcome {
        Ok(()) => plan.options.min_ranks.is_some(),
        Err(JobError::Mpirun(_) | JobError::DaemonFailed { .. }) => false,
        Err(_) => true,
    };
    if is_explained && !plan.options.verbose {
        printer.mute_mpirun(); // All it can add is a complaint about being killed.
    }
    hosts.finish();
    // Wrappers remain only if an agent was killed.
    (0..plan.ranks()).for_each(|rank| connections.disconnect(rank));
    running.into_iter().for_each(|rank| connections.abandon_output(rank));

    let end_line = outcome.is_err() || summary.is_some();
    thread::spawn(move || printer.finish(end_line));
    let outcome = await_output(plan, outcome, has_signal, &output_errors, &signals);
    summary.into_iter().for_each(|summary| _ = print_notice(&summary));
    // The last of the output may have failed to reach its file.
    events.try_iter().fold(outcome, |outcome, event| match event {
        Event::Failed(error) => outcome.and(Err(error)),
        _ => outcome,
    })
}

/// Passes on the signals that do not stop the job.
fn route_signal(signal: i32, connections: &Connections) -> Option<Event> {
    match signal {
        _ if STOPPING.contains(&signal) => return Some(Event::Signal(signal)),
        SIGTSTP => {
            connections.order_all(&Order::Signal(SIGSTOP));
            let _ = signal_hook::low_level::raise(SIGSTOP);
            connections.order_all(&Order::Signal(SIGCONT));
        }
        _ => connections.order_all(&Order::Signal(signal)),
    }
    None
}

/// Waits for the printer for as long as its reader takes, unless bfrun was or is told to stop.
fn await_output(
    plan: &Plan,
    mut outcome: Result<(), JobError>,
    was_signalled: bool,
    errors: &Receiver<OutputError>,
    signals: &Receiver<i32>,
) -> Result<(), JobError> {
    let mut limit = was_signalled.then(|| after(plan.timeouts.last_output));
    loop {
        select! {
            recv(errors) -> error => match error {
                Ok(error) => outcome = outcome.and(Err(JobError::Output(error))),
                Err(_) => return outcome,
            },
            recv(signals) -> signal => if let Ok(signal) = signal && STOPPING.contains(&signal) {
                outcome = outcome.and(Err(JobError::Signalled(signal)));
                limit.get_or_insert_with(|| after(plan.timeouts.last_output));
            },
            recv(limit.clone().unwrap_or(never())) -> _ => {
                // Without a message, which could block just as the output does.
                std::process::exit(outcome.err().map_or(0, |it| it.diagnose().exit_code).into());
            },
        }
    }
}
