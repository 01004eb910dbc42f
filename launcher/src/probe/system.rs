//! What the kernel says about this host.

use std::path::{Path, PathBuf};
use std::{fs, thread};

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// This honours both the affinity mask and a cgroup's quota.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The names and paths in a folder, if it exists.
pub fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}
