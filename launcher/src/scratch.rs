//! Private folders for Open MPI's files.
//!
//! mpirun removes its files only if it ends in good order. Collecting them in folders of our own
//! makes the clean-up independent of how it ends, and lets the agent simply kill it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::diagnosis::{Context, SystemError};
use crate::variables::Environment;

#[derive(Clone, Serialize, Deserialize)]
pub struct Folders {
    /// For mpirun's session files.
    pub session: PathBuf,
    /// For the segments that ranks share.
    pub shared_memory: PathBuf,
}

impl Folders {
    /// Chooses the folders without creating them. `token` is unique to the job and host.
    pub fn choose(token: &str, environment: &Environment) -> Self {
        let temporary = environment.get("TMPDIR").and_then(|it| path::absolute(it).ok());
        let temporary = temporary.filter(|it| it.to_str().is_some());
        let [temporary, tmp, shm] = [temporary.unwrap_or_default(), "/tmp".into(), "/dev/shm".into()];
        let first = |all: [&PathBuf; 3]| all.into_iter().find(|it| is_writable(it)).cloned();
        let session = first([&temporary, &tmp, &shm]).unwrap_or(tmp.clone());
        let shared_memory = first([&shm, &temporary, &tmp]).unwrap_or(shm);
        Self {
            session: session.join(format!("bfrun-{token}")),
            shared_memory: shared_memory.join(format!("bfrun-{token}-shm")),
        }
    }
}

/// Dropping this removes the folders. bfrun and its agent each hold one, so either may be killed.
pub struct Scratch(pub Folders);

impl Scratch {
    pub fn create(folders: Folders) -> Result<Self, SystemError> {
        let scratch = Self(folders);
        for folder in [&scratch.0.session, &scratch.0.shared_memory] {
            let created = DirBuilder::new().mode(0o700).create(folder);
            created.context(format!("create {}", folder.display()))?;
        }
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for folder in [&self.0.session, &self.0.shared_memory] {
            let _ = fs::remove_dir_all(folder); // Usually the other holder came first.
        }
    }
}

fn is_writable(folder: &Path) -> bool {
    folder.is_dir() && access(folder, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}
