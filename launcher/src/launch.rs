//! `bfrun -np N COMMAND`: makes a plan, checks the hosts, runs the job, and restarts it if asked.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::agent::{self, Agent};
use crate::checks::{self, Findings, Problem, Target};
use crate::diagnosis::{Context, Diagnose, Diagnosis, Failure};
use crate::options::Options;
use crate::output::{Tee, print_error_text, print_notice, print_text};
use crate::plan::{Plan, Site};
use crate::variables::{Environment, RESTARTS};
use crate::words::{counted, listed};
use crate::{open_job, supervise};

/// A restart has too few slots on the hosts that still answer.
struct RestartError {
    silent_hosts: Vec<String>,
    left: usize,
    least: usize,
}

impl Diagnose for RestartError {
    fn diagnose(&self) -> Diagnosis {
        let (hosts, left) = (listed(&self.silent_hosts, " and "), counted(self.left, "rank"));
        Diagnosis::new(format!("cannot start the job again without {hosts}"))
            .cause(format!("that leaves {left}, but the job needs {} (--min-np)", self.least))
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let environment = Environment::current();
    if options.dry_run {
        return Ok(print_text(Plan::new(options, &environment, &[])?.describe())?);
    }
    let greeting = open_job::greeting(options, &environment)?;
    let (plan, findings) = check(options, &environment)?;
    let (agents, sites) = accept(&plan, findings)?;
    let tee = Tee::new(options, plan.ranks(), plan.restarts > 0)?;
    let _secret = open_job::invite(&greeting, &plan.first_host(&sites), options, &environment)?;
    let was_signalled = Arc::default();
    let Err(error) = supervise::run(&plan, greeting, agents, &sites, tee, &was_signalled) else {
        return Ok(());
    };
    let mut failure = Failure(vec![error.diagnose()]);
    if let Some(host) = error.rank().and_then(|rank| plan.host_of(rank)) {
        failure.0[0].error += &format!(" (on {})", host.name);
    }
    // The error does not show a signal that came after a failure.
    let may_restart = error.is_transient() && !was_signalled.load(Ordering::SeqCst);
    if !may_restart || plan.restarts == options.max_restarts {
        return Err(failure);
    }
    failure.print();
    restart(plan.restarts + 1, options.max_restarts)
}

/// A plan that has passed the checks. A restart does without the hosts that do not answer.
fn check<'a>(
    options: &'a Options,
    environment: &'a Environment,
) -> Result<(Plan<'a>, Findings), Failure> {
    let mut silent_hosts = Vec::new();
    loop {
        let plan = Plan::new(options, environment, &silent_hosts)?;
        let (left, least) = (plan.ranks(), options.min_ranks.unwrap_or(options.ranks));
        if left < least {
            return Err(RestartError { silent_hosts, left, least }.into());
        }
        if options.verbose {
            print_error_text(plan.describe())?;
        }
        let findings = checks::run(&Target {
            hosts: &plan.hosts,
            options: &options.cluster,
            environment,
            executable: &plan.executable,
            mpirun: plan.mpirun.as_ref().map(|it| it.installation.mpirun.as_path()),
            uses_mpi: plan.mpirun.is_some(),
            is_thorough: false,
        });
        if findings.problems.is_empty() {
            return Ok((plan, findings));
        }
        agent::shut_down(findings.agents.into_iter().flatten());
        let mut silent: Vec<_> =
            findings.problems.iter().filter_map(Problem::silent_host).collect();
        silent.retain(|host| plan.restarts > 0 && !silent_hosts.contains(host));
        if silent.is_empty() {
            return Err(Failure(findings.problems.iter().map(Problem::diagnose).collect()));
        }
        let names = listed(&silent, " and ");
        print_notice(&format!("leaving out {names}, from which there is no answer"))?;
        silent_hosts.extend(silent);
    }
}

/// For findings without problems, which have an agent and a site for every host.
fn accept(plan: &Plan, findings: Findings) -> Result<(Vec<Agent>, Vec<Site>), Failure> {
    let Findings { agents, info, endpoints, notices, .. } = findings;
    notices.into_iter().chain(plan.notice()).try_for_each(|notice| print_notice(&notice))?;
    for (host, endpoint) in plan.hosts.iter().zip(&endpoints) {
        if let Some(endpoint) = endpoint.as_ref().filter(|_| plan.options.verbose) {
            print_error_text(format!("network: {} uses {endpoint}\n", host.name))?;
        }
    }
    let sites = info.into_iter().flatten().zip(endpoints);
    let sites = sites.map(|(info, endpoint)| Site { info, endpoint });
    Ok((agents.into_iter().flatten().collect(), sites.collect()))
}

/// bfrun replaces itself, so that no thread or signal handler of the failed attempt remains.
fn restart(number: u32, most: u32) -> Result<(), Failure> {
    print_notice(&format!("starting the job again ({number} of {most})"))?;
    let mut bfrun = Command::new(env::current_exe().context("start bfrun again")?);
    let error = bfrun.args(env::args_os().skip(1)).env(RESTARTS, number.to_string()).exec();
    Ok(Err(error).context("start bfrun again")?)
}
