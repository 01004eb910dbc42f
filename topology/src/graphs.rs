//! The usual static graphs. All are doubly stochastic, and all are the identity on one rank.

use std::iter::successors;

pub use crate::equi_static::{d_equi_static, u_equi_static};
use crate::error::{check_edges, check_rank, check_sides, check_size};
use crate::rules::Links;
use crate::{Error, Graph, Result};

/// Where each rank of a [`ring`] sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingDirection {
    /// To `i - 1` and `i + 1`.
    Both,
    /// To `i - 1`.
    Left,
    /// To `i + 1`.
    Right,
}

/// Each rank sends to one or both of its neighbours on a circle, with equal weights.
///
/// ```
/// use bluefog_topology::graphs::{RingDirection, ring};
///
/// assert_eq!(ring(5, RingDirection::Left)?.weights(0)?.destinations, [(4, 0.5)]);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn ring(size: usize, direction: RingDirection) -> Result<Graph> {
    check_size(size)?;
    match direction {
        RingDirection::Both => Graph::uniform_shifts(size, [size - 1, 1]),
        RingDirection::Left => Graph::uniform_shifts(size, [size - 1]),
        RingDirection::Right => Graph::uniform_shifts(size, [1]),
    }
}

/// Rank `i` sends to `i + d` for each power `d` of `base` below `size`, with equal weights.
///
/// ```
/// let graph = bluefog_topology::graphs::exponential(8, 2)?;
/// assert_eq!(graph.weights(0)?.destinations, [(1, 0.25), (2, 0.25), (4, 0.25)]);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn exponential(size: usize, base: usize) -> Result<Graph> {
    Graph::uniform_shifts(size, powers_below(size, base)?)
}

/// Rank `i` exchanges with `i - d` and `i + d` for each power `d` of `base` up to `size / 2`,
/// with equal weights.
pub fn symmetric_exponential(size: usize, base: usize) -> Result<Graph> {
    check_size(size)?;
    let distances = powers_below(size / 2 + 1, base)?;
    Graph::uniform_shifts(size, distances.flat_map(|distance| [distance, size - distance]))
}

/// Every rank sends to every other, with weight `1 / size`.
pub fn fully_connected(size: usize) -> Result<Graph> {
    check_size(size)?;
    check_edges(size, size.saturating_mul(size))?;
    Graph::uniform_shifts(size, 0..size)
}

/// `center` exchanges with every other rank, with weight `1 / size`. A leaf keeps the rest.
pub fn star(size: usize, center: usize) -> Result<Graph> {
    check_size(size)?;
    check_rank(center, size)?;
    check_edges(size, 3 * size - 2)?;
    let share = 1.0 / size as f64;
    let spokes = (0..size)
        .filter(|&leaf| leaf != center)
        .flat_map(|leaf| [(center, leaf, share), (leaf, center, share), (leaf, leaf, 1.0 - share)]);
    Graph::from_edges(size, spokes.chain([(center, center, share)]))
}

/// A grid of `(rows, columns)`, numbered row by row, without wrap-around.
///
/// The default shape is the squarest one, with no more rows than columns. Weights follow the
/// Metropolis rule: `1 / (1 + the larger degree of the two ends)`, and each rank keeps the rest.
///
/// ```
/// let corner = bluefog_topology::graphs::mesh_grid(6, None)?.weights(0)?;
/// assert_eq!(corner.sources, [(1, 1.0 / 4.0), (3, 1.0 / 3.0)]);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn mesh_grid(size: usize, shape: Option<(usize, usize)>) -> Result<Graph> {
    check_size(size)?;
    let (rows, columns) = shape.unwrap_or_else(|| squarest_shape(size));
    if rows.checked_mul(columns) != Some(size) {
        return Err(Error::Shape { rows, columns, size });
    }
    check_edges(size, 5 * size - 2 * (rows + columns))?;
    let across = (0..size).filter(|rank| rank % columns > 0).map(|rank| (rank - 1, rank));
    let down = (columns..size).map(|rank| (rank - columns, rank));
    Links::new(size, across.chain(down)).metropolis()
}

/// A grid that is numbered row by row and wraps around. Each rank takes the mean of itself and its
/// neighbours: four, or fewer if a side is shorter than 3.
pub fn torus(rows: usize, columns: usize) -> Result<Graph> {
    let size = check_sides(&[rows, columns])?;
    check_edges(size, 5 * size)?;
    let across = (0..size).map(|rank| (rank, rank - rank % columns + (rank + 1) % columns));
    let down = (0..size).map(|rank| (rank, (rank + columns) % size));
    Links::new(size, across.chain(down)).metropolis()
}

/// Each rank takes the mean of itself and the ranks that differ from it in one bit. The size must
/// be a power of two.
pub fn hypercube(size: usize) -> Result<Graph> {
    let bits = dimensions(size)?;
    check_edges(size, size * (bits + 1))?;
    let links = (0..size).flat_map(|rank| (0..bits).map(move |bit| (rank, rank | 1 << bit)));
    Links::new(size, links).metropolis()
}

/// Those of the hypercube with `size` corners.
pub(crate) fn dimensions(size: usize) -> Result<usize> {
    check_size(size)?;
    if size.is_power_of_two() { Ok(size.ilog2() as usize) } else { Err(Error::NotPowerOfTwo(size)) }
}

fn squarest_shape(size: usize) -> (usize, usize) {
    let rows = (1..=size.isqrt()).rfind(|&rows| size.is_multiple_of(rows)).unwrap_or(1);
    (rows, size / rows)
}

/// 1, `base`, `base`², ... below `bound`.
fn powers_below(bound: usize, base: usize) -> Result<impl Iterator<Item = usize>> {
    if base < 2 {
        return Err(Error::Base(base));
    }
    let powers = successors(Some(1_usize), move |power| power.checked_mul(base));
    Ok(powers.take_while(move |&power| power < bound))
}
