//! The static graphs of the EquiTopo family, arXiv 2210.07881.

use std::slice;

use crate::draws::Draws;
use crate::dynamic::hop_count;
use crate::error::{check_edges, check_positive, check_size};
use crate::properties::parts;
use crate::spectrum::distance_from_mean;
use crate::{Graph, Result, Watch};

/// The connected draws of which the one with the widest gap is kept.
const CANDIDATES: usize = 8;

/// Rank `i` keeps `1 / size`, and shares the rest equally among `i - u` for random shifts `u`.
///
/// It draws `shifts` of them with replacement, by default `ceil(log2 size)`, and keeps the best of
/// eight connected draws. Given `size - 1` or more it uses each shift once, which is the exact mean.
pub fn d_equi_static(size: usize, shifts: Option<usize>, seed: u64) -> Result<Graph> {
    check_size(size)?;
    let count = shifts.unwrap_or(hop_count(size) as usize);
    check_positive("shifts", count)?;
    check_edges(size, size * size.min(count.saturating_add(1)))?;
    if count >= size - 1 {
        return Graph::uniform_shifts(size, 0..size);
    }
    let share = (size - 1) as f64 / (size * count) as f64;
    let mut best: Option<(f64, Graph)> = None;
    let mut draws = Draws::new(seed, 0);
    for _ in 0..CANDIDATES {
        let graph = loop {
            let drawn = (0..count).map(|_| (draws.shift(size), share));
            let graph = Graph::from_shifts(size, drawn.chain([(0, 1.0 / size as f64)]))?;
            if parts(slice::from_ref(&graph)) == 1 {
                break graph;
            }
        };
        let distance = distance_from_mean(size, slice::from_ref(&graph), &mut Watch::default())?;
        // Draws often tie, and then the rounding of a platform's cosine must not choose.
        if best.as_ref().is_none_or(|(least, _)| distance < least - 1e-9) {
            best = Some((distance, graph));
        }
    }
    Ok(best.expect("there are candidates").1)
}

/// The mean of [`d_equi_static`] and its transpose: symmetric, with up to twice the degree.
pub fn u_equi_static(size: usize, shifts: Option<usize>, seed: u64) -> Result<Graph> {
    let directed = d_equi_static(size, shifts, seed)?;
    let both_ways = |(_, shift, weight)| [shift, size - shift].map(|shift| (shift, weight / 2.0));
    Graph::from_shifts(size, directed.stored_edges().flat_map(both_ways))
}
