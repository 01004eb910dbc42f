//! `bfrun doctor`: runs the checks, reports all that they find, and times a real job's exchanges.

mod report;

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use crate::agent;
use crate::checks::{self, Problem, Target};
use crate::diagnosis::{Context, Diagnose, Diagnosis, Failure};
use crate::hosts::{self, Host};
use crate::options::{ClusterOptions, DoctorOptions};
use crate::output::print_text;
use crate::plan::Installation;
use crate::probe::software;
use crate::variables::{Environment, OPS_ON_CPU};
use report::{Exchange, Report};

/// Allowed for each pair of hosts, beyond the time for the job's own checks and start.
const PAIR_LIMIT: Duration = Duration::from_secs(5);

/// Returns the exit code, which is 1 if a job could not start.
pub fn run(options: &DoctorOptions) -> Result<u8, Failure> {
    let (cluster, environment) = (&options.cluster, Environment::current());
    let hosts = hosts::place(cluster, options.ranks, &[], &environment, true)?;
    let executable = env::current_exe().context("find the bfrun executable")?;
    let installation = Installation::find(cluster.prefix.as_deref(), &executable, &environment);
    let uses_mpi = cluster.why_mpi(&environment).is_some();
    let findings = checks::run(&Target {
        hosts: &hosts,
        options: cluster,
        environment: &environment,
        executable: &executable,
        mpirun: installation.as_ref().ok().map(|it| it.mpirun.as_path()),
        uses_mpi,
        is_thorough: true,
    });
    agent::shut_down(findings.agents.into_iter().flatten());

    let mut problems =
        installation.err().filter(|_| uses_mpi).map_or(Vec::new(), |failure| failure.0);
    problems.extend(findings.problems.iter().map(Problem::diagnose));
    let mut exchanges = Vec::new();
    if problems.is_empty() && !options.no_exchange {
        match exchange(&hosts, cluster, &executable, &environment) {
            Ok(measured) => exchanges = measured,
            Err(reason) => {
                problems.push(Diagnosis::new("the doctor's test job failed").cause(reason))
            }
        }
    }
    let hosts = iter::zip(hosts, findings.info).zip(findings.endpoints);
    let hosts = hosts.map(|((host, info), endpoint)| (host, info, endpoint)).collect();
    let report = Report { hosts, exchanges, notices: findings.notices, problems };
    print_text(if options.json { format!("{:#}\n", report.json()) } else { report.to_string() })?;
    Ok((!report.problems.is_empty()).into())
}

/// Starts a job with one rank on each host, or with two if there is only one host.
fn exchange(
    hosts: &[Host],
    options: &ClusterOptions,
    executable: &Path,
    environment: &Environment,
) -> Result<Vec<Exchange>, String> {
    let mut workers: Vec<_> = hosts.iter().filter(|host| !host.ranks.is_empty()).collect();
    if let [only] = workers[..] {
        workers.push(only);
    }
    let mut job = Command::new(executable);
    job.args(["-np", &workers.len().to_string()]).args(options.access_flags());
    for Host { name, user, .. } in &workers {
        let user = user.as_ref().map_or(String::new(), |user| format!("{user}@"));
        job.arg(format!("--hosts={user}{name}"));
    }
    job.arg(software::python()).args(["-c", include_str!("exchange.py")]);
    let limit = options.check_timeout * 2 + PAIR_LIMIT * workers.len() as u32;
    let mut environment = environment.clone();
    environment.set(OPS_ON_CPU, "1"); // The GPUs have been counted already.
    let mut exchanges: Vec<Exchange> = software::ask(&mut job, &environment, limit)?;
    for (exchange, host) in exchanges.iter_mut().zip(&workers[1..]) {
        exchange.hosts = [workers[0].name.clone(), host.name.clone()];
    }
    Ok(exchanges)
}
