//! `--mpi`: finding Open MPI, and the command line of its mpirun (versions 4.1 and 5).

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use bluefog_control::random_token;
use rustix::fs::{Access, access};

use crate::agent::login::{SRUN_SHARING, ssh_flags};
use crate::diagnosis::{Context, Diagnose, Diagnosis, Failure};
use crate::hosts::{self, Host};
use crate::options::{Options, UsageError, flag_name};
use crate::protocol::WRAPPER_MODE;
use crate::variables::{self, Environment};

struct MpirunNotFound {
    tried: Vec<PathBuf>,
}

impl Diagnose for MpirunNotFound {
    fn diagnose(&self) -> Diagnosis {
        let tried: String = self.tried.iter().map(|it| format!("\n  {}", it.display())).collect();
        Diagnosis::new("cannot find mpirun").cause(format!("tried{tried}")).hint(
            "--prefix or BLUEFOG_MPI_PREFIX names the folder that holds Open MPI's bin/mpirun; \
            without them, `pip install 'bluefog-rs[mpi]'` provides it",
        )
    }
}

/// What mpirun could not pass to its ssh.
struct UnfitLogin(&'static str);

impl Diagnose for UnfitLogin {
    fn diagnose(&self) -> Diagnosis {
        Diagnosis::new("mpirun cannot log in to these hosts")
            .cause(format!("under --mpi it runs ssh by itself, and cannot be given {}", self.0))
            .hint("give each host a name and its settings in ~/.ssh/config")
            .exit_code(2)
    }
}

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
    pub fn find(
        prefix: Option<&Path>,
        executable: &Path,
        users: &Environment,
    ) -> Result<Self, Failure> {
        let prefix = prefix.or(users.get(variables::MPI_PREFIX).map(Path::new));
        let prefix = prefix.map(path::absolute).transpose();
        let mut prefix = prefix.context("resolve the prefix of Open MPI")?;
        // Bluefog takes the folder that mpirun itself is in.
        if let Some(bin) =
            prefix.as_mut().filter(|it| it.ends_with("bin") && !it.join("bin").exists())
        {
            bin.pop();
        }
        let folders: Vec<PathBuf> = match &prefix {
            Some(prefix) => vec![prefix.join("bin")],
            None => (executable.parent().map(Path::to_owned).into_iter())
                .chain(users.get("PATH").into_iter().flat_map(env::split_paths))
                .collect(),
        };
        let tried: Vec<_> = folders.iter().map(|folder| folder.join("mpirun")).collect();
        let runs = |path: &&PathBuf| path.is_file() && access(*path, Access::EXEC_OK).is_ok();
        let mpirun = tried.iter().find(runs).cloned();
        Ok(Self {
            mpirun: mpirun.ok_or(MpirunNotFound { tried })?,
            library: prefix.as_deref().and_then(library_under),
            prefix,
        })
    }

    /// Version 5 calls its daemon `prted`.
    fn is_version_4(&self) -> bool {
        let has = |daemon| self.mpirun.with_file_name(daemon).exists();
        has("orted") && !has("prted")
    }
}

/// How mpirun starts its daemons on the other hosts, and with which flags.
#[derive(Default)]
pub enum Logins {
    #[default]
    None,
    Ssh(String),
    Srun(String),
}

impl Logins {
    fn new(options: &Options, hosts: &[Host]) -> Result<Self, UnfitLogin> {
        let others: Vec<_> = hosts.iter().filter(|host| !host.is_local).collect();
        let Some(first) = others.first() else { return Ok(Self::None) };
        if others.iter().all(|host| host.access == hosts::Access::Srun) {
            let shared = first.srun_flags.iter().map(String::as_str);
            let shared = shared
                .filter(|flag| others.iter().all(|it| it.srun_flags.contains(&flag.to_string())));
            return Ok(Self::Srun(Vec::from_iter(shared.chain([SRUN_SHARING])).join(" ")));
        }
        let flags = ssh_flags(first, &options.cluster);
        let words = flags.iter().map(|flag| flag.to_str().filter(|flag| !flag.contains(' ')));
        match words.collect::<Option<Vec<_>>>() {
            _ if others.iter().any(|it| it.name.contains(':')) => {
                Err(UnfitLogin("an IPv6 address"))
            }
            _ if others.iter().any(|it| ssh_flags(it, &options.cluster) != flags) => {
                Err(UnfitLogin("different users"))
            }
            Some(words) => Ok(Self::Ssh(words.join(" "))),
            None => Err(UnfitLogin("a key whose path has a space")),
        }
    }
}

/// The mpirun that starts a wrapper for each rank.
#[derive(Default)]
pub struct Mpirun {
    pub installation: Installation,
    pub logins: Logins,
    /// For the ranks, unless the user has given them one.
    pub secret: String,
    /// All but the job's name.
    words: Vec<OsString>,
}

impl Mpirun {
    /// Puts the hosts in the order in which this mpirun would.
    pub fn new(
        options: &Options,
        hosts: &mut [Host],
        executable: &Path,
        users: &Environment,
    ) -> Result<Self, Failure> {
        let installation =
            Installation::find(options.cluster.prefix.as_deref(), executable, users)?;
        if users.get("SLURM_HET_SIZE").is_some() && hosts.len() > 1 {
            let text = "--mpi cannot span a heterogeneous job, whose nodes mpirun does not know";
            return Err(UsageError(text.into()).into());
        }
        if installation.is_version_4() {
            hosts::put_local_first(hosts);
        }
        let mut words = vec![installation.mpirun.clone().into()];
        words.extend(flags(options, hosts).into_iter().map(Into::into));
        words.extend([executable.into(), WRAPPER_MODE.into()]);
        let secret = random_token().context("draw a secret")?;
        Ok(Self { installation, logins: Logins::new(options, hosts)?, secret, words })
    }

    pub fn command(&self, job: &str) -> Vec<OsString> {
        [&self.words[..], &[job.into()]].concat()
    }
}

fn flags(options: &Options, hosts: &[Host]) -> Vec<String> {
    let extra = options.extra_mpi_flags.as_deref().unwrap_or_default();
    let ranks = hosts.iter().map(|host| host.ranks.len()).sum::<usize>().to_string();
    let slots = hosts.iter().filter(|host| !host.ranks.is_empty()).map(|host| {
        format!("{}:{}", if host.is_local { "localhost" } else { &host.name }, host.ranks.len())
    });
    let slots = slots.collect::<Vec<_>>().join(",");
    let ours: [&[&str]; 5] = [
        &["-np", &ranks],
        &["--allow-run-as-root"],
        &["--oversubscribe"],
        &["--bind-to", "none"],
        &["--host", &slots],
    ];
    // Open MPI 5 refuses a flag that is given twice, so ours give way.
    let is_overridden = |flag| extra.iter().any(|word| flag_name(word) == flag_name(flag));
    let ours = ours.into_iter().filter(|flag| !is_overridden(flag[0])).flatten();
    ours.map(|word| word.to_string()).chain(extra.iter().cloned()).collect()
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
    use super::*;
    use crate::command_line::options;
    use crate::hosts::place;

    #[test]
    fn extra_flags_replace_ours_and_the_command_stays_off_the_line() {
        let options = options("-np 2 --extra-mpi-flags '-bind-to core -x host' python a.py");
        let hosts = place(&options.cluster, Some(2), &[], &Environment::default(), false).unwrap();
        assert_eq!(
            flags(&options, &hosts).join(" "),
            "-np 2 --allow-run-as-root --oversubscribe --host localhost:2 -bind-to core -x host"
        );
    }
}
