//! Private folders for Open MPI's files.
//!
//! mpirun removes its files only if it ends in good order. Collecting them in folders of our own
//! makes the clean-up independent of how it ends, and lets the agent simply kill it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::diagnosis::{Context, SystemError};
use crate::variables::Environment;

#[derive(Clone, Default, Serialize, Deserialize)]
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
        let [temporary, tmp, shm] =
            [temporary.unwrap_or_default(), "/tmp".into(), "/dev/shm".into()];
        let choose = |all: [&PathBuf; 3], name: String| {
            all.into_iter().find(|folder| can_hold(folder, &name)).unwrap_or(&tmp).join(name)
        };
        Self {
            session: choose([&temporary, &tmp, &shm], format!("bfrun-{token}")),
            shared_memory: choose([&shm, &temporary, &tmp], format!("bfrun-{token}-shm")),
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

/// Permissions alone do not show a full disk, or what root may do.
fn can_hold(folder: &Path, name: &str) -> bool {
    let trial = folder.join(name);
    folder.is_absolute() && fs::create_dir(&trial).and_then(|()| fs::remove_dir(&trial)).is_ok()
}
