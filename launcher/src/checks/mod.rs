//! The checks before launch, on all hosts at once. They end with an agent waiting on each host.

mod agents;
mod devices;
mod network;
mod problem;

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use rustix::process::{Resource, getrlimit};

use crate::agent::{Agent, login};
use crate::hosts::Host;
use crate::options::{Backend, ClusterOptions};
use crate::probe::network::Endpoint;
use crate::probe::{HostInfo, Query};
use crate::process;
use crate::protocol::Request;
use crate::variables::{self, Environment};
use agents::Agents;
pub use problem::Problem;

/// The descriptors that bfrun needs in any case, and for each rank or host: its control connections,
/// both ends of those that come through the tunnel, and the files of `--output-dir`.
const BASE_FILES: u64 = 32;
const FILES_EACH: u64 = 14;

/// The job that the checks are for.
pub struct Target<'a> {
    pub hosts: &'a [Host],
    pub options: &'a ClusterOptions,
    pub environment: &'a Environment,
    pub executable: &'a Path,
    /// The one whose version to ask for.
    pub mpirun: Option<&'a Path>,
    pub uses_mpi: bool,
    /// Whether to find out everything, rather than what a launch depends on.
    pub is_thorough: bool,
}

/// The first three lists have an item for each host. Without problems none is `None`, except that
/// a job of one host has no endpoints.
pub struct Findings {
    pub agents: Vec<Option<Agent>>,
    pub info: Vec<Option<HostInfo>>,
    pub endpoints: Vec<Option<Endpoint>>,
    pub problems: Vec<Problem>,
    pub notices: Vec<String>,
}

pub fn run(target: &Target) -> Findings {
    let Target { hosts, options, environment, executable, .. } = *target;
    let is_spread = hosts.len() > 1;
    let directory = working_directory(environment).filter(|_| is_spread);
    let backend = match environment.is_on(variables::OPS_ON_CPU) {
        true => Backend::Mpi,
        false => options.backend,
    };
    process::raise_limit(Resource::Nofile);
    let ours = hosts.iter().find(|host| host.is_local).map(|host| host.name.clone());
    let ranks: usize = hosts.iter().map(|host| host.ranks.len()).sum();
    let limit = getrlimit(Resource::Nofile).current;
    if let Some(problem) = too_few_files(&ours.unwrap_or_default(), limit, ranks + hosts.len()) {
        let (agents, info) = (Vec::new(), Vec::new());
        return Findings {
            agents,
            info,
            endpoints: Vec::new(),
            problems: vec![problem],
            notices: Vec::new(),
        };
    }
    let mut agents = Agents::start(hosts, options.check_timeout, |host| {
        login::command(host, options, executable)
    });
    let info: Vec<Option<HostInfo>> = agents.ask(|index| {
        let host = &hosts[index];
        let query = Query {
            directory: directory.clone(),
            mpirun: target.mpirun.filter(|_| is_spread || target.is_thorough).map(Into::into),
            gpus: target.is_thorough || devices::must_count(backend, host.ranks.len(), is_spread),
            folders: target.uses_mpi,
            verbs: options.use_infiniband,
            packages: target.is_thorough,
            limit: options.check_timeout / 2,
        };
        Some(Request::Probe(login::forwarded(host, environment), query))
    });

    let answered = hosts.iter().zip(&info).filter_map(|(host, it)| Some((host, it.as_ref()?)));
    let answered: Vec<_> = answered.collect();
    agents.problems.extend(compare(
        &answered,
        directory,
        target.mpirun.filter(|_| target.uses_mpi),
    ));
    let endpoints = match answered.len() {
        0 | 1 => vec![None; hosts.len()],
        _ => network::choose(&mut agents, &info, options, target.uses_mpi),
    };
    let Agents { handles: agents, mut problems, .. } = agents;
    let workers: Vec<_> = answered.into_iter().filter(|(host, _)| !host.ranks.is_empty()).collect();
    if options.use_infiniband {
        problems.extend(workers.iter().flat_map(|(host, it)| devices::infiniband(host, it)));
    }
    let (refusals, notices) = devices::gpus(backend, &workers);
    problems.extend(refusals);
    Findings { agents, info, endpoints, problems, notices }
}

/// For a process that serves so many ranks and hosts.
fn too_few_files(host: &str, limit: Option<u64>, served: usize) -> Option<Problem> {
    let needed = BASE_FILES + FILES_EACH * served as u64;
    limit.filter(|&limit| limit < needed).map(|limit| Problem::OpenFiles {
        host: host.into(),
        limit,
        needed,
    })
}

/// As the shell spells it, since hosts may agree on a symlink's name but not on its target.
fn working_directory(environment: &Environment) -> Option<OsString> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let is_current = |path: &&OsString| identity(path.as_ref()) == identity(".".as_ref());
    let spelled = environment.get("PWD").filter(is_current).cloned();
    spelled.or(env::current_dir().ok().map(Into::into))
}

/// Every host needs the directory, enough descriptors, and to be listed once. For an `mpirun`, it
/// also needs the launching host's Open MPI, and a name of its own.
fn compare(
    answered: &[(&Host, &HostInfo)],
    directory: Option<OsString>,
    mpirun: Option<&Path>,
) -> Vec<Problem> {
    let local = answered.iter().find(|(host, _)| host.is_local);
    let ours = local.and_then(|(_, info)| info.mpi.clone()?.ok());
    let mut problems = Vec::new();
    for (index, (host, info)) in answered.iter().enumerate() {
        let name = || host.name.clone();
        if let (Err(reason), Some(path)) = (info.directory.clone(), directory.clone()) {
            problems.push(Problem::NoDirectory { host: name(), path: path.into(), reason });
        }
        problems.extend(too_few_files(&host.name, info.open_files, host.ranks.len()));
        match (info.mpi.clone(), ours.clone(), mpirun) {
            (Some(Err(reason)), _, Some(path)) => {
                problems.push(Problem::NoMpi { host: name(), path: path.into(), reason });
            }
            (Some(Ok(theirs)), Some(ours), Some(_)) if theirs != ours => {
                problems.push(Problem::Version { host: name(), of: "Open MPI", theirs, ours });
            }
            _ => {}
        }
        let twin = answered[..index].iter().find(|(_, other)| {
            other.hostname == info.hostname && (mpirun.is_some() || other.boot_id == info.boot_id)
        });
        if let Some((first, _)) = twin {
            let hostname = info.hostname.clone();
            problems.push(Problem::SameName { hosts: [first.name.clone(), name()], hostname });
        }
    }
    problems
}
