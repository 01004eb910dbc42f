//! The ranks that take part, renumbered without gaps.

use crate::Result;
use crate::error::{check_rank, check_size};

/// Ranks `0..size` less the lost ones. A member's place is its position among the members.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Members {
    size: usize,
    /// Ascending and distinct.
    lost: Vec<usize>,
    /// The number of members below each lost rank.
    places_below: Vec<usize>,
}

impl Members {
    pub fn new(size: usize, lost: &[usize]) -> Result<Self> {
        check_size(size)?;
        lost.iter().try_for_each(|&rank| check_rank(rank, size))?;
        let mut lost = lost.to_vec();
        lost.sort_unstable();
        lost.dedup();
        let places_below = lost.iter().enumerate().map(|(before, rank)| rank - before).collect();
        Ok(Self { size, lost, places_below })
    }

    pub fn without(&self, lost: &[usize]) -> Result<Self> {
        Self::new(self.size, &[&self.lost, lost].concat())
    }

    /// The number of ranks, lost ones included.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn count(&self) -> usize {
        self.size - self.lost.len()
    }

    pub fn lost(&self) -> &[usize] {
        &self.lost
    }

    pub fn place(&self, rank: usize) -> Option<usize> {
        self.lost.binary_search(&rank).err().map(|lost_below| rank - lost_below)
    }

    pub fn rank(&self, place: usize) -> usize {
        place + self.places_below.partition_point(|&below| below <= place)
    }
}
