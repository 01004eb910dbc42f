//! The messages between bfrun and a keeper.

use std::ffi::OsString;

pub use bluefog_control::*;
use serde::{Deserialize, Serialize};

use crate::process::Exit;

/// From bfrun to a keeper. Closing the connection ends the rank and the keeper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Start(Program),
    /// This process has called `bf.init()`. It differs from the command's if that is a wrapper.
    Attached {
        pid: i32,
    },
    /// Signal the rank.
    Signal(i32),
    /// Kill the rank and all its descendants.
    Kill,
    /// Exit with the rank's code, which lets mpirun see it.
    Release,
    /// Not for the keeper, but for the library in its rank.
    Tell(Loss),
}

/// What a rank runs. It bypasses mpirun, which would interpret arguments such as `:`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub name: OsString,
    pub arguments: Vec<OsString>,
}

/// From a keeper to bfrun: one of the first three, and then `Cleared`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Ended(Exit),
    NotStarted {
        errno: i32,
    },
    /// The keeper was told to terminate, as mpirun does after `MPI_Abort`.
    Aborted,
    /// The rank's descendants have ended too, and all output has been sent.
    Cleared,
}
