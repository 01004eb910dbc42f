//! Which hosts the job has, and which ranks each one runs.

mod error;
mod list;
mod local;
mod slurm;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::ops::Range;

use bluefog_control::Rank;

use crate::options::ClusterOptions;
use crate::probe::system::hostname;
use crate::variables::Environment;
use error::{HOSTFILE_LIMIT, HostError, Result};
use list::Entry;

/// How bfrun starts a process on a host.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Local,
    Ssh,
    Srun,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    pub ranks: Range<Rank>,
    pub access: Access,
    /// Whether it is the launching host.
    pub is_local: bool,
    /// What the name resolves to on the launching host.
    pub resolved: Vec<IpAddr>,
    /// What srun must be told, to give the agent all that the job has there.
    pub srun_flags: Vec<String>,
}

impl Host {
    /// Such as `b: ranks 2-3`.
    pub fn describe(&self) -> String {
        let Range { start, end } = self.ranks;
        match end - start {
            0 => format!("{}: no ranks", self.name),
            1 => format!("{}: rank {start}", self.name),
            _ => format!("{}: ranks {start}-{}", self.name, end - 1),
        }
    }
}

/// The hosts in the order of their ranks. Exactly one is local: the last, if it has no ranks.
///
/// Without `ranks`, every slot gets one. Without `may_ask`, neither Slurm nor a name server is
/// contacted, so another name for this host passes for another host.
///
/// The ranks of the hosts named in `lost` go to spare slots, as far as there are any.
pub fn place(
    options: &ClusterOptions,
    ranks: Option<usize>,
    lost: &[String],
    environment: &Environment,
    may_ask: bool,
) -> Result<Vec<Host>> {
    let allocation = slurm::allocation(environment);
    let (mut entries, allocation) = match listed(options)? {
        // An unreadable allocation is no obstacle to hosts that the user names.
        Some(mut listed) => {
            listed.retain(|entry| !lost.contains(&entry.name));
            let slots =
                if lost.is_empty() { usize::MAX } else { listed.iter().map(|it| it.slots).sum() };
            (fill(listed, ranks.map(|ranks| ranks.min(slots)))?, allocation.unwrap_or_default())
        }
        None => {
            let allocation = allocation?;
            (unlisted(&allocation, ranks, environment)?, allocation)
        }
    };
    entries.retain(|entry| entry.slots > 0 && !lost.contains(&entry.name));

    let is_this_host = local::matcher(environment);
    let mut resolved = vec![Vec::new(); entries.len()];
    let is_spread = entries.iter().any(|entry| !is_this_host(&entry.name, &[]));
    if may_ask && is_spread {
        resolved = local::resolve(entries.iter().map(|entry| entry.name.clone()));
    }
    let nodes: HashMap<_, _> = allocation.iter().map(|node| (&node.entry.name, node)).collect();
    let own_gpus = slurm::own_gpus(environment);
    let must_ask = may_ask && (is_spread || own_gpus.is_some());
    let gpus = must_ask.then(|| slurm::gpus(&allocation, environment, options.check_timeout));
    let (gpus, mut hosts) = (gpus.unwrap_or_default(), Vec::<Host>::new());
    for (Entry { name, user, slots }, resolved) in entries.into_iter().zip(resolved) {
        let (is_local, node) = (is_this_host(&name, &resolved), nodes.get(&name));
        // An agent that bfrun started by itself would have only the GPUs of bfrun's task.
        let is_confined =
            own_gpus.zip(gpus.get(&name)).is_some_and(|(own, all)| own < slurm::count(all));
        let access = match node {
            Some(_) if !is_local || is_confined => Access::Srun,
            _ if is_local => Access::Local,
            _ => Access::Ssh,
        };
        let group = node.and_then(|node| node.group).map(|it| format!("--het-group={it}"));
        let srun_flags = group.into_iter().chain(gpus.get(&name).map(|it| format!("--gres={it}")));
        let (ranks, srun_flags) = (0..slots, srun_flags.collect());
        match is_local.then(|| hosts.iter_mut().find(|host| host.is_local)).flatten() {
            Some(first) => first.ranks.end += slots,
            None => hosts.push(Host { name, user, ranks, access, is_local, resolved, srun_flags }),
        }
    }
    if !hosts.iter().any(|host| host.is_local) {
        let (name, access, (user, resolved, srun_flags)) =
            (hostname(), Access::Local, Default::default());
        hosts.push(Host { name, user, ranks: 0..0, access, is_local: true, resolved, srun_flags });
    }
    number_ranks(&mut hosts);
    Ok(hosts)
}

/// Gives the launching host's ranks the lowest numbers.
pub fn put_local_first(hosts: &mut [Host]) {
    hosts.sort_by_key(|host| !host.is_local);
    number_ranks(hosts);
}

fn number_ranks(hosts: &mut [Host]) {
    let mut next = 0;
    for host in hosts {
        host.ranks = next..next + host.ranks.len();
        next = host.ranks.end;
    }
}

fn listed(options: &ClusterOptions) -> Result<Option<Vec<Entry>>> {
    let (entries, source) = match options.hostfile.clone() {
        Some(path) => {
            let unreadable = |source| HostError::Unreadable { path: path.clone(), source };
            let mut bytes = Vec::new();
            let file = File::open(&path).map(|file| file.take(HOSTFILE_LIMIT + 1));
            if file.and_then(|mut it| it.read_to_end(&mut bytes)).map_err(unreadable)? as u64
                > HOSTFILE_LIMIT
            {
                return Err(HostError::TooLong(path));
            }
            let source = path.display().to_string();
            (list::parse_file(&bytes).map_err(|entry| HostError::Line { path, entry })?, source)
        }
        None if options.hosts.is_empty() => return Ok(None),
        None => (list::parse_list(&options.hosts.join(",")).map_err(HostError::List)?, "-H".into()),
    };
    if entries.is_empty() { Err(HostError::Empty(source)) } else { Ok(Some(entries)) }
}

/// Fills the hosts in order, and leaves each with only the slots that are taken.
fn fill(mut entries: Vec<Entry>, ranks: Option<usize>) -> Result<Vec<Entry>> {
    let slots = entries.iter().map(|entry| entry.slots).sum();
    let mut ranks = ranks.unwrap_or(slots);
    if ranks > slots {
        return Err(HostError::TooFewSlots { ranks, slots });
    }
    for entry in &mut entries {
        entry.slots = entry.slots.min(ranks);
        ranks -= entry.slots;
    }
    Ok(entries)
}

/// Slurm's nodes, or else this host. Neither limits the number of ranks.
fn unlisted(
    allocation: &[slurm::Node],
    ranks: Option<usize>,
    environment: &Environment,
) -> Result<Vec<Entry>> {
    slurm::refuse_copies(environment)?;
    let copies = environment.text("WORLD_SIZE").and_then(|text| text.parse().ok());
    if let Some(copies @ 2..) = copies.filter(|_| environment.get("RANK").is_some()) {
        return Err(HostError::Pods(copies));
    }
    let mut entries: Vec<_> = allocation.iter().map(|node| node.entry.clone()).collect();
    if entries.is_empty() {
        entries.push(Entry { name: "localhost".into(), user: None, slots: 1 });
    }
    if let Some(ranks) = ranks {
        slurm::share(&mut entries, ranks);
    }
    Ok(entries)
}
