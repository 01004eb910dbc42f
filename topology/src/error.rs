//! What can be wrong with a request for a graph or a schedule, and the checks that find it.

use crate::limits::{MAX_EDGES, MAX_MATRIX_SIZE, MAX_SIZE, MAX_STEPS};

/// The result of anything in this crate that can reject its arguments.
pub type Result<T> = std::result::Result<T, Error>;

/// A rejected argument, with its value.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains it")]
pub enum Error {
    #[error("size must be between 1 and {MAX_SIZE}, got {0}")]
    Size(usize),
    #[error("rank {rank} is out of range for {size} ranks")]
    Rank { rank: usize, size: usize },
    #[error("base must be at least 2, got {0}")]
    Base(usize),
    #[error("shape ({rows}, {columns}) does not multiply to size {size}")]
    Shape { rows: usize, columns: usize, size: usize },
    #[error("the weight of edge ({sender}, {receiver}) must be finite, got {weight}")]
    Weight { sender: usize, receiver: usize, weight: f64 },
    #[error("a schedule needs at least one round")]
    NoRounds,
    #[error("round {round} has {size} ranks, but round 0 has {expected}")]
    RoundSize { round: usize, size: usize, expected: usize },
    #[error("local_size must be at least {least}, got {local_size}")]
    LocalSize { local_size: usize, least: usize },
    #[error("world_size {world_size} is not a multiple of local_size {local_size}")]
    UnevenMachines { world_size: usize, local_size: usize },
    #[error(
        "each machine must hold consecutive ranks, which gives rank {rank} local rank \
         {expected}, but local_rank is {local_rank}"
    )]
    LocalRank { rank: usize, local_rank: usize, expected: usize },
    #[error(
        "a graph of {size} ranks and {edges} edges is too large to list; the limit is {MAX_EDGES} edges"
    )]
    TooManyEdges { size: usize, edges: usize },
    #[error(
        "no room for a dense {0} x {0} matrix (the limit is {MAX_MATRIX_SIZE} ranks, memory \
         permitting); `weights` gives one rank's row"
    )]
    MatrixTooLarge(usize),
    #[error(
        "this graph of {0} ranks mixes so slowly that {MAX_STEPS} iterations did not settle its \
         eigenvalues"
    )]
    SlowSpectrum(usize),
    #[error("the weights are so large that the spectral gap overflows")]
    Overflow,
    #[error("{0} must be at least 1, got 0")]
    Zero(&'static str),
    #[error("a hypercube's size must be a power of two, got {0}; base_k takes any size")]
    NotPowerOfTwo(usize),
    #[error("the sides must be at least 1 and multiply to at most {MAX_SIZE}, got {0:?}")]
    Sides(Vec<usize>),
    #[error(
        "a weight rule needs an undirected graph, but rank {sender} sends to rank {receiver} and \
         does not receive from it"
    )]
    OneWay { sender: usize, receiver: usize },
    #[error("best-constant weights need a connected graph, but this one has {0} parts")]
    Disconnected(usize),
    #[error("tolerance must be above 0 and below 1, got {0}")]
    Tolerance(f64),
    #[error("x must have a row for each of the {size} ranks, but it has {rows}")]
    Rows { rows: usize, size: usize },
    #[error("no room for the distances of {0} rounds")]
    TooManyRounds(usize),
    #[error("the computation was stopped")]
    Stopped,
}

pub(crate) fn check_size(size: usize) -> Result<()> {
    if (1..=MAX_SIZE).contains(&size) { Ok(()) } else { Err(Error::Size(size)) }
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank >= size { Err(Error::Rank { rank, size }) } else { Ok(()) }
}

pub(crate) fn check_edges(size: usize, edges: usize) -> Result<()> {
    if edges > MAX_EDGES { Err(Error::TooManyEdges { size, edges }) } else { Ok(()) }
}

pub(crate) fn check_positive(name: &'static str, value: usize) -> Result<()> {
    if value == 0 { Err(Error::Zero(name)) } else { Ok(()) }
}

/// The number of ranks in a grid with these sides.
pub(crate) fn check_sides(sides: &[usize]) -> Result<usize> {
    let size = sides.iter().fold(1_usize, |size, &side| size.saturating_mul(side));
    check_size(size).map(|()| size).map_err(|_| Error::Sides(sides.to_vec()))
}
