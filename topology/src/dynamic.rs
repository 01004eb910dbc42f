//! One rank's peers, round after round, in patterns that send one message a round.
//!
//! The patterns over machines take `local_size` consecutive ranks as one machine. If there is only
//! one machine, the next machine is that same one.

use std::fmt;

use crate::error::{check_rank, check_size};
use crate::{Error, Graph, Result};

/// Whom a rank sends to and receives from in one round, both ascending.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peers {
    /// At most one destination.
    pub send: Vec<usize>,
    /// Everyone who sends here.
    pub receive: Vec<usize>,
}

/// An endless iterator over one rank's [`Peers`], from round 0.
pub struct PeerRounds {
    peers: Box<dyn Fn(u64) -> Peers + Send + Sync>,
    next: u64,
}

impl PeerRounds {
    fn new(peers: impl Fn(u64) -> Peers + Send + Sync + 'static) -> Self {
        Self { peers: Box::new(peers), next: 0 }
    }
}

impl Iterator for PeerRounds {
    type Item = Peers;

    fn next(&mut self) -> Option<Peers> {
        let peers = (self.peers)(self.next);
        self.next += 1;
        Some(peers)
    }
}

impl fmt::Debug for PeerRounds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PeerRounds").field("next", &self.next).finish_non_exhaustive()
    }
}

/// Each rank sends to its out-neighbours in turn, counted upwards from itself and wrapping.
///
/// A rank with no out-neighbour sends to no one.
///
/// ```
/// use bluefog_topology::{dynamic, graphs};
///
/// let rounds = dynamic::one_peer(&graphs::exponential(8, 2)?, 6)?;
/// let sent: Vec<_> = rounds.take(4).flat_map(|peers| peers.send).collect();
/// assert_eq!(sent, [7, 0, 2, 7]);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn one_peer(graph: &Graph, rank: usize) -> Result<PeerRounds> {
    let turns_of = |sender| -> Result<Vec<usize>> {
        let mut turns: Vec<_> =
            graph.weights(sender)?.destinations.iter().map(|end| end.0).collect();
        let below = turns.partition_point(|&destination| destination < sender);
        turns.rotate_left(below);
        Ok(turns)
    };
    let ours = turns_of(rank)?;
    // (source, which of its turns is ours, how many turns it has)
    let mut theirs = Vec::new();
    for (source, _) in graph.weights(rank)?.sources {
        let turns = turns_of(source)?;
        let turn = turns.iter().take_while(|&&destination| destination != rank).count();
        theirs.push((source, turn as u64, turns.len() as u64));
    }
    Ok(PeerRounds::new(move |t| Peers {
        send: Vec::from_iter(t.checked_rem(ours.len() as u64).map(|turn| ours[turn as usize])),
        receive: theirs
            .iter()
            .filter(|&&(_, turn, turns)| t % turns == turn)
            .map(|&(source, ..)| source)
            .collect(),
    }))
}

/// Machine ids, not ranks: each machine sends 1, 2, 4, ... machines on.
pub fn exponential_machines(
    world_size: usize,
    local_size: usize,
    rank: usize,
    local_rank: usize,
) -> Result<PeerRounds> {
    let place = Place::new(world_size, local_size, rank, 1)?;
    if local_rank != place.local_rank {
        return Err(Error::LocalRank { rank, local_rank, expected: place.local_rank });
    }
    let Place { machine, machines, .. } = place;
    Ok(PeerRounds::new(move |t| on_circle(machines, machine, hop(machines, t), |machine| machine)))
}

/// In round `t`, local rank `t mod local_size` sends to its counterpart on the next machine. The
/// others form a ring inside the machine that skips it. Needs 3 ranks a machine or more.
pub fn inner_outer_ring(world_size: usize, local_size: usize, rank: usize) -> Result<PeerRounds> {
    inner_outer(world_size, local_size, rank, |_, _| 1)
}

/// Like [`inner_outer_ring`], but both rings are crossed in hops of 1, 2, 4, ... places.
pub fn inner_outer_exponential(
    world_size: usize,
    local_size: usize,
    rank: usize,
) -> Result<PeerRounds> {
    inner_outer(world_size, local_size, rank, hop)
}

/// `distance(size, t)` is how far round `t` sends on a circle of `size` places.
fn inner_outer(
    world_size: usize,
    local_size: usize,
    rank: usize,
    distance: fn(usize, u64) -> usize,
) -> Result<PeerRounds> {
    let Place { machines, machine, local_rank } = Place::new(world_size, local_size, rank, 3)?;
    Ok(PeerRounds::new(move |t| {
        let outside = (t % local_size as u64) as usize;
        if local_rank == outside {
            let rank_on = |machine| machine * local_size + local_rank;
            return on_circle(machines, machine, distance(machines, t), rank_on);
        }
        let seats = local_size - 1;
        let seat = local_rank - usize::from(local_rank > outside);
        let rank_in = |seat| machine * local_size + seat + usize::from(seat >= outside);
        on_circle(seats, seat, distance(seats, t), rank_in)
    }))
}

/// The peers of `position` when all `size` places send `distance` places on, as `name` calls them.
fn on_circle(
    size: usize,
    position: usize,
    distance: usize,
    name: impl Fn(usize) -> usize,
) -> Peers {
    Peers {
        send: vec![name((position + distance) % size)],
        receive: vec![name((position + size - distance) % size)],
    }
}

/// Where a rank sits among machines of equal size.
struct Place {
    machines: usize,
    machine: usize,
    local_rank: usize,
}

impl Place {
    fn new(world_size: usize, local_size: usize, rank: usize, least: usize) -> Result<Self> {
        check_size(world_size)?;
        check_rank(rank, world_size)?;
        if local_size < least {
            return Err(Error::LocalSize { local_size, least });
        }
        if !world_size.is_multiple_of(local_size) {
            return Err(Error::UnevenMachines { world_size, local_size });
        }
        Ok(Self {
            machines: world_size / local_size,
            machine: rank / local_size,
            local_rank: rank % local_size,
        })
    }
}

/// How many powers of two lie below `size`, and 1 if none does: the period of [`hop`].
pub(crate) fn hop_count(size: usize) -> u64 {
    u64::from(size.next_power_of_two().ilog2().max(1))
}

/// The distance that round `t` covers on a circle of `size` places: 1, 2, 4, ..., and over again.
pub(crate) fn hop(size: usize, t: u64) -> usize {
    1 << (t % hop_count(size))
}
