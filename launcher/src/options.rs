//! The flags of each command. Their doc comments are the text of `--help`.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, ValueEnum};

use crate::diagnosis::{Diagnose, Diagnosis};
use crate::values::{Network, parse_contact, parse_count, parse_network, parse_user};
use crate::variables::{Environment, TRANSPORT};

/// A mistake on the command line.
pub struct UsageError(pub String);

impl UsageError {
    /// `mode` is a first argument with which only bfrun should start itself.
    pub fn internal(mode: &str) -> Self {
        Self(format!("{mode} is for bfrun's own use"))
    }
}

impl Diagnose for UsageError {
    fn diagnose(&self) -> Diagnosis {
        let hint = "a job starts like `bfrun -np 4 python train.py`; see `bfrun --help`";
        Diagnosis::new(&self.0).hint(hint).exit_code(2)
    }
}

/// Starts N copies of COMMAND as the ranks of one job, and supervises them.
#[derive(Debug, Parser)]
#[command(
    name = "bfrun",
    version,
    no_binary_name = true,
    disable_version_flag = true,
    args_override_self = true,
    override_usage = "bfrun -np N [OPTIONS] COMMAND...\n       bfrun status HOST:PORT\n       bfrun doctor [OPTIONS]\n       bfrun report [OPTIONS] PREFIX"
)]
pub struct Options {
    /// The number of ranks (also -np N)
    #[arg(long = "num-proc", value_name = "N", value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    pub ranks: usize,
    /// Go on while at least K ranks live
    #[arg(long = "min-np", value_name = "K", value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    pub min_ranks: Option<usize>,
    /// Admit newcomers, up to M ranks in all. Needs --min-np
    #[arg(long = "max-np", value_name = "M", value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    pub max_ranks: Option<usize>,
    /// The port at which each host takes newcomers. By default a free one, if --max-np is given
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(allow_negative_numbers = true)]
    pub port: Option<u16>,
    /// Add the ranks to a running job, through any of these hosts. Needs its BLUEFOG_SECRET
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_contact)]
    #[arg(conflicts_with_all = ["min_ranks", "max_ranks", "port"])]
    pub join: Vec<String>,
    /// Start a lost rank again while the others go on, up to N times in all
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    pub respawn: u32,
    /// After a failure, start the job again up to N times, on the hosts that still answer
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    pub max_restarts: u32,
    /// How long the ranks get to save and exit when the job stops, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    #[arg(allow_negative_numbers = true)]
    pub grace_period: Duration,
    /// How long a host may be out of reach before it is lost. By default 300, or 30 if the job may lose ranks
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(allow_negative_numbers = true)]
    host_timeout: Option<u32>,
    #[command(flatten)]
    pub cluster: ClusterOptions,
    /// More flags for mpirun, split as a shell would. Implies --mpi
    #[arg(long, value_name = "FLAGS", value_parser = split_flags, allow_hyphen_values = true)]
    pub extra_mpi_flags: Option<Words>,
    /// Set BLUEFOG_TIMELINE for the ranks; `bfrun report FILE` reads what they write
    #[arg(long, value_name = "FILE")]
    pub timeline_filename: Option<OsString>,
    /// The rank that gets bfrun's input, as for `breakpoint()`
    #[arg(long, value_name = "RANK", default_value = "0", allow_negative_numbers = true)]
    pub stdin: usize,
    /// Start each line of output with its rank
    #[arg(long)]
    pub tag_output: bool,
    /// Also write each rank's output to FOLDER/rankN.stdout and FOLDER/rankN.stderr
    #[arg(long, value_name = "FOLDER")]
    pub output_dir: Option<PathBuf>,
    /// Print what would be started, and contact no one
    #[arg(long)]
    pub dry_run: bool,
    /// Print what is started, to stderr
    #[arg(long)]
    pub verbose: bool,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    /// What each rank runs; everything from here on is passed unchanged
    #[arg(required = true)]
    pub command: Vec<OsString>,
}

/// Checks the hosts as a launch would, reports what each has, and times exchanges between them.
#[derive(Debug, Parser)]
#[command(name = "bfrun doctor", no_binary_name = true, args_override_self = true)]
pub struct DoctorOptions {
    /// Check for this many ranks, rather than one for each slot (also -np N)
    #[arg(long = "num-proc", value_name = "N", value_parser = parse_count)]
    pub ranks: Option<usize>,
    #[command(flatten)]
    pub cluster: ClusterOptions,
    /// Start no job to time exchanges
    #[arg(long)]
    pub no_exchange: bool,
    /// Report as JSON
    #[arg(long)]
    pub json: bool,
}

/// Lists the ranks of a job that takes newcomers, and their steps. Needs its BLUEFOG_SECRET.
#[derive(Debug, Parser)]
#[command(name = "bfrun status", no_binary_name = true)]
pub struct StatusOptions {
    /// Any of the job's hosts, with the job's --port
    #[arg(value_name = "HOST:PORT,...", required = true, value_delimiter = ',', value_parser = parse_contact)]
    pub contacts: Vec<String>,
}

/// Merges the ranks' timelines into one trace for Perfetto, and sums them up on one HTML page.
#[derive(Debug, Parser)]
#[command(name = "bfrun report", no_binary_name = true, args_override_self = true)]
pub struct ReportOptions {
    /// What the job had as --timeline-filename: the files are PREFIX0.json, PREFIX1.json and so on
    pub prefix: OsString,
    /// Write STEM.html and STEM.json. By default STEM is PREFIX-report
    #[arg(short, long, value_name = "STEM")]
    pub output: Option<OsString>,
}

// What a launch and the doctor share.
#[derive(Debug, Args)]
pub struct ClusterOptions {
    /// The hosts and their slots, such as a:4,me@b:4. By default Slurm's, or else this host
    #[arg(short = 'H', long, value_name = "LIST", allow_hyphen_values = true)]
    pub hosts: Vec<String>,
    /// A file with a host on each line, such as `a slots=4` (also -hostfile FILE)
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub hostfile: Option<PathBuf>,
    /// The port for ssh
    #[arg(short = 'p', long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub ssh_port: Option<u16>,
    /// The private key for ssh
    #[arg(short = 'i', long, value_name = "FILE")]
    pub ssh_identity_file: Option<PathBuf>,
    /// The user for ssh, on hosts that name none
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    pub ssh_user: Option<String>,
    /// The network between hosts, as interface names or subnets. By default, routes decide
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_network)]
    pub network_interface: Vec<Network>,
    /// Start through mpirun and use MPI between hosts, for InfiniBand and for mpi4py
    #[arg(long)]
    pub mpi: bool,
    /// Have MPI use InfiniBand, through UCX. Implies --mpi
    #[arg(long)]
    pub use_infiniband: bool,
    /// How GPU tensors travel. `mpi` implies --mpi
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub backend: Backend,
    /// How long a host may take to answer each check before launch
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = parse_seconds)]
    pub check_timeout: Duration,
    /// Use the Open MPI whose mpirun is FOLDER/bin/mpirun. Implies --mpi
    #[arg(long, value_name = "FOLDER")]
    pub prefix: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Backend {
    Auto,
    Nccl,
    Mpi,
}

impl Options {
    /// What has asked for MPI, if anything has.
    pub fn why_mpi(&self, environment: &Environment) -> Option<&'static str> {
        let flags = self.extra_mpi_flags.as_ref().map(|_| "--extra-mpi-flags");
        self.cluster.why_mpi(environment).or(flags)
    }

    /// Whether the job goes on after a loss.
    pub fn survives(&self) -> bool {
        self.min_ranks.is_some() || !self.join.is_empty()
    }

    /// The flag that makes it a job that admits newcomers, if one does.
    pub fn why_open(&self) -> Option<&'static str> {
        let reasons = [
            (!self.join.is_empty(), "--join"),
            (self.max_ranks.is_some(), "--max-np"),
            (self.port.is_some(), "--port"),
            (self.respawn > 0, "--respawn"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Whether the ranks of other hosts go on if bfrun is lost. They must not if it may restart the
    /// job, or two jobs could run at once.
    pub fn ranks_outlive_bfrun(&self) -> bool {
        self.survives() && self.max_restarts == 0
    }

    /// Why the flags do not go together, if they do not.
    pub fn conflict(&self) -> Option<String> {
        let Self { ranks, min_ranks, max_ranks, stdin, .. } = *self;
        Some(match (min_ranks, max_ranks, self.why_open()) {
            (Some(least), ..) if least > ranks => {
                format!("--min-np is {least}, but the job has only {ranks} ranks")
            }
            (_, Some(most), _) if most < ranks => {
                format!("--max-np is {most}, but the job starts with {ranks} ranks")
            }
            (.., Some(flag)) if !self.survives() => {
                format!("{flag} needs --min-np, the fewest ranks with which the job goes on")
            }
            (.., Some(flag)) if self.max_restarts > 0 => format!(
                "--max-restarts cannot go with {flag}, since the job may be running elsewhere; use --respawn"
            ),
            (Some(least), most, _) if self.respawn > 0 && least == most.unwrap_or(ranks) => {
                format!(
                    "--respawn could never act, since with --min-np {least} the first loss ends the job; lower that"
                )
            }
            _ if stdin >= ranks => {
                format!("--stdin is {stdin}, but the job's last rank is {}", ranks - 1)
            }
            _ => return None,
        })
    }

    /// A job of fixed size has nothing better to do than to wait.
    pub fn host_timeout(&self) -> Duration {
        let default = if self.survives() { 30 } else { 300 };
        Duration::from_secs(self.host_timeout.unwrap_or(default).into())
    }
}

impl ClusterOptions {
    /// What has asked for MPI, if anything has.
    pub fn why_mpi(&self, environment: &Environment) -> Option<&'static str> {
        let transport = environment.text(TRANSPORT).unwrap_or_default();
        let reasons = [
            (self.mpi, "--mpi"),
            (self.use_infiniband, "--use-infiniband"),
            (self.backend == Backend::Mpi, "--backend mpi"),
            (self.prefix.is_some(), "--prefix"),
            (transport.trim().eq_ignore_ascii_case("mpi"), "BLUEFOG_TRANSPORT=mpi"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// The flags with which another bfrun reaches hosts as this one does.
    pub fn access_flags(&self) -> Vec<OsString> {
        let networks = self.network_interface.iter().map(|it| Some(it.to_string().into()));
        let valued = [
            ("--ssh-port", self.ssh_port.map(|port| port.to_string().into())),
            ("--ssh-identity-file", self.ssh_identity_file.clone().map(Into::into)),
            ("--ssh-user", self.ssh_user.clone().map(Into::into)),
            ("--check-timeout", Some(self.check_timeout.as_secs().to_string().into())),
            ("--prefix", self.prefix.clone().map(Into::into)),
        ];
        let valued = valued.into_iter().chain(networks.map(|it| ("--network-interface", it)));
        let flags = valued
            .filter_map(|(flag, value)| Some([OsString::from(flag), value?].join(OsStr::new("="))));
        let uses_mpi = self.mpi || self.backend == Backend::Mpi;
        let switches = [(uses_mpi, "--mpi"), (self.use_infiniband, "--use-infiniband")];
        flags.chain(switches.into_iter().filter(|it| it.0).map(|it| it.1.into())).collect()
    }
}

/// Under this name clap takes the list as one value.
type Words = Vec<String>;

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds: u32 = text.parse().map_err(|_| "expected a whole number of seconds")?;
    Ok(Duration::from_secs(seconds.into()))
}

/// mpirun takes a flag with one dash or two, and with or without `=VALUE`.
pub fn flag_name(word: &str) -> Option<&str> {
    let flag = word.strip_prefix('-')?.trim_start_matches('-');
    flag.split('=').next()
}

fn split_flags(text: &str) -> Result<Words, &'static str> {
    const OURS: [&str; 8] = ["H", "host", "hostfile", "machinefile", "n", "np", "c", "N"];
    let words = shlex::split(text).ok_or("a quote or an escape is left open")?;
    if words.iter().filter_map(|word| flag_name(word)).any(|name| OURS.contains(&name)) {
        return Err("give hosts and the number of ranks to bfrun itself, which checks them");
    }
    Ok(words)
}
