//! What the checks can find wrong: what failed, why, and what to try.

use std::path::PathBuf;
use std::time::Duration;

use crate::agent::AgentError;
use crate::diagnosis::{Diagnose, Diagnosis};
use crate::hosts::Access;
use crate::probe::infiniband::Port;
use crate::probe::network::{Endpoint, Interface};
use crate::process::Exit;
use crate::values::Network;
use crate::words::{bytes, listed};

const SAME_INSTALLATION: &str =
    "install the same bluefog-rs at the same path on every host, or on a shared file system";
const CHOOSE_NETWORK: &str = "choose another network with --network-interface NAME or SUBNET";

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot start bfrun on {host}")]
    Silent { host: String, access: Access, error: AgentError, limit: Duration },
    #[error("{host} has another version of {of}")]
    Version { host: String, of: &'static str, theirs: String, ours: String },
    #[error("cannot enter {} on {host}", path.display())]
    NoDirectory { host: String, path: PathBuf, reason: String },
    #[error("cannot use {} on {host}", path.display())]
    NoMpi { host: String, path: PathBuf, reason: String },
    #[error("{} and {} are both called {hostname}", hosts[0], hosts[1])]
    SameName { hosts: [String; 2], hostname: String },
    #[error("{host} has no address on {}", listed(wanted, " or "))]
    NotOnNetwork { host: String, wanted: Vec<Network>, usable: Vec<Endpoint> },
    #[error("cannot use the interface {} of {host}", interface.name)]
    Unusable { host: String, interface: Interface, master: Option<String>, usable: Vec<Endpoint> },
    #[error("{host} has no route to {to}")]
    NoRoute { host: String, to: String },
    #[error("{host} cannot listen on {endpoint}")]
    CannotListen { host: String, endpoint: Endpoint, reason: String },
    #[error("{host} cannot reach {to} on {endpoint}")]
    Unreachable { host: String, to: String, endpoint: Endpoint, reason: String },
    #[error("--backend nccl needs a GPU for each rank on {host}")]
    TooFewGpus { host: String, shortage: String },
    #[error("{host} has no active InfiniBand port")]
    NoActivePort { host: String, ports: Vec<Port> },
    #[error("{host} lacks InfiniBand's library")]
    NoVerbs { host: String, reason: String },
    #[error("a process on {host} may open only {limit} files, but this job needs {needed}")]
    OpenFiles { host: String, limit: u64, needed: u64 },
    #[error("ranks on {host} may lock only {} of memory", bytes(*limit))]
    LockedMemory { host: String, limit: u64 },
}

impl Problem {
    /// The other host that cannot be reached, if that is the problem.
    pub fn silent_host(&self) -> Option<String> {
        match self {
            Self::Silent { host, access, .. } if *access != Access::Local => Some(host.clone()),
            _ => None,
        }
    }
}

impl Diagnose for Problem {
    fn diagnose(&self) -> Diagnosis {
        let problem = Diagnosis::new(self);
        match self {
            Self::Silent { access, error, limit, .. } => {
                let hint = agent_hint(*access, error).map(String::from);
                Diagnosis { hint, ..problem.cause(agent_cause(*access, error, *limit)) }
            }
            Self::Version { theirs, ours, .. } => problem
                .cause(format!("it has {theirs}, and the launching host has {ours}"))
                .hint(SAME_INSTALLATION),
            Self::NoDirectory { reason, .. } => problem
                .cause(reason)
                .hint("ranks run in bfrun's working directory; start from one that every host has"),
            Self::NoMpi { reason, .. } => problem.cause(reason).hint(SAME_INSTALLATION),
            Self::SameName { .. } => problem
                .cause("ranks and GPUs are counted for each host, which is known by that name")
                .hint(
                    "list each host under one name only, and give different hosts different \
                    host names",
                ),
            Self::NotOnNetwork { usable, .. } => {
                problem.cause(format!("it has {}", listed(usable, ", "))).hint(
                    "where names differ between hosts, list them all (`eth0,ens3`), give a \
                    subnet, or leave --network-interface out",
                )
            }
            Self::Unusable { master: Some(master), .. } => problem
                .cause(format!("it has no address, because it is part of {master}"))
                .hint(format!("name {master} instead in --network-interface")),
            Self::Unusable { interface, usable, .. } => problem
                .cause(match interface.is_down {
                    true => "it is down",
                    false => "it has no address that another host could reach",
                })
                .hint(format!("that host has {}", listed(usable, ", "))),
            Self::NoRoute { .. } => problem
                .cause("the launching host and the others must reach one another directly")
                .hint(format!("run bfrun on one of the hosts, or {CHOOSE_NETWORK}")),
            Self::CannotListen { reason, .. } => problem.cause(reason).hint(CHOOSE_NETWORK),
            Self::Unreachable { reason, .. } => problem.cause(reason).hint(format!(
                "allow TCP between the hosts on all ports above 1023, or {CHOOSE_NETWORK}"
            )),
            Self::TooFewGpus { shortage, .. } => problem.cause(shortage).hint(
                "start fewer ranks there, widen CUDA_VISIBLE_DEVICES, or go through host memory \
                with --backend auto or BLUEFOG_OPS_ON_CPU=1",
            ),
            Self::NoActivePort { ports, .. } => match &ports[..] {
                [] => problem.cause("/sys/class/infiniband lists no device"),
                ports => problem.cause(listed(ports, ", ")),
            }
            .hint(
                "see `ibstat`: DOWN means no link, and INIT no subnet manager; without \
                --use-infiniband the job uses TCP",
            ),
            Self::NoVerbs { reason, .. } => problem
                .cause(reason)
                .hint("install rdma-core, or libibverbs1 and ibverbs-providers"),
            Self::OpenFiles { .. } => problem.hint(
                "raise the hard limit of `ulimit -n`, in /etc/security/limits.conf or by \
                `docker run --ulimit nofile=`",
            ),
            Self::LockedMemory { .. } => {
                problem.cause("InfiniBand locks the memory that it transfers").hint(
                    "set memlock to unlimited, in /etc/security/limits.conf, by \
                    LimitMEMLOCK=infinity for sshd or slurmd, or by \
                    `docker run --ulimit memlock=-1`",
                )
            }
        }
    }
}

fn agent_cause(access: Access, error: &AgentError, limit: Duration) -> String {
    let program = match access {
        Access::Local => "its agent",
        Access::Ssh => "ssh",
        Access::Srun => "srun",
    };
    match error {
        AgentError::NotStarted(error) => format!("cannot run {program}: {error}"),
        AgentError::Ended(exit, stderr) => format!("{program} {exit}{stderr}"),
        AgentError::TimedOut(stderr) => {
            format!("{program} gave no answer within {} s{stderr}", limit.as_secs_f32())
        }
        AgentError::Garbled(error) => format!("its answer makes no sense: {error}"),
    }
}

fn agent_hint(access: Access, error: &AgentError) -> Option<&'static str> {
    Some(match (access, error) {
        (Access::Local, AgentError::TimedOut(_)) => "--check-timeout allows more time",
        (Access::Local, _) => return None,
        (Access::Ssh, AgentError::NotStarted(_)) => "install OpenSSH's client",
        (Access::Srun, AgentError::NotStarted(_)) => "put Slurm's commands on PATH",
        (_, AgentError::TimedOut(_)) => {
            "check that the host is up; --check-timeout allows more time"
        }
        (Access::Ssh, error) if error.was_turned_away() => {
            "an sshd hung up each time; see whether the host is up, and MaxStartups on any jump host"
        }
        // ssh's own failures. Any other code is the remote shell's.
        (Access::Ssh, AgentError::Ended(Exit::Code(255), words)) if words.contains("Host key") => {
            "log in once with ssh, to check and accept the host's key"
        }
        (Access::Ssh, AgentError::Ended(Exit::Code(255), _)) => {
            "`ssh HOST true` must work without a prompt; see ssh-copy-id, --ssh-port, --ssh-user \
             and --ssh-identity-file"
        }
        (Access::Srun, AgentError::Ended(Exit::Code(1), _)) => {
            "`srun --nodelist=HOST true` must work in this allocation"
        }
        _ => SAME_INSTALLATION,
    })
}
