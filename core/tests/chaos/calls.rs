//! The calls of a program, with inputs from which a result shows who took part in it.

use std::collections::BTreeSet;
use std::sync::Arc;

use bluefog_core::ops::{self, Operands, PushSum, Update, Weights, Window, Write};
use bluefog_core::{Machines, Operation, Rank, Tensor, View};

pub type Ranks = BTreeSet<Rank>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Gossip,
    NeighborGather,
    Hierarchical,
    Sharded,
    Allreduce,
    Allgather,
    Broadcast,
    Barrier,
    Put,
    Get,
    Update,
    Lock,
    Unlock,
    Drain,
}

impl Kind {
    pub const ALL: [Self; 14] = {
        use Kind::*;
        [
            Gossip,
            NeighborGather,
            Hierarchical,
            Sharded,
            Allreduce,
            Allgather,
            Broadcast,
            Barrier,
            Put,
            Get,
            Update,
            Lock,
            Unlock,
            Drain,
        ]
    };

    /// Whether all its members must get the same.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Allreduce | Self::Allgather | Self::Broadcast | Self::Drain)
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    pub kind: Kind,
    pub name: Option<String>,
    /// The root, or the distance between neighbours.
    pub number: usize,
    /// How many times a tensor repeats its pattern.
    pub repeats: usize,
    pub in_place: bool,
}

/// What a rank knows when it makes a call.
pub struct Standpoint<'a> {
    pub rank: Rank,
    pub size: usize,
    pub view: Arc<View>,
    pub machines: &'a Arc<Machines>,
    pub window: Option<&'a Window>,
}

/// Rows of one element for each rank, in which only the rank's own is 1.
pub fn marked(rank: Rank, size: usize, repeats: usize) -> Tensor {
    (0..size * repeats).map(|i| f64::from(i % size == rank)).collect::<Vec<_>>().into()
}

/// The plain mean with the node `shift` places back, and the next, in a ring of `nodes`.
fn ring(nodes: &[usize], own: usize, shift: usize) -> Weights {
    let (count, index) = (nodes.len(), nodes.binary_search(&own).unwrap());
    let shifts: BTreeSet<_> = [1 % count, shift % count].into_iter().filter(|&it| it > 0).collect();
    let own = 1.0 / (shifts.len() + 1) as f64;
    let sources =
        shifts.iter().map(|shift| (nodes[(index + count - shift) % count], own)).collect();
    let destinations = shifts.iter().map(|shift| (nodes[(index + shift) % count], 1.0)).collect();
    Weights { own, sources, destinations, declined: Vec::new() }
}

impl Call {
    /// Otherwise it stays in flight during the next call.
    pub fn is_blocking_on(&self, rank: Rank) -> bool {
        let always = matches!(self.kind, Kind::Drain | Kind::Lock | Kind::Unlock);
        always || (rank + self.number).is_multiple_of(2)
    }

    /// The graph is rebuilt over the ranks that this one believes to live.
    pub fn weights(&self, at: &Standpoint<'_>) -> Weights {
        let living: Vec<_> = at.view.members().collect();
        let is_gossip = matches!(self.kind, Kind::Gossip | Kind::NeighborGather);
        ring(&living, at.rank, if is_gossip { self.number } else { 1 })
    }

    pub fn operation(&self, at: &Standpoint<'_>) -> Operation {
        let tensor = || marked(at.rank, at.size, self.repeats);
        let operands = || match self.in_place {
            true => Operands::in_place(tensor()),
            false => {
                Operands::new(tensor(), vec![f64::NAN; at.size * self.repeats].into()).unwrap()
            }
        };
        let Weights { own, sources, destinations, .. } = self.weights(at);
        let [from, to] = [&sources, &destinations].map(|it| it.iter().map(|edge| edge.0).collect());
        let (window, push_sum, locks) = (|| at.window.unwrap(), PushSum::Off, self.in_place);
        let operation = match self.kind {
            Kind::Gossip => {
                ops::neighbor_allreduce(operands(), self.weights(at)).in_view(at.view.number())
            }
            Kind::NeighborGather => {
                ops::neighbor_allgather(tensor(), from, to).in_view(at.view.number())
            }
            Kind::Hierarchical | Kind::Sharded => {
                let all: Vec<_> = (0..at.machines.count()).collect();
                let weights = ring(&all, at.machines.machine_of(at.rank), self.number);
                let gossip = match self.kind {
                    Kind::Sharded => ops::sharded_neighbor_allreduce,
                    _ => ops::hierarchical_neighbor_allreduce,
                };
                gossip(operands(), weights, at.machines.clone())
            }
            Kind::Allreduce => ops::allreduce(operands(), true),
            Kind::Allgather => ops::allgather(tensor()),
            Kind::Broadcast => ops::broadcast(operands(), self.number),
            Kind::Barrier => ops::barrier(),
            Kind::Put => {
                let destinations = destinations.to_vec();
                let write = Write { adds: false, destinations, own: 1.0, locks, push_sum };
                window().write(marked(at.rank, at.size, 3), write)
            }
            Kind::Get => window().get(from.into_iter().map(|it| (it, 1.0)).collect(), locks, true),
            Kind::Update => {
                let update =
                    Update { own, sources: sources.to_vec(), resets: false, locks, push_sum };
                window().update(update, Some(marked(at.rank, at.size, 3)))
            }
            Kind::Lock | Kind::Unlock => window().lock_remote(to, self.kind == Kind::Lock),
            Kind::Drain => ops::drain(),
        };
        operation.named(self.name.as_deref())
    }
}

/// The ranks whose marks are in a mix. Each element must be a weighted average of their inputs.
///
/// A source that drops out midway leaves its weight to `rank`, perhaps within a row. So this gives
/// the ranks that are in every row, and those that are in any.
pub fn contributors(values: &[f64], size: usize, is_whole: bool) -> [Ranks; 2] {
    assert!(values.iter().all(|x| (0.0..=1.0 + 1e-12).contains(x)), "{values:?}");
    let rows = || values.chunks(size);
    let is_uneven = |row: &&[f64]| (row.iter().sum::<f64>() - 1.0).abs() > 1e-12;
    let uneven = rows().filter(is_uneven).count();
    assert!(uneven <= if is_whole { 0 } else { 2 }, "{uneven} rows are no averages: {values:?}");
    let always = (0..size).filter(|&rank| rows().all(|row| row[rank] > 0.0)).collect();
    [always, (0..size).filter(|&rank| rows().any(|row| row[rank] > 0.0)).collect()]
}

/// The ranks whose tensors make up a gather, in order.
pub fn gathered(values: &[f64], size: usize, repeats: usize) -> Vec<Rank> {
    let owner = |part: &[f64]| {
        let rank = part.iter().position(|&x| x == 1.0).expect("a mark");
        assert_eq!(Some(part), marked(rank, size, repeats).to_vec().as_deref());
        rank
    };
    values.chunks(size * repeats).map(owner).collect()
}
