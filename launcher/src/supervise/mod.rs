//! Runs a job that has passed the checks. This is the event loop that connects the state machine
//! in [`job`] to processes, signals and the clock.

mod connections;
mod error;
mod hosts;
mod job;
mod meeting;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Instant;

use bluefog_control::{Greeting, Server};
use crossbeam_channel::{Receiver, after, at, never, select, unbounded};
use signal_hook::consts::signal::*;

use crate::agent::Agent;
use crate::diagnosis::{Context, Diagnose};
use crate::output::{OutputError, Printer, Tee, print_notice};
use crate::plan::{Plan, Site};
use crate::process::{self, Received};
use crate::protocol::{Order, socket_name};
use connections::Connections;
use error::JobError;
use hosts::Hosts;
use job::{Action, Event, Job};

const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Returns when nothing is left of the job. A stopping signal sets `was_signalled`, even later.
pub fn run(
    plan: &Plan,
    greeting: Greeting,
    agents: Vec<Agent>,
    sites: &[Site],
    tee: Tee,
    was_signalled: &Arc<AtomicBool>,
) -> Result<(), JobError> {
    let mut watched = [&STOPPING[..], &[SIGTSTP, SIGUSR1, SIGUSR2]].concat();
    watched.retain(|&signal| signal != SIGHUP || !process::is_ignored(signal));
    let signals = process::watch_signals(&watched)?;
    for &signal in watched.iter().filter(|signal| STOPPING.contains(signal)) {
        signal_hook::flag::register(signal, was_signalled.clone()).context("handle signals")?;
    }
    let name = socket_name(&plan.job, &sites[plan.local()].info.hostname);
    let server = Server::bind(&name).context("listen for the ranks")?;
    let (sender, events) = unbounded();
    let (printer, output_errors) = Printer::start(plan.stdin());
    let mut job =
        Job::new(plan.ranks(), plan.options, greeting.terms, plan.timeouts, plan.mpirun.is_some());
    let connections =
        Connections::serve(server, plan, greeting, sites, sender.clone(), printer.clone(), tee);
    let hosts = Hosts::start(plan, agents, sites, &connections, &printer, &sender)?;

    // Under --mpi, how many agents have yet to connect before mpirun may start.
    let mut awaited = plan.mpirun.as_ref().map(|_| sites.len() - 1);
    while !job.is_over(Instant::now()) {
        if awaited.take_if(|count| *count == 0).is_some() {
            hosts.start_mpirun(plan, sites);
        }
        let event = select! {
            recv(events) -> event => event.ok(),
            recv(signals) -> signal => signal.ok().and_then(|it| route_signal(it, &connections)),
            recv(output_errors) -> error => error.ok().map(JobError::Output).map(Event::Failed),
            recv(job.poll_deadline().map_or(never(), at)) -> _ => None,
        };
        if let (Some(Event::AgentConnected), Some(count)) = (&event, &mut awaited) {
            *count -= 1;
        }
        if let Some(Event::HostLost(_, ranks)) = &event {
            for rank in ranks.clone() {
                connections.disconnect(rank);
                connections.abandon_output(rank);
            }
        }
        let now = Instant::now();
        event.into_iter().for_each(|event| job.handle(now, event));
        for action in job.poll(now) {
            match action {
                Action::Order(rank, order) => connections.order(rank, &order),
                Action::Announce(rank, loss) => connections.announce(rank, &loss),
                Action::Respawn(rank) => connections.respawn(rank),
                Action::Notice(notice) => printer.notice(&notice),
            }
        }
    }
    let (has_signal, summary) = (job.signalled_at.is_some(), job.policy.summary());
    let (unfinished, outcome) = (job.unfinished(), job.into_outcome());
    let is_explained = !matches!(outcome, Ok(()) | Err(JobError::Mpirun(_)));
    if plan.mpirun.is_some() && is_explained && !plan.options.verbose {
        printer.mute_mpirun(); // All it can add is a complaint about being killed.
    }
    if plan.options.ranks_outlive_bfrun() {
        connections.order_all(&Order::Kill);
    }
    connections.disconnect_agents();
    (0..plan.ranks()).for_each(|rank| connections.disconnect(rank));
    hosts.finish();
    unfinished.into_iter().for_each(|rank| connections.abandon_output(rank));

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

/// Ctrl-Z suspends the ranks with bfrun. All else is for the job to decide.
fn route_signal(signal: Received, connections: &Connections) -> Option<Event> {
    if signal.number != SIGTSTP {
        signal.let_slurm_finish();
        return Some(Event::Signal(signal.number));
    }
    connections.suspend_all();
    let _ = signal_hook::low_level::raise(SIGSTOP);
    connections.order_all(&Order::Signal(SIGCONT));
    None
}

/// Waits for the printer for as long as its reader takes, unless bfrun was or is told to stop.
fn await_output(
    plan: &Plan,
    mut outcome: Result<(), JobError>,
    was_signalled: bool,
    errors: &Receiver<OutputError>,
    signals: &Receiver<Received>,
) -> Result<(), JobError> {
    let mut limit = was_signalled.then(|| after(plan.timeouts.last_output));
    loop {
        select! {
            recv(errors) -> error => match error {
                Ok(error) => outcome = outcome.and(Err(JobError::Output(error))),
                Err(_) => return outcome,
            },
            recv(signals) -> signal => if let Ok(it) = signal && STOPPING.contains(&it.number) {
                outcome = outcome.and(Err(JobError::Signalled(it.number)));
                limit.get_or_insert_with(|| after(plan.timeouts.last_output));
            },
            recv(limit.clone().unwrap_or(never())) -> _ => {
                // Without a message, which could block just as the output does.
                std::process::exit(outcome.err().map_or(0, |it| it.diagnose().exit_code).into());
            },
        }
    }
}
