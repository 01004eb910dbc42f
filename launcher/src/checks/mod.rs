//! The checks before launch, on all hosts at once. They end with a guard waiting on each host.

mod devices;
mod network;
mod problem;
mod round;

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use crate::guard::{Guard, Request, shell};
use crate::hosts::Host;
use crate::options::{Backend, ClusterOptions};
use crate::survey::{Facts, Questions};
use crate::variables::{self, Environment};
pub use network::{Link, Network};
pub use problem::Problem;
use round::Rounds;

/// The job that the checks are for.
pub struct Subject<'a> {
    pub hosts: &'a [Host],
    pub options: &'a ClusterOptions,
    pub environment: &'a Environment,
    pub executable: &'a Path,
    pub mpirun: Option<&'a Path>,
    /// Whether to find out everything, rather than what a launch depends on.
    pub is_thorough: bool,
}

/// The first three lists have an item for each host. Without problems none is `None`, except that
/// a job of one host has no links.
pub struct Findings {
    pub guards: Vec<Option<Guard>>,
    pub facts: Vec<Option<Facts>>,
    pub links: Vec<Option<Link>>,
    pub problems: Vec<Problem>,
    pub notices: Vec<String>,
}

pub fn run(subject: &Subject) -> Findings {
    let Subject { hosts, options, environment, .. } = *subject;
    let is_spread = hosts.len() > 1;
    let directory = working_directory(environment).filter(|_| is_spread);
    let backend = match environment.is_on(variables::OPS_ON_CPU) {
        true => Backend::Mpi,
        false => options.backend,
    };
    let mut rounds = Rounds::start(subject);
    let facts: Vec<Option<Facts>> = rounds.ask(|index| {
        let host = &hosts[index];
        let questions = Questions {
            directory: directory.clone(),
            mpirun: subject.mpirun.filter(|_| is_spread || subject.is_thorough).map(Into::into),
            gpus: subject.is_thorough || devices::must_count(backend, host.ranks.len()),
            packages: subject.is_thorough,
            limit: options.check_timeout / 2,
        };
        Some(Request::Survey(shell::forwarded(host, environment), questions))
    });

    let answered = hosts.iter().zip(&facts).filter_map(|(host, it)| Some((host, it.as_ref()?)));
    let answered: Vec<_> = answered.collect();
    rounds.problems.extend(compare(&answered, directory, subject.mpirun));
    let links = match answered.len() {
        0 | 1 => vec![None; hosts.len()],
        _ => network::settle(&mut rounds, &facts, options),
    };
    let (guards, mut problems) = rounds.finish();
    let workers: Vec<_> = answered.into_iter().filter(|(host, _)| !host.ranks.is_empty()).collect();
    if options.use_infiniband {
        problems.extend(workers.iter().flat_map(|(host, it)| devices::infiniband(host, it)));
    }
    let (refusals, notices) = devices::gpus(backend, &workers);
    problems.extend(refusals);
    Findings { guards, facts, links, problems, notices }
}

/// As the shell spells it, since hosts may agree on a link's name but not on its target.
fn working_directory(environment: &Environment) -> Option<OsString> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let is_current = |path: &&OsString| identity(path.as_ref()) == identity(".".as_ref());
    let spelled = environment.get("PWD").filter(is_current).cloned();
    spelled.or(env::current_dir().ok().map(Into::into))
}

/// Every host needs the directory, the launching host's Open MPI, and a name of its own.
fn compare(
    answered: &[(&Host, &Facts)],
    directory: Option<OsString>,
    mpirun: Option<&Path>,
) -> Vec<Problem> {
    let local = answered.iter().find(|(host, _)| host.is_local());
    let ours = local.and_then(|(_, facts)| facts.mpi.clone()?.ok());
    let mut problems = Vec::new();
    for (index, (host, facts)) in answered.iter().enumerate() {
        let name = || host.name.clone();
        if let (Err(reason), Some(path)) = (facts.directory.clone(), directory.clone()) {
            problems.push(Problem::NoDirectory { host: name(), path: path.into(), reason });
        }
        match (facts.mpi.clone(), ours.clone(), mpirun) {
            (Some(Err(reason)), _, Some(path)) => {
                problems.push(Problem::NoMpi { host: name(), path: path.into(), reason });
            }
            (Some(Ok(theirs)), Some(ours), _) if theirs != ours => {
                problems.push(Problem::Version { host: name(), of: "Open MPI", theirs, ours });
            }
            _ => {}
        }
        let twin = answered[..index].iter().find(|(_, other)| other.hostname == facts.hostname);
        if let Some((first, _)) = twin {
            let hostname = facts.hostname.clone();
            problems.push(Problem::SameName { hosts: [first.name.clone(), name()], hostname });
        }
    }
    problems
}
