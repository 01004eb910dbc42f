//! Finding Open MPI, and the command line of its mpirun (versions 4.1 and 5).

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use rustix::fs::{Access, access};

use super::environment::Host;
use super::options::Options;
use crate::error::{Context, Error, Result};
use crate::{keeper, variables};

#[derive(Default)]
pub struct Installation {
    pub mpirun: PathBuf,
    /// Only for an installation that the user chose.
    pub prefix: Option<PathBuf>,
    /// The `libmpi` under `prefix`.
    pub library: Option<PathBuf>,
}

impl Installation {
    /// A chosen prefix has no fallback: the ranks would load one MPI under another's mpirun.
    pub fn find(prefix: Option<&Path>, executable: &Path, host: &Host) -> Result<Self> {
        let prefix = prefix.or(host.get(variables::MPI_PREFIX).map(Path::new));
        let prefix = prefix.map(path::absolute).transpose();
        let prefix = prefix.context("resolve the prefix of Open MPI")?;
        let folders: Vec<PathBuf> = match &prefix {
            Some(prefix) => vec![prefix.join("bin")],
            None => (executable.parent().map(Path::to_owned).into_iter())
                .chain(host.get("PATH").into_iter().flat_map(env::split_paths))
                .collect(),
        };
        let tried: Vec<_> = folders.iter().map(|folder| folder.join("mpirun")).collect();
        let runs = |path: &&PathBuf| path.is_file() && access(*path, Access::EXEC_OK).is_ok();
        let mpirun = tried.iter().find(runs).cloned();
        Ok(Self {
            mpirun: mpirun.ok_or(Error::NoMpirun { tried })?,
            library: prefix.as_deref().and_then(library_under),
            prefix,
        })
    }

    /// Starts a keeper for each rank.
    pub fn command_line(&self, options: &Options, executable: &Path) -> Vec<OsString> {
        let extra = options.extra_mpi_flags.as_deref().unwrap_or_default();
        let ranks = options.ranks.to_string();
        let slots = format!("localhost:{ranks}");
        let defaults: [&[&str]; 4] = [
            &["--allow-run-as-root"],
            &["--oversubscribe"],
            &["--bind-to", "none"],
            // Or a scheduler's allocation would spread the ranks over its hosts.
            &["--host", &slots],
        ];
        // Open MPI 5 refuses a flag that is given twice, so ours give way.
        let is_overridden = |flag| extra.iter().any(|word| flag_name(word) == flag_name(flag));
        let defaults = defaults.into_iter().filter(|flag| !is_overridden(flag[0]));

        let mut line = vec![self.mpirun.clone().into(), "-np".into(), ranks.into()];
        line.extend(defaults.flatten().map(Into::into));
        line.extend(extra.iter().map(Into::into));
        line.extend([executable.into(), keeper::MODE.into()]);
        line
    }
}

/// mpirun takes a flag with one dash or two, and with or without `=VALUE`.
fn flag_name(word: &str) -> Option<&str> {
    let flag = word.strip_prefix('-')?.trim_start_matches('-');
    flag.split('=').next()
}

/// `PREFIX/lib*/libmpi.so.40`, as the Python package looks for it.
fn library_under(prefix: &Path) -> Option<PathBuf> {
    let entries = fs::read_dir(prefix).ok()?.flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lib"))
        .map(|entry| entry.path().join("libmpi.so.40"))
        .filter(|library| library.exists())
        .min()
}

#[cfg(test)]
mod tests {
    use super::super::options::tests::options;
    use super::*;

    #[test]
    fn extra_flags_replace_ours_and_the_command_stays_off_the_line() {
        let installation = Installation { mpirun: "mpirun".into(), ..Installation::default() };
        let options = options("-np 2 --extra-mpi-flags '-bind-to core -x host' python a.py");
        let line = installation.command_line(&options, Path::new("bfrun"));
        assert_eq!(
            line.join(" ".as_ref()),
            "mpirun -np 2 --allow-run-as-root --oversubscribe --host localhost:2 \
             -bind-to core -x host bfrun __keeper"
        );
    }
}
