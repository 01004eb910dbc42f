//! The folders that Python's `multiprocessing` leaves behind when a signal ends a process.
//!
//! Each DataLoader worker listens on a socket in `$TMPDIR/pymp-*`, and removes that folder only on
//! a normal exit. The socket proves whose folder it is, so look before sending the signal.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

pub fn folders_of(pids: &[i32]) -> Vec<PathBuf> {
    let open_files = pids
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")))
        .flat_map(|entries| entries.flatten())
        .flat_map(|entry| fs::read_link(entry.path()))
        .collect();
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    folders_in(&String::from_utf8_lossy(&sockets), &open_files)
}

/// A line of `sockets` has six fields, then the inode, then any path.
fn folders_in(sockets: &str, open_files: &HashSet<PathBuf>) -> Vec<PathBuf> {
    let folder = |line: &str| {
        let start = line.find(" /")?;
        let [_, _, _, _, _, _, inode] = line[..start].split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let folder = Path::new(&line[start + 1..]).parent()?;
        let is_ours = open_files.contains(Path::new(&format!("socket:[{inode}]")));
        (is_ours && folder.file_name()?.to_str()?.starts_with("pymp-")).then(|| folder.to_owned())
    };
    sockets.lines().filter_map(folder).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_multiprocessing_folders_are_litter() {
        let sockets = "Num RefCount Protocol Flags Type St Inode Path\n\
            0: 02 00 0100 0001 01    11 /t m p/pymp-ours/listener-a\n\
            0: 02 00 0100 0001 01    12 /tmp/pymp-theirs/listener-b\n\
            0: 02 00 0100 0001 01    13 /home/me/socket\n\
            0: 02 00 0100 0001 01    14 @abstract /tmp/pymp-theirs/c\n";
        let open_files = [11, 13, 14].map(|inode| format!("socket:[{inode}]").into());
        let folders = folders_in(sockets, &open_files.into());
        assert_eq!(folders, [Path::new("/t m p/pymp-ours")]);
    }
}
