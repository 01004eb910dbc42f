//! Which ranks count as one machine.

use rustc_hash::FxHashMap;

use crate::Rank;

/// A partition of the ranks. Machines are numbered in order of their lowest rank.
#[derive(Debug)]
pub struct Machines {
    machine_of: Vec<usize>,
    members: Vec<Vec<Rank>>,
}

impl Machines {
    /// Ranks with the same label share a machine.
    pub fn new(labels: &[usize]) -> Self {
        let (mut numbers, mut members) = (FxHashMap::default(), Vec::<Vec<Rank>>::new());
        let number = |(rank, label)| {
            let machine = *numbers.entry(label).or_insert(members.len());
            members.resize_with(members.len().max(machine + 1), Vec::new);
            members[machine].push(rank);
            machine
        };
        Self { machine_of: labels.iter().enumerate().map(number).collect(), members }
    }

    /// The number of machines.
    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The number of ranks on all of them.
    pub fn ranks(&self) -> usize {
        self.machine_of.len()
    }

    /// The machine of a rank.
    pub fn machine_of(&self, rank: Rank) -> usize {
        self.machine_of[rank]
    }

    /// The ranks of a machine, ascending.
    pub fn members(&self, machine: usize) -> &[Rank] {
        &self.members[machine]
    }

    /// Whether all machines hold the same number of ranks.
    pub fn is_homogeneous(&self) -> bool {
        self.members.windows(2).all(|pair| pair[0].len() == pair[1].len())
    }
}
