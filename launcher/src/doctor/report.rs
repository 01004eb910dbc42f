//! The doctor's findings, as JSON and as text. docs/checks.md lists the keys.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::diagnosis::Diagnosis;
use crate::hosts::{Access, Host};
use crate::probe::HostInfo;
use crate::probe::gpu::Gpus;
use crate::probe::network::Endpoint;
use crate::probe::software::Packages;
use crate::protocol::VERSION;
use crate::words::{bytes, counted, listed};

pub struct Report {
    /// A host that did not answer has no `HostInfo`.
    pub hosts: Vec<(Host, Option<HostInfo>, Option<Endpoint>)>,
    pub exchanges: Vec<Exchange>,
    pub notices: Vec<String>,
    pub problems: Vec<Diagnosis>,
}

/// `exchange.py` prints all but the hosts.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    #[serde(default)]
    pub hosts: [String; 2],
    latency_us: f64,
    /// In each direction at once.
    megabytes_per_second: f64,
}

impl Report {
    pub fn json(&self) -> Value {
        let local = self.hosts.iter().find(|(host, ..)| host.is_local);
        let ours = local.and_then(|(.., endpoint)| endpoint.as_ref());
        let address = (self.hosts.len() == 1 || ours.is_some()).then(|| Endpoint::address_of(ours));
        let hosts = self.hosts.iter().map(|(host, info, endpoint)| {
            json!({"name": host.name, "access": host.access, "ranks": host.ranks.len(),
                "network": endpoint, "found": info.as_ref().map(found)})
        });
        json!({"ok": self.problems.is_empty(), "launcher_address": address,
            "hosts": Value::from_iter(hosts), "exchanges": self.exchanges,
            "notices": self.notices, "problems": self.problems})
    }
}

fn found(info: &HostInfo) -> Value {
    let (mpi, Packages { python, bluefog, torch, nccl }) = versions(info);
    // An agent of any other version is asked nothing.
    let versions = json!({"bfrun": VERSION, "mpi": mpi, "python": python, "bluefog": bluefog,
        "torch": torch, "nccl": nccl});
    json!({"hostname": info.hostname, "cores": info.cores, "versions": versions, "gpus": info.gpus,
        "shared_memory_bytes": info.shared_memory, "infiniband": info.infiniband,
        "interfaces": info.interfaces})
}

fn versions(info: &HostInfo) -> (Option<String>, Packages) {
    let packages = info.packages.clone().and_then(Result::ok).unwrap_or_default();
    (info.mpi.clone().and_then(Result::ok), packages)
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (host, info, endpoint) in &self.hosts {
            let access = match host.access {
                Access::Local => "this host",
                Access::Ssh => "by ssh",
                Access::Srun => "by srun",
            };
            writeln!(f, "{} ({access}): {}", host.name, counted(host.ranks.len(), "rank"))?;
            let rows = info.as_ref().map(|info| rows(info, endpoint.as_ref()));
            writeln!(f, "{}", rows.as_deref().unwrap_or("  did not answer\n"))?;
        }
        for Exchange { hosts: [a, b], latency_us, megabytes_per_second } in &self.exchanges {
            let figures = format!("{latency_us:.0} us, {megabytes_per_second:.0} MB/s each way");
            writeln!(f, "exchange between {a} and {b}: {figures}")?;
        }
        self.notices.iter().try_for_each(|notice| writeln!(f, "notice: {notice}"))?;
        self.problems.iter().try_for_each(|problem| problem.fmt(f))?;
        writeln!(f, "found {}", counted(self.problems.len(), "problem"))
    }
}

fn rows(info: &HostInfo, endpoint: Option<&Endpoint>) -> String {
    let (mpi, Packages { python, bluefog, torch, nccl }) = versions(info);
    let or_none = |text: Option<String>| text.unwrap_or("not found".into());
    let (gpus, driver) = match &info.gpus {
        Some(Gpus::Working { driver, cuda, uuids }) => {
            let driver = driver.as_deref().unwrap_or("of unknown version");
            (uuids.len(), Some(format!("{driver}, for CUDA {cuda}")))
        }
        Some(Gpus::Broken { reason }) => (0, Some(format!("broken: {reason}"))),
        Some(Gpus::NoDriver) | None => (0, None),
    };
    let rows = [
        ("host name", info.hostname.clone()),
        ("network", endpoint.map_or("none chosen".into(), Endpoint::to_string)),
        ("cores", info.cores.to_string()),
        ("/dev/shm", or_none(info.shared_memory.map(bytes))),
        ("bfrun", VERSION.into()),
        ("bluefog-rs", or_none(bluefog)),
        ("Open MPI", or_none(mpi)),
        ("Python", or_none(python)),
        ("torch", or_none(torch)),
        ("NCCL", or_none(nccl)),
        ("NVIDIA driver", or_none(driver)),
        ("GPUs", gpus.to_string()),
        ("InfiniBand", listed(&info.infiniband.ports, ", ")),
        ("locked memory", info.infiniband.locked_memory_limit.map_or("unlimited".into(), bytes)),
    ];
    rows.map(|(label, value)| format!("  {label:<15}{value}\n")).concat()
}
