//! Periodic schedules that are given by a formula for each rank's row.

use crate::error::check_edges;
use crate::members::Members;
use crate::{Graph, Result, Schedule};

/// What a place multiplies each place's value by, its own included.
pub(crate) type Row = Vec<(usize, f64)>;

/// The plain mean of these places.
pub(crate) fn clique(places: impl ExactSizeIterator<Item = usize>) -> Row {
    let weight = 1.0 / places.len() as f64;
    places.map(|place| (place, weight)).collect()
}

/// The same weights on other places.
pub(crate) fn moved(mut row: Row, to: impl Fn(usize) -> usize) -> Row {
    row.iter_mut().for_each(|(place, _)| *place = to(*place));
    row
}

pub(crate) trait Plan {
    /// 0 for a single place.
    fn length(&self) -> usize;

    /// Defined for `t` below the length, and for `t` = 0.
    fn row(&self, place: usize, t: usize) -> Row;

    /// The most entries in a row of round `t`, or an estimate of it.
    fn width(&self, t: usize) -> usize;

    fn period(&self) -> usize {
        self.length().max(1)
    }

    /// Round `t` on the members, with every lost rank alone.
    fn round(&self, members: &Members, t: usize) -> Result<Graph> {
        let size = members.size();
        check_edges(size, size.saturating_mul(self.width(t)))?;
        let edges = (0..size).flat_map(|rank| {
            let row = match members.place(rank) {
                Some(place) => moved(self.row(place, t), |place| members.rank(place)),
                None => vec![(rank, 1.0)],
            };
            row.into_iter().map(move |(source, weight)| (source, rank, weight))
        });
        Graph::from_edges(size, edges)
    }

    fn schedule(&self, members: &Members) -> Result<Schedule> {
        let widths = (0..self.period()).map(|t| self.width(t)).sum();
        check_edges(members.size(), members.size().saturating_mul(widths))?;
        Schedule::new((0..self.period()).map(|t| self.round(members, t)).collect::<Result<_>>()?)
    }
}

/// In round `t`, the places that differ only in digit `t` take their mean. It cycles for ever.
pub(crate) struct Cuboid {
    pub radices: Vec<usize>,
}

impl Cuboid {
    /// On the largest divisor of `size` that has no prime factor above `limit`. The radices are
    /// taken greedily from `limit` down, and played in ascending order.
    pub fn within(size: usize, limit: usize) -> Self {
        let mut radices = Vec::new();
        let mut rest = size;
        for radix in (2..=limit.min(size)).rev() {
            while rest.is_multiple_of(radix) {
                radices.push(radix);
                rest /= radix;
            }
        }
        radices.reverse();
        Self { radices }
    }

    pub fn size(&self) -> usize {
        self.radices.iter().product()
    }
}

impl Plan for Cuboid {
    fn length(&self) -> usize {
        self.radices.len()
    }

    fn row(&self, place: usize, t: usize) -> Row {
        let stride: usize = self.radices[..t % self.period()].iter().product();
        let radix = self.width(t);
        let first = place - place / stride % radix * stride;
        clique((0..radix).map(|digit| first + digit * stride))
    }

    fn width(&self, t: usize) -> usize {
        self.radices.get(t % self.period()).copied().unwrap_or(1)
    }
}
