//! Private folders for Open MPI's files.
//!
//! mpirun removes its files only if it ends in good order. Collecting them in folders of our own
//! makes the clean-up independent of how it ends, and lets the agent simply kill it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, PathBuf};

use rustix::fs::{Access, access};

use crate::diagnosis::{Context, SystemError};
use crate::variables::Environment;

/// Dropping this removes the folders. bfrun and the agent each hold one, so either may be killed.
pub struct Scratch {
    /// For mpirun's session files.
    pub session: PathBuf,
    /// For the segments that ranks share.
    pub shared_memory: PathBuf,
}

impl Scratch {
    /// Chooses the folders without creating them. `token` is unique to the job and host.
    pub fn new(token: &str, environment: &Environment) -> Self {
        let temporary = environment.get("TMPDIR").and_then(|it| path::absolute(it).ok());
        let temporary = temporary.filter(is_writable).unwrap_or("/tmp".into());
        let memory = Some("/dev/shm".into()).filter(is_writable);
        Self {
            session: temporary.join(format!("bfrun-{token}")),
            shared_memory: memory.unwrap_or(temporary).join(format!("bfrun-{token}-shm")),
        }
    }

    pub fn create(&self) -> Result<(), SystemError> {
        [&self.session, &self.shared_memory].into_iter().try_for_each(|folder| {
            let created = DirBuilder::new().mode(0o700).create(folder);
            created.context(format!("create {}", folder.display()))
        })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for folder in [&self.session, &self.shared_memory] {
            let _ = fs::remove_dir_all(folder); // Usually the other holder came first.
        }
    }
}

fn is_writable(folder: &PathBuf) -> bool {
    folder.is_dir() && access(folder, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}
