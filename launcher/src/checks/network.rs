//! Chooses one address on each host, and tests that the hosts reach one another there.
//!
//! Unless the user names a network, routes decide. The launching host takes the address from which
//! it reaches the first other host, and each other host the address from which it reaches that one.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use super::agents::Agents;
use super::problem::Problem;
use crate::hosts::Host;
use crate::options::ClusterOptions;
use crate::probe::HostInfo;
use crate::probe::network::{Endpoint, Interface, Listener};
use crate::protocol::Request;
use crate::values::Network;

/// In a larger job, a host connects to the launching host and this many that follow it in the list.
const MOST_PEERS: usize = 32;
/// Time for a lost SYN to be sent twice more.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);

pub fn choose(
    agents: &mut Agents,
    info: &[Option<HostInfo>],
    options: &ClusterOptions,
    uses_mpi: bool,
) -> Vec<Option<Endpoint>> {
    let endpoints = match &options.network_interface[..] {
        [] => by_route(agents, info),
        wanted => {
            let find = |(host, info): (&Host, &Option<HostInfo>)| {
                let endpoint = by_choice(&host.name, wanted, &info.as_ref()?.interfaces);
                endpoint.map_err(|problem| agents.problems.push(*problem)).ok()
            };
            agents.hosts.iter().zip(info).map(find).collect()
        }
    };
    test_connections(agents, &endpoints, CONNECT_LIMIT.min(options.check_timeout / 3), uses_mpi);
    endpoints
}

/// The first of the wanted networks on which the host has an address.
fn by_choice(host: &str, wanted: &[Network], all: &[Interface]) -> Result<Endpoint, Box<Problem>> {
    let find = |network: &Network| {
        endpoints(all).find(|endpoint| match network {
            Network::Name(name) => endpoint.interface == *name,
            Network::Subnet(subnet) => subnet.contains(&endpoint.address),
        })
    };
    wanted.iter().find_map(find).ok_or_else(|| {
        let is_named = |it: &&Interface| wanted.contains(&Network::Name(it.name.clone()));
        let (host, usable) = (host.into(), endpoints(all).collect());
        Box::new(match all.iter().find(is_named) {
            Some(it) => {
                let master = outermost_master(it, all);
                Problem::Unusable { host, interface: it.clone(), master, usable }
            }
            None => Problem::NotOnNetwork { host, wanted: wanted.into(), usable },
        })
    })
}

/// A port may sit in a bond that sits in a bridge.
fn outermost_master(interface: &Interface, all: &[Interface]) -> Option<String> {
    let name = interface.master.as_ref()?;
    let empty = all.iter().find(|it| it.name == *name && it.addresses.is_empty());
    empty.and_then(|master| outermost_master(master, all)).or(Some(name.clone()))
}

/// Every address at which another host might reach this one.
fn endpoints(all: &[Interface]) -> impl Iterator<Item = Endpoint> {
    let up = all.iter().filter(|it| !it.is_down);
    up.flat_map(|it| it.ips().map(|address| Endpoint { interface: it.name.clone(), address }))
        .filter(|endpoint| !endpoint.address.is_loopback())
}

fn by_route(agents: &mut Agents, info: &[Option<HostInfo>]) -> Vec<Option<Endpoint>> {
    let hosts = agents.hosts;
    let answered = |is_local| {
        let mut all = hosts.iter().zip(info).enumerate();
        all.find_map(|(i, (host, it))| {
            Some((i, it.as_ref().filter(|_| host.is_local == is_local)?))
        })
    };
    let Some(((local, ours), (first, theirs))) = answered(true).zip(answered(false)) else {
        return vec![None; hosts.len()];
    };
    let known = theirs.ssh_address.iter().chain(&hosts[first].resolved).copied();
    let targets = candidates(&theirs.interfaces, &known.collect::<Vec<_>>(), &ours.interfaces);
    let endpoint_of = |index: usize, sources: &[Option<IpAddr>]| {
        let all = &info[index].as_ref()?.interfaces;
        sources.iter().flatten().find_map(|source| endpoints(all).find(|it| it.address == *source))
    };
    let no_route = |agents: &mut Agents, from: usize, to: String| {
        agents.problems.push(Problem::NoRoute { host: hosts[from].name.clone(), to });
    };

    let mut chosen = vec![None; hosts.len()];
    let sources = agents.ask::<Vec<_>>(|i| (i == local).then(|| Request::Route(targets.clone())));
    let Some(launcher) = sources[local].as_ref().and_then(|sources| endpoint_of(local, sources))
    else {
        no_route(agents, local, hosts[first].name.clone());
        return chosen;
    };
    let sources =
        agents.ask::<Vec<_>>(|i| (i != local).then(|| Request::Route(vec![launcher.address])));
    for (index, sources) in sources.iter().enumerate() {
        let Some(sources) = sources else { continue };
        chosen[index] = endpoint_of(index, sources);
        if chosen[index].is_none() {
            no_route(agents, index, format!("{} at {}", hosts[local].name, launcher.address));
        }
    }
    chosen[local] = Some(launcher);
    chosen
}

/// Another host's addresses, likeliest first: those of the interface by which it is `known`, then
/// those on a subnet of ours. One that we hold too, as every docker0 does, is never among them.
fn candidates(theirs: &[Interface], known: &[IpAddr], ours: &[Interface]) -> Vec<IpAddr> {
    let ours = || ours.iter().flat_map(|it| &it.addresses);
    let mut all: Vec<_> = endpoints(theirs).collect();
    all.retain(|endpoint| ours().all(|it| it.addr() != endpoint.address));
    let holder = |address: &IpAddr| all.iter().find(|it| it.address == *address);
    let preferred: Vec<_> =
        known.iter().filter_map(holder).map(|it| it.interface.clone()).collect();
    all.sort_by_key(|endpoint| {
        let place = preferred.iter().position(|name| *name == endpoint.interface);
        let is_neighbour = ours().any(|subnet| subnet.contains(&endpoint.address));
        // Many builds of Open MPI lack IPv6.
        let is_ipv6 = endpoint.address.is_ipv6();
        (place.unwrap_or(usize::MAX), is_ipv6, !known.contains(&endpoint.address), !is_neighbour)
    });
    all.into_iter().map(|endpoint| endpoint.address).collect()
}

/// The TCP link allows a host that nobody can dial, if it can dial all others. MPI does not.
fn test_connections(
    agents: &mut Agents,
    endpoints: &[Option<Endpoint>],
    limit: Duration,
    uses_mpi: bool,
) {
    let hosts = agents.hosts;
    let replies = agents
        .ask::<Result<Listener, String>>(|i| Some(Request::Listen(endpoints[i].as_ref()?.address)));
    let mut listeners = Vec::new();
    for ((host, endpoint), reply) in hosts.iter().zip(endpoints).zip(replies) {
        listeners.push(reply.zip(endpoint.clone()).and_then(|(reply, endpoint)| {
            let failed =
                |reason| Problem::CannotListen { host: host.name.clone(), endpoint, reason };
            reply.map_err(|reason| agents.problems.push(failed(reason))).ok()
        }));
    }
    let targets = |from: usize| {
        let others = (1..hosts.len()).map(move |step| (step, (from + step) % hosts.len()));
        let others = others.filter(|(step, to)| *step <= MOST_PEERS || hosts[*to].is_local);
        others.filter_map(|(_, to)| Some((to, listeners[to].clone()?)))
    };
    let results = agents.ask::<Vec<Result<(), String>>>(|from| {
        listeners[from].as_ref()?;
        Some(Request::Connect(targets(from).map(|(_, listener)| listener).collect(), limit))
    });
    let results = results.into_iter().enumerate().flat_map(|(from, results)| {
        targets(from).zip(results.unwrap_or_default()).map(move |((to, _), it)| (from, to, it))
    });
    let results: Vec<_> = results.collect();
    let reached: HashSet<_> = results.iter().filter(|it| it.2.is_ok()).map(|it| it.1).collect();
    let shielded: Vec<_> = (0..hosts.len()).filter(|host| !reached.contains(host)).collect();
    let is_allowed = |to: usize| shielded == [to] && !hosts[to].is_local && !uses_mpi;
    for (from, to, result) in results.into_iter().filter(|it| !is_allowed(it.1)) {
        if let (Err(mut reason), Some(endpoint)) = (result, endpoints[to].clone()) {
            if Endpoint::address_of(endpoints[from].as_ref()) == endpoint.address {
                reason = "both have that address, so this network does not join them".into();
            }
            let [host, to] = [from, to].map(|index| hosts[index].name.clone());
            agents.problems.push(Problem::Unreachable { host, to, endpoint, reason });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interfaces(all: &[(&str, &str)]) -> Vec<Interface> {
        let interface = |(name, addresses): &(&str, &str)| Interface {
            name: name.to_string(),
            addresses: addresses.split(' ').map(|it| it.parse().unwrap()).collect(),
            ..Interface::default()
        };
        all.iter().map(interface).collect()
    }

    #[test]
    fn loopback_and_shared_addresses_never_lead_to_a_host() {
        let ours = interfaces(&[("docker0", "172.17.0.1/16"), ("eth0", "10.0.0.1/24")]);
        let theirs = interfaces(&[
            ("br-1", "172.18.0.1/16"),
            ("docker0", "172.17.0.1/16"),
            ("ens3", "10.0.0.2/24"),
            ("ib0", "10.1.0.2/24 fd00::2/64"),
            ("lo", "127.0.0.1/8"),
        ]);
        let order = |known: &str| {
            let all = candidates(&theirs, &[known.parse().unwrap()], &ours);
            all.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
        };
        for decoy in ["127.0.0.1", "172.17.0.1", "203.0.113.1"] {
            assert_eq!(order(decoy), "10.0.0.2 172.18.0.1 10.1.0.2 fd00::2");
        }
        assert_eq!(order("fd00::2"), "10.1.0.2 fd00::2 10.0.0.2 172.18.0.1");
    }
}
