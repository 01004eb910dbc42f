//! Parsers for the values that flags, hostfiles and Slurm's variables share.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

/// Open MPI counts a host's ranks in 16 bits, and no job without it needs more.
pub const MAX_RANKS: usize = 65_535;

/// A number of ranks or slots.
pub fn parse_count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("expected a whole number from 1 to {MAX_RANKS}"))
}

pub fn parse_host(name: &str) -> Result<String, String> {
    match parse_word("a host name", name, "._-")?.bytes().all(|byte| byte.is_ascii_digit()) {
        true => Err("a number is not a host name".into()),
        false => Ok(name.into()),
    }
}

/// A host, or an IPv6 address in brackets, and a port.
pub fn parse_contact(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
    let is_valid = !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0);
    is_valid.then(|| text.trim().into()).ok_or("expected a host and a port, such as node1:29400")
}

/// Directory services put `@` and `\` in names.
pub fn parse_user(user: &str) -> Result<String, String> {
    parse_word("a user name", user, "._-@\\")
}

/// Letters, digits and `punctuation`, which no program could take for a flag.
pub fn parse_word(kind: &str, word: &str, punctuation: &str) -> Result<String, String> {
    match word.chars().find(|c| !c.is_ascii_alphanumeric() && !punctuation.contains(*c)) {
        _ if word.is_empty() => Err(format!("{kind} is missing")),
        _ if word.starts_with('-') => Err(format!("{kind} cannot start with '-'")),
        Some(stray) => Err(format!("{kind} cannot contain {stray:?}")),
        None => Ok(word.into()),
    }
}

/// An item of `--network-interface`.
#[derive(Clone, Debug, PartialEq)]
pub enum Network {
    Name(String),
    Subnet(IpNet),
}

pub fn parse_network(text: &str) -> Result<Network, &'static str> {
    let text = text.trim();
    let is_name = !text.is_empty() && !text.contains('/') && text.parse::<IpAddr>().is_err();
    match text.parse() {
        Ok(subnet) => Ok(Network::Subnet(subnet)),
        Err(_) if is_name => Ok(Network::Name(text.into())),
        Err(_) => Err("expected a name such as eth0, or a subnet such as 10.0.0.0/24"),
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
