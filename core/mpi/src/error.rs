//! Why MPI cannot be used.

/// Why MPI cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum MpiError {
    /// The loader cannot find or load libmpi.
    #[error("cannot load Open MPI: {0}; put the lib folder of Open MPI 4 or 5 on LD_LIBRARY_PATH")]
    NoLibrary(libloading::Error),
    /// The plugin is missing, or has another version of the interface.
    #[error(
        "cannot load the MPI plugin: {0}; build this version's bluefog-mpi-plugin, and put its folder on LD_LIBRARY_PATH"
    )]
    NoPlugin(libloading::Error),
    /// MPI was finalized already.
    #[error("MPI has been finalized in this process, and cannot be started again")]
    Finalized,
    /// Another library started MPI for a single thread.
    #[error(
        "MPI was started without MPI_THREAD_MULTIPLE, which the MPI link needs; with mpi4py, leave rc.thread_level at its default"
    )]
    Threading,
}
