//! Which names mean the host that bfrun runs on.

use std::net::{IpAddr, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::bounded;

use crate::probe::network;
use crate::probe::system::hostname;
use crate::variables::Environment;

/// A name may be known only to ssh, and a resolver can take many seconds to give up on it.
const RESOLVE_LIMIT: Duration = Duration::from_millis(500);

/// A test of whether a name means this host, given the addresses that it is known to stand for.
pub fn matcher(environment: &Environment) -> impl Fn(&str, &[IpAddr]) -> bool {
    let full = hostname();
    let short = full.split('.').next().unwrap_or_default().into();
    let mut names = vec!["localhost".into(), short, full];
    names.extend(environment.text("SLURMD_NODENAME"));
    let addresses: Vec<_> = network::interfaces().iter().flat_map(|it| it.ips()).collect();
    move |name, resolved| {
        let is_ours = |address: &IpAddr| address.is_loopback() || addresses.contains(address);
        names.iter().any(|ours| ours.eq_ignore_ascii_case(name))
            || name.parse().is_ok_and(|address| is_ours(&address))
            || (!resolved.is_empty() && resolved.iter().all(is_ours))
    }
}

/// The addresses of each name, looked up all at once. A name that takes too long has none.
pub fn resolve(names: impl Iterator<Item = String>) -> Vec<Vec<IpAddr>> {
    let deadline = Instant::now() + RESOLVE_LIMIT;
    let look_up = |name: String| {
        let (sender, answer) = bounded(1);
        thread::spawn(move || {
            let found = (name, 0).to_socket_addrs().into_iter().flatten();
            sender.send(found.map(|socket| socket.ip()).collect())
        });
        answer
    };
    let answers: Vec<_> = names.map(look_up).collect();
    answers.iter().map(|answer| answer.recv_deadline(deadline).unwrap_or_default()).collect()
}
