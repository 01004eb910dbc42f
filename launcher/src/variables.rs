//! The environment variables through which the parts of a job find one another.
//!
//! The settings that bfrun chooses for other software are in `launch::environment`.

/// The Open MPI installation to use instead of the wheel's. The Python package reads it too.
pub const MPI_PREFIX: &str = "BLUEFOG_MPI_PREFIX";
/// The file name for the ranks' timelines.
pub const TIMELINE: &str = "BLUEFOG_TIMELINE";
/// Internal: where bfrun listens for control connections.
pub const CONTROL: &str = "BLUEFOG_CONTROL";
/// Internal: what a control connection must know. It never appears on a command line.
pub const SECRET: &str = "BLUEFOG_SECRET";
/// Internal: tells the guard the name of the job's temporary folders.
pub const SCRATCH: &str = "BLUEFOG_SCRATCH";
/// Set by mpirun for each keeper, and inherited by its rank.
pub const RANK: &str = "OMPI_COMM_WORLD_RANK";
