//! The plan of a launch: the hosts, what each of them starts, and the ranks' variables. All that
//! does not depend on the checks is decided before a process starts, and `--dry-run` prints it.

mod mpi_settings;
mod mpirun;
mod settings;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{env, io, iter};

use bluefog_control::{Rank, random_token};

use crate::agent::login::{self, quote};
use crate::diagnosis::{Context, Failure};
use crate::hosts::{self, Host};
use crate::options::{Options, UsageError, flag_name};
use crate::probe::network::Endpoint;
use crate::probe::{HostInfo, system};
use crate::protocol::{LaunchSpec, Program};
use crate::timeouts::Timeouts;
use crate::tunnel::Entrance;
use crate::variables::{Environment, RESTARTS};
use mpi_settings::MpiChooser;
pub use mpirun::Installation;
use mpirun::Mpirun;
use settings::{Chooser, Settings};

/// What the checks have found on a host.
pub struct Site {
    pub info: HostInfo,
    /// `None` in a job of one host.
    pub endpoint: Option<Endpoint>,
}

pub struct Plan<'a> {
    pub options: &'a Options,
    pub hosts: Vec<Host>,
    /// Random, and new for each attempt.
    pub job: String,
    /// How often this job has been started again.
    pub restarts: u32,
    pub timeouts: Timeouts,
    /// The path of bfrun itself, which is the same on every host.
    pub executable: PathBuf,
    /// Under `--mpi`.
    pub mpirun: Option<Mpirun>,
    users: &'a Environment,
    /// The size of bfrun's terminal, in columns and lines.
    terminal: Option<(u16, u16)>,
}

impl<'a> Plan<'a> {
    /// `lost` names the hosts to leave out.
    pub fn new(
        options: &'a Options,
        users: &'a Environment,
        lost: &[String],
    ) -> Result<Self, Failure> {
        let why_mpi = options.why_mpi(users);
        if let Some(reason) = why_mpi.filter(|_| options.survives()) {
            let flag = if options.join.is_empty() { "--min-np" } else { "--join" };
            let text = format!("{flag} cannot go with {reason}, since a loss ends a job of MPI");
            return Err(UsageError(text).into());
        }
        let mut hosts =
            hosts::place(&options.cluster, Some(options.ranks), lost, users, !options.dry_run)?;
        let executable = env::current_exe().context("find the bfrun executable")?;
        let mpirun = why_mpi.map(|_| Mpirun::new(options, &mut hosts, &executable, users));
        let terminal = rustix::termios::tcgetwinsize(io::stderr()).ok();
        let restarts = users.text(RESTARTS).and_then(|text| text.parse().ok());
        Ok(Self {
            job: random_token().context("draw a name for the job")?,
            restarts: restarts.unwrap_or(0).min(options.max_restarts),
            timeouts: Timeouts::new(users),
            terminal: terminal.map(|size| (size.ws_col, size.ws_row)),
            mpirun: mpirun.transpose()?,
            options,
            hosts,
            executable,
            users,
        })
    }

    pub fn ranks(&self) -> usize {
        self.hosts.iter().map(|host| host.ranks.len()).sum()
    }

    /// The index of the launching host.
    pub fn local(&self) -> usize {
        self.hosts.iter().position(|host| host.is_local).expect("one host is local")
    }

    /// The rank that gets bfrun's input. A restart may have fewer ranks than the user asked for.
    pub fn stdin(&self) -> Rank {
        self.options.stdin.min(self.ranks() - 1)
    }

    /// What the agent of the host with this index is to do. `sites` has an item for each host.
    pub fn spec(&self, index: usize, sites: &[Site], tunnel: Option<&Entrance>) -> LaunchSpec {
        let (host, info) = (&self.hosts[index], &sites[index].info);
        let mpirun = self.mpirun.as_ref().filter(|_| host.is_local).map(|mpirun| {
            let endpoints: Vec<_> = sites.iter().flat_map(|site| &site.endpoint).collect();
            let variables = self.mpi_chooser(mpirun).for_mpirun(&endpoints, &info.folders);
            (mpirun.command(&self.job), variables.0.into_iter().collect())
        });
        LaunchSpec {
            job: self.job.clone(),
            host: index,
            tunnel: tunnel.filter(|_| !host.is_local).cloned(),
            ranks: if self.mpirun.is_some() { 0..0 } else { host.ranks.clone() },
            outlives_bfrun: self.outlives_bfrun(host),
            mpirun,
            folders: self.mpirun.as_ref().map(|_| info.folders.clone()),
        }
    }

    /// What the ranks of that host are to run.
    pub fn program(&self, index: usize, sites: &[Site]) -> Program {
        let (host, Site { info, endpoint }) = (&self.hosts[index], &sites[index]);
        let mut variables = Environment(info.variables.iter().cloned().collect());
        mpi_settings::remove_guards(&mut variables);
        let (chooser, ranks) = (self.chooser(), host.ranks.len());
        let mut settings = self.settings(Some((info.cores, ranks)));
        let address = |index: usize| Endpoint::address_of(sites[index].endpoint.as_ref());
        let workers: Vec<_> = self.workers().map(|(index, _)| index).collect();
        let master = (address(workers[0]), sites[workers[0]].info.free_port);
        let node = workers.iter().position(|&worker| worker == index).unwrap_or_default();
        settings.add(chooser.for_job(self.ranks(), self.restarts, address(self.local())));
        settings.add(chooser.for_torch(&self.job, self.restarts, master, node, workers.len()));
        endpoint.iter().for_each(|endpoint| settings.add(chooser.for_endpoint(endpoint)));
        let mpi = self.mpirun.as_ref().map(|mpirun| self.mpi_chooser(mpirun));
        settings.add(match &mpi {
            Some(mpi) => mpi.for_site(endpoint.as_ref(), &info.folders, &variables),
            None => mpi_settings::without_mpi(self.ranks()),
        });
        settings.apply_to(&mut variables);
        Program {
            command: self.options.command.clone(),
            inherited: mpi.as_ref().map_or(String::new(), |mpi| mpi.inherited(&variables)),
            variables: variables.0.into_iter().collect(),
            stdin: self.stdin(),
            outlives_bfrun: self.outlives_bfrun(host),
            ranks: mpi.is_none().then(|| host.ranks.clone()),
        }
    }

    fn outlives_bfrun(&self, host: &Host) -> bool {
        self.options.ranks_outlive_bfrun() && !host.is_local
    }

    /// The name or address by which others can reach the first host that has ranks.
    pub fn first_host(&self, sites: &[Site]) -> String {
        let Site { info, endpoint } = &sites[self.workers().next().map_or(0, |it| it.0)];
        endpoint.as_ref().map_or_else(|| info.hostname.clone(), |it| it.address.to_string())
    }

    /// For a user who may believe that the hosts talk by MPI.
    pub fn notice(&self) -> Option<String> {
        let is_default = self.mpirun.is_none() && self.options.cluster.network_interface.is_empty();
        let name = mpi_settings::users_network(self.users)
            .filter(|_| is_default && self.workers().count() > 1)?;
        Some(format!("{name} applies only with --mpi; --network-interface chooses the network"))
    }

    /// `None` if there is only one host, or if mpirun or the job itself may number the ranks otherwise.
    pub fn host_of(&self, rank: Rank) -> Option<&Host> {
        const PLACING: [&str; 5] = ["map-by", "rank-by", "bynode", "npernode", "rankfile"];
        let mut flags = self.options.extra_mpi_flags.iter().flatten().flat_map(|it| flag_name(it));
        let is_known = self.hosts.len() > 1
            && self.options.why_open().is_none()
            && !flags.any(|flag| PLACING.contains(&flag));
        self.hosts.iter().find(|host| is_known && host.ranks.contains(&rank))
    }

    /// Each host's ranks, their command and settings, the logins, and last any mpirun command.
    pub fn describe(&self) -> Vec<u8> {
        let mut lines: Vec<OsString> = self.workers().map(|it| it.1.describe().into()).collect();
        lines.push(line("command: ", &self.options.command));
        let load = (self.hosts.len() == 1).then(|| (system::cores(), self.ranks()));
        for (name, value) in self.settings(load).changes_to(self.users) {
            lines.push(line(&format!("setting: {name}="), [value]));
        }
        for host in self.hosts.iter().filter(|host| host.access != hosts::Access::Local) {
            let login = login::command(host, &self.options.cluster, &self.executable);
            lines.push(line("login: ", iter::once(login.get_program()).chain(login.get_args())));
        }
        lines.extend(self.mpirun.iter().map(|mpirun| line("", mpirun.command("JOB"))));
        lines.push(OsString::new());
        lines.join("\n".as_ref()).into_vec()
    }

    /// The hosts that run ranks, each with its index.
    fn workers(&self) -> impl Iterator<Item = (usize, &Host)> {
        self.hosts.iter().enumerate().filter(|(_, host)| !host.ranks.is_empty())
    }

    /// Those that `--dry-run` shows. `load` is a host's number of cores, and of ranks.
    fn settings(&self, load: Option<(usize, usize)>) -> Settings {
        let mut settings = self.chooser().for_user(load, self.terminal);
        if let Some(mpirun) = &self.mpirun {
            settings.add(self.mpi_chooser(mpirun).for_job(self.hosts.len() > 1, load));
        }
        settings
    }

    fn chooser(&self) -> Chooser<'_> {
        Chooser { options: self.options, users: self.users }
    }

    fn mpi_chooser<'b>(&'b self, mpirun: &'b Mpirun) -> MpiChooser<'b> {
        MpiChooser { options: self.options, users: self.users, mpirun }
    }
}

/// The label, and then the words as a POSIX shell would take them.
fn line(label: &str, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> OsString {
    let words: Vec<_> = words.into_iter().map(|word| quote(word.as_ref())).collect();
    [label.into(), words.join(" ".as_ref())].into_iter().collect::<OsString>()
}
