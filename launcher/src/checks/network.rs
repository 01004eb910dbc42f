//! Chooses one address on each host, and proves that the hosts reach one another there.
//!
//! Unless the user names a network, routes decide. The launching host takes the address from which
//! it reaches the first other host, and each other host the address from which it reaches that one.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::Serialize;

use super::Problem;
use super::round::Rounds;
use crate::guard::Request;
use crate::hosts::Host;
use crate::options::ClusterOptions;
use crate::survey::network::{Beacon, Interface};
use crate::survey::{Answer, Facts};

/// In a larger job, a host tries the launching host and this many that follow it in the list.
const MOST_VISITS: usize = 32;
/// Time for a lost SYN to be sent twice more.
const VISIT_LIMIT: Duration = Duration::from_secs(4);

/// An item of `--network-interface`.
#[derive(Clone, Debug, PartialEq)]
pub enum Network {
    Name(String),
    Subnet(IpNet),
}

impl FromStr for Network {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_name = !text.is_empty() && !text.contains('/') && text.parse::<IpAddr>().is_err();
        match text.parse() {
            Ok(subnet) => Ok(Self::Subnet(subnet)),
            Err(_) if is_name => Ok(Self::Name(text.into())),
            Err(_) => Err("expected a name such as eth0, or a subnet such as 10.0.0.0/24"),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

/// A host's place on the chosen network.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Link {
    pub interface: String,
    pub address: IpAddr,
}

impl Link {
    /// A job of one host has no link, and meets on loopback.
    pub fn address_of(link: Option<&Self>) -> IpAddr {
        link.map_or(Ipv4Addr::LOCALHOST.into(), |link| link.address)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.interface, self.address)
    }
}

pub fn settle(
    rounds: &mut Rounds,
    facts: &[Option<Facts>],
    options: &ClusterOptions,
) -> Vec<Option<Link>> {
    let links = match &options.network_interface[..] {
        [] => by_route(rounds, facts),
        wanted => {
            let choose = |(host, facts): (&Host, &Option<Facts>)| {
                let link = by_choice(&host.name, wanted, &facts.as_ref()?.interfaces);
                link.map_err(|problem| rounds.problems.push(*problem)).ok()
            };
            rounds.hosts.iter().zip(facts).map(choose).collect()
        }
    };
    prove(rounds, &links, VISIT_LIMIT.min(options.check_timeout / 3));
    links
}

/// The first of the wanted networks on which the host has an address.
fn by_choice(host: &str, wanted: &[Network], all: &[Interface]) -> Result<Link, Box<Problem>> {
    let find = |network: &Network| {
        links(all).find(|link| match network {
            Network::Name(name) => link.interface == *name,
            Network::Subnet(subnet) => subnet.contains(&link.address),
        })
    };
    wanted.iter().find_map(find).ok_or_else(|| {
        let is_named = |it: &&Interface| wanted.contains(&Network::Name(it.name.clone()));
        let (host, usable) = (host.into(), links(all).collect());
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
fn links(all: &[Interface]) -> impl Iterator<Item = Link> {
    let up = all.iter().filter(|it| !it.is_down);
    up.flat_map(|it| it.ips().map(|address| Link { interface: it.name.clone(), address }))
        .filter(|link| !link.address.is_loopback())
}

fn by_route(rounds: &mut Rounds, facts: &[Option<Facts>]) -> Vec<Option<Link>> {
    let hosts = rounds.hosts;
    let answered = |is_local| {
        let mut all = hosts.iter().zip(facts).enumerate();
        all.find_map(|(i, (host, it))| {
            Some((i, it.as_ref().filter(|_| host.is_local() == is_local)?))
        })
    };
    let Some(((local, ours), (first, theirs))) = answered(true).zip(answered(false)) else {
        return vec![None; hosts.len()];
    };
    let known = theirs.ssh_address.iter().chain(&hosts[first].resolved).copied();
    let targets = candidates(&theirs.interfaces, &known.collect::<Vec<_>>(), &ours.interfaces);
    let link_of = |index: usize, sources: &[Option<IpAddr>]| {
        let all = &facts[index].as_ref()?.interfaces;
        sources.iter().flatten().find_map(|source| links(all).find(|it| it.address == *source))
    };
    let no_route = |rounds: &mut Rounds, from: usize, to: String| {
        rounds.problems.push(Problem::NoRoute { host: hosts[from].name.clone(), to });
    };

    let mut chosen = vec![None; hosts.len()];
    let sources = rounds.ask::<Vec<_>>(|i| (i == local).then(|| Request::Route(targets.clone())));
    let Some(anchor) = sources[local].as_ref().and_then(|sources| link_of(local, sources)) else {
        no_route(rounds, local, hosts[first].name.clone());
        return chosen;
    };
    let sources =
        rounds.ask::<Vec<_>>(|i| (i != local).then(|| Request::Route(vec![anchor.address])));
    for (index, sources) in sources.iter().enumerate() {
        let Some(sources) = sources else { continue };
        chosen[index] = link_of(index, sources);
        if chosen[index].is_none() {
            no_route(rounds, index, format!("{} at {}", hosts[local].name, anchor.address));
        }
    }
    chosen[local] = Some(anchor);
    chosen
}

/// Another host's addresses, likeliest first: those of the interface by which it is `known`, then
/// those on a subnet of ours. One that we hold too, as every docker0 does, is never among them.
fn candidates(theirs: &[Interface], known: &[IpAddr], ours: &[Interface]) -> Vec<IpAddr> {
    let ours = || ours.iter().flat_map(|it| &it.addresses);
    let mut all: Vec<_> = links(theirs).collect();
    all.retain(|link| ours().all(|it| it.addr() != link.address));
    let holder = |address: &IpAddr| all.iter().find(|it| it.address == *address);
    let preferred: Vec<_> =
        known.iter().filter_map(holder).map(|it| it.interface.clone()).collect();
    all.sort_by_key(|link| {
        let place = preferred.iter().position(|name| *name == link.interface);
        let is_neighbour = ours().any(|subnet| subnet.contains(&link.address));
        // Many builds of Open MPI lack IPv6.
        let is_ipv6 = link.address.is_ipv6();
        (place.unwrap_or(usize::MAX), is_ipv6, !known.contains(&link.address), !is_neighbour)
    });
    all.into_iter().map(|link| link.address).collect()
}

fn prove(rounds: &mut Rounds, links: &[Option<Link>], limit: Duration) {
    let hosts = rounds.hosts;
    let lit = rounds.ask::<Answer<Beacon>>(|i| Some(Request::Light(links[i].as_ref()?.address)));
    let mut beacons = Vec::new();
    for ((host, link), lit) in hosts.iter().zip(links).zip(lit) {
        beacons.push(lit.zip(link.clone()).and_then(|(lit, link)| {
            let failed = |reason| Problem::CannotListen { host: host.name.clone(), link, reason };
            lit.map_err(|reason| rounds.problems.push(failed(reason))).ok()
        }));
    }
    let targets = |from: usize| {
        let others = (1..hosts.len()).map(move |step| (step, (from + step) % hosts.len()));
        let others = others.filter(|(step, to)| *step <= MOST_VISITS || hosts[*to].is_local());
        others.filter_map(|(_, to)| Some((to, beacons[to].clone()?)))
    };
    let visits = rounds.ask::<Vec<Answer<()>>>(|from| {
        beacons[from].as_ref()?;
        Some(Request::Visit(targets(from).map(|(_, beacon)| beacon).collect(), limit))
    });
    for (from, visits) in visits.into_iter().enumerate() {
        for ((to, _), visit) in targets(from).zip(visits.unwrap_or_default()) {
            if let (Err(mut reason), Some(link)) = (visit, links[to].clone()) {
                if Link::address_of(links[from].as_ref()) == link.address {
                    reason = "both have that address, so this network does not join them".into();
                }
                let [host, to] = [from, to].map(|index| hosts[index].name.clone());
                rounds.problems.push(Problem::Unreachable { host, to, link, reason });
            }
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
