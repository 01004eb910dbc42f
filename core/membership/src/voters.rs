//! Which members vote on the log.

use crate::{Incarnation, State};

impl State {
    /// Up to five members, on as many hosts as can be. Older ones are preferred, so that a newcomer
    /// seldom changes them. Of two hosts, the one with the oldest member has the majority.
    pub fn voters(&self) -> Vec<Incarnation> {
        let mut hosts: Vec<(&str, Vec<Incarnation>)> = Vec::new();
        for member in self.members() {
            match hosts.iter_mut().find(|host| host.0 == member.address.host) {
                Some(host) => host.1.push(member.incarnation),
                None => hosts.push((&member.address.host, vec![member.incarnation])),
            }
        }
        let mut voters = match &hosts[..] {
            [(_, only)] => only.clone(),
            [(_, first), (_, second)] if first.len() > 1 => vec![first[0], first[1], second[0]],
            _ => hosts.iter().map(|host| host.1[0]).collect(),
        };
        // An even number would survive no more losses than the odd one below it.
        voters.truncate(voters.len().min(5).saturating_sub(1) | 1);
        voters
    }
}

#[cfg(test)]
mod tests {
    use crate::state::tests::job;

    #[test]
    fn voters_are_odd_in_number_and_spread_over_the_hosts() {
        for (hosts, voters) in [
            ("a", &[0][..]),
            ("aa", &[0]),
            ("aaaa", &[0, 1, 2]),
            ("aaaaaaa", &[0, 1, 2, 3, 4]),
            ("abbb", &[0]),
            ("aaabbb", &[0, 1, 3]),
            ("aabbcd", &[0, 2, 4]),
            ("abcdef", &[0, 1, 2, 3, 4]),
        ] {
            assert_eq!(job(hosts, 1).voters(), voters, "{hosts}");
        }
    }
}
