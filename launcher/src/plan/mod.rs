//! The plan of a launch: the hosts, the mpirun command and the ranks' variables. All of it is
//! decided before a process starts, and `--dry-run` prints it.

pub mod daemon;
mod mpirun;
mod settings;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{env, io, iter};

use bluefog_control::Rank;

use crate::agent::login::{self, quote};
use crate::diagnosis::{Context, Failure};
use crate::hosts::{self, Host};
use crate::options::{Options, UsageError, flag_name};
use crate::probe::network::Endpoint;
use crate::probe::system;
use crate::protocol::LaunchSpec;
use crate::timeouts::Timeouts;
use crate::variables::{Environment, LAUNCHER_ADDRESS, RESTARTS};
pub use mpirun::Installation;
use settings::{Chooser, Setting};

pub struct Plan<'a> {
    pub options: &'a Options,
    pub hosts: Vec<Host>,
    /// What mpirun calls each host.
    pub labels: Vec<String>,
    /// How often this job has been started again.
    pub restarts: u32,
    pub timeouts: Timeouts,
    /// The path of bfrun itself, which is the same on every host.
    pub executable: PathBuf,
    pub installation: Installation,
    /// mpirun and its arguments.
    pub mpirun: Vec<OsString>,
    chooser: Chooser<'a>,
    /// For every rank.
    settings: Vec<Setting>,
}

impl<'a> Plan<'a> {
    /// `lost` names the hosts to leave out.
    pub fn new(
        options: &'a Options,
        users: &'a Environment,
        lost: &[String],
    ) -> Result<Self, Failure> {
        let mut hosts =
            hosts::place(&options.cluster, Some(options.ranks), lost, users, !options.dry_run)?;
        let executable = env::current_exe().context("find the bfrun executable")?;
        let installation =
            Installation::find(options.cluster.prefix.as_deref(), &executable, users)?;
        if options.min_ranks.is_some() && hosts.len() > 1 && !installation.tolerates_faults(options)
        {
            return Err(UsageError("--min-np across hosts needs Open MPI 5 and TCP".into()).into());
        }
        if installation.is_version_4() {
            hosts::put_local_first(&mut hosts); // It would, whatever we asked for.
        }
        let chooser = Chooser { options, users, is_spread: hosts.len() > 1 };
        let terminal = rustix::termios::tcgetwinsize(io::stderr()).ok();
        let terminal = terminal.map(|size| (size.ws_col, size.ws_row));
        let restarts = users.text(RESTARTS).and_then(|text| text.parse().ok());
        Ok(Self {
            restarts: restarts.unwrap_or(0).min(options.max_restarts),
            timeouts: Timeouts::new(users),
            settings: chooser.for_job(&installation, terminal),
            mpirun: installation.command_line(options, &hosts, &executable),
            labels: mpirun::labels(&hosts),
            options,
            hosts,
            executable,
            installation,
            chooser,
        })
    }

    pub fn ranks(&self) -> usize {
        self.hosts.iter().map(|host| host.ranks.len()).sum()
    }

    /// The index of the launching host.
    pub fn local(&self) -> usize {
        self.hosts.iter().position(Host::is_local).expect("one host is local")
    }

    /// The variables for a host, given what the checks found there and on the launching host.
    pub fn spec(
        &self,
        host: &Host,
        cores: usize,
        endpoint: Option<&Endpoint>,
        ours: Option<&Endpoint>,
    ) -> LaunchSpec {
        let mut for_ranks = self.settings.clone();
        for_ranks.extend(self.chooser.for_cores(cores, host.ranks.len()));
        for_ranks.push((LAUNCHER_ADDRESS, Endpoint::address_of(ours).to_string().into()));
        for_ranks.push((RESTARTS, self.restarts.to_string().into()));
        let mut for_daemon = Vec::new();
        if let Some(endpoint) = endpoint {
            for_ranks.extend(self.chooser.for_endpoint(endpoint));
            for_daemon.extend(self.chooser.for_daemon(endpoint));
            for_daemon.extend(daemon::settings().into_iter().filter(|_| host.is_local()));
        }
        // Only a flag's setting can meet a value of the user's here, and it is to win.
        let replaced = for_ranks.iter().map(|(name, _)| OsString::from(name));
        let replaced = replaced.filter(|name| self.chooser.users.get(name).is_some());
        let unset = replaced.chain(self.chooser.overruled()).map(|name| (name, None));
        let set = for_daemon.into_iter().map(|(name, value)| (name.into(), Some(value)));
        LaunchSpec {
            environment: unset.chain(set).collect(),
            defaults: for_ranks.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            ..LaunchSpec::default()
        }
    }

    /// `None` if there is only one host, or if the user's flags have mpirun place the ranks.
    pub fn host_of(&self, rank: Rank) -> Option<&Host> {
        const PLACING: [&str; 5] = ["map-by", "rank-by", "bynode", "npernode", "rankfile"];
        let mut flags = self.options.extra_mpi_flags.iter().flatten().flat_map(|it| flag_name(it));
        let is_known = self.hosts.len() > 1 && !flags.any(|flag| PLACING.contains(&flag));
        self.hosts.iter().find(|host| is_known && host.ranks.contains(&rank))
    }

    /// Each host's ranks, their command and settings, the logins, and last the mpirun command.
    pub fn describe(&self) -> Vec<u8> {
        let workers = self.hosts.iter().filter(|host| !host.ranks.is_empty());
        let mut lines: Vec<OsString> = workers.map(|host| host.describe().into()).collect();
        lines.push(line("command: ", &self.options.command));
        let mut settings = self.settings.clone();
        if let [host] = &self.hosts[..] {
            settings.splice(..0, self.chooser.for_cores(system::cores(), host.ranks.len()));
        }
        for (name, value) in &settings {
            lines.push(line(&format!("setting: {name}="), [value]));
        }
        for host in self.hosts.iter().filter(|host| !host.is_local()) {
            let login = login::command(host, &self.options.cluster, &self.executable);
            lines.push(line("login: ", iter::once(login.get_program()).chain(login.get_args())));
        }
        lines.extend([line("", &self.mpirun), OsString::new()]);
        lines.join("\n".as_ref()).into_vec()
    }
}

/// The label, and then the words as a POSIX shell would take them.
fn line(label: &str, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> OsString {
    let words: Vec<_> = words.into_iter().map(|word| quote(word.as_ref())).collect();
    [label.into(), words.join(" ".as_ref())].into_iter().collect::<OsString>()
}
