//! Bounds that turn a mistyped size into an error, instead of a machine out of memory.

/// The most ranks in any graph: MPI counts them in a C `int`.
pub const MAX_SIZE: usize = i32::MAX as usize;

/// The most edges, self loops included, that are ever held one by one.
pub const MAX_EDGES: usize = 1 << 26;

/// The most ranks in a dense matrix, which then takes 8 GiB.
pub const MAX_MATRIX_SIZE: usize = 1 << 15;

/// The most iterations in search of an eigenvalue. A path takes about one for each rank.
pub const MAX_STEPS: usize = 1 << 15;
