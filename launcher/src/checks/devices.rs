//! Whether each host has the GPUs and the InfiniBand that its ranks need.

use std::collections::HashSet;

use super::problem::Problem;
use crate::hosts::Host;
use crate::options::Backend;
use crate::probe::HostInfo;
use crate::probe::gpu::Gpus;
use crate::words::counted;

/// Open MPI asks for no limit at all. The defaults that break jobs are 64 KiB and 8 MiB.
const LEAST_LOCKED_MEMORY: u64 = 1 << 30;

/// Starting the driver can take seconds, and a lone rank has nothing to send.
pub fn must_count(backend: Backend, ranks: usize, is_spread: bool) -> bool {
    match backend {
        Backend::Auto => ranks > usize::from(!is_spread),
        Backend::Nccl => ranks > 0,
        Backend::Mpi => false,
    }
}

/// The refusals under `nccl`, and under `auto` at most one notice, however many hosts fall short.
pub fn gpus(backend: Backend, hosts: &[(&Host, &HostInfo)]) -> (Vec<Problem>, Vec<String>) {
    let (mut problems, mut shortages) = (Vec::new(), Vec::new());
    let has_gpus = |info: &HostInfo| matches!(&info.gpus, Some(Gpus::Working { uuids, .. }) if !uuids.is_empty());
    let is_for_cpus = !hosts.iter().any(|(_, info)| has_gpus(info));
    for (host, info) in hosts.iter().filter(|_| backend != Backend::Mpi) {
        let (name, ranks) = (&host.name, host.ranks.len());
        let (gpus, detail) = match &info.gpus {
            None => continue,
            Some(Gpus::NoDriver) => (0, " (it has no NVIDIA driver)".into()),
            Some(Gpus::Broken { reason }) => (0, format!(" (its driver is broken: {reason})")),
            Some(Gpus::Working { uuids, .. }) => (HashSet::<_>::from_iter(uuids).len(), "".into()),
        };
        let counts = [counted(ranks, "rank"), counted(gpus, "GPU")].join(" but ");
        let shortage = format!("{name} has {counts}{detail}");
        match backend {
            _ if ranks <= gpus => {}
            Backend::Nccl => problems.push(Problem::TooFewGpus { host: name.clone(), shortage }),
            _ if is_for_cpus && !matches!(info.gpus, Some(Gpus::Broken { .. })) => {}
            _ => shortages.push(shortage.split_whitespace().collect::<Vec<_>>().join(" ")),
        }
    }
    let notice = shortages.first().map(|first| {
        let others = match shortages.len() - 1 {
            0 => String::new(),
            more => format!(", and GPUs are short on {} too", counted(more, "other host")),
        };
        format!("{first}{others}, so tensors travel through host memory rather than NCCL")
    });
    (problems, notice.into_iter().collect())
}

pub fn infiniband(host: &Host, info: &HostInfo) -> Vec<Problem> {
    let (host, ports) = (&host.name, &info.infiniband.ports);
    let mut problems = Vec::new();
    if !ports.iter().any(|port| port.state == "ACTIVE") {
        problems.push(Problem::NoActivePort { host: host.clone(), ports: ports.clone() });
    }
    if let Some(Err(reason)) = info.verbs.clone() {
        problems.push(Problem::NoVerbs { host: host.clone(), reason });
    }
    if let Some(limit @ ..LEAST_LOCKED_MEMORY) = info.infiniband.locked_memory_limit {
        problems.push(Problem::LockedMemory { host: host.clone(), limit });
    }
    problems
}
