//! Bounds that turn a mistyped size into an error, instead of a machine out of memory.

use crate::{Error, Result};

/// The most ranks in any graph: MPI counts them in a C `int`.
pub const MAX_SIZE: usize = i32::MAX as usize;

/// The most edges, self loops included, that are ever held one by one.
pub const MAX_EDGES: usize = 1 << 26;

/// The most ranks in a dense matrix, which then takes 8 GiB.
pub const MAX_MATRIX_SIZE: usize = 1 << 15;

/// The most iterations in search of an eigenvalue. A path takes about one for each rank.
pub const MAX_STEPS: usize = 1 << 15;

pub(crate) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_SIZE => Ok(()),
        _ => Err(Error::Size(size)),
    }
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank >= size {
        return Err(Error::Rank { rank, size });
    }
    Ok(())
}

pub(crate) fn check_edges(size: usize, edges: usize) -> Result<()> {
    if edges > MAX_EDGES {
        return Err(Error::TooManyEdges { size, edges });
    }
    Ok(())
}

pub(crate) fn check_positive(name: &'static str, value: usize) -> Result<()> {
    if value == 0 {
        return Err(Error::Zero(name));
    }
    Ok(())
}

/// The number of ranks in a grid with these sides.
pub(crate) fn check_sides(sides: &[usize]) -> Result<usize> {
    let size = sides.iter().fold(1_usize, |size, &side| size.saturating_mul(side));
    check_size(size).map(|()| size).map_err(|_| Error::Sides(sides.to_vec()))
}
