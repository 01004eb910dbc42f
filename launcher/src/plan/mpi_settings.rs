//! The environment variables for Open MPI: in the ranks, and in mpirun.

use std::iter;

use ipnet::IpNet;

use super::mpirun::{Logins, Mpirun};
use super::settings::Settings;
use crate::agent::login::SRUN_INPUTS;
use crate::options::{Options, flag_name};
use crate::probe::network::Endpoint;
use crate::scratch::Folders;
use crate::variables::{self, Environment};

/// How the user may have chosen the network for the ranks, and for Open MPI's daemons.
const RANKS_NETWORK: [&str; 2] = ["btl_tcp_if_include", "btl_tcp_if_exclude"];
const DAEMONS_NETWORK: [&str; 4] =
    ["oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude"];
/// Where Open MPI's components put shared memory. `vader` is the name of `sm` in Open MPI 4.
const BACKING_FOLDERS: [&str; 3] =
    ["btl_vader_backing_directory", "osc_sm_backing_directory", "osc_rdma_backing_directory"];
/// What mpirun sets for the processes that it starts.
const FROM_MPIRUN: &str =
    "OMPI_* OPAL_* ORTE_* PMIX_* PRTE_* HWLOC_* HFI_NO_BACKTRACE IPATH_NO_BACKTRACE";
/// By these, a process of an outer launcher would take its ranks for ours.
const OUTER_JOB: &str = "PMIX_ID PMIX_NAMESPACE PMIX_RANK PMIX_SERVER_URI*";
/// With these, mpirun would take hosts from a scheduler and start its daemons through that.
const SCHEDULERS: &str = "PBS_* LSB_* SGE_* PE_HOSTFILE";

/// Without `--mpi`, a program that starts MPI would be a world of one rank, and never know. These
/// make its start fail: mpi4py then prints the first value, and Open MPI the second.
const GUARDS: [(&str, &str); 2] = [
    ("MPI4PY_LIBMPI", "to use MPI, start the job with `bfrun --mpi`"),
    ("OMPI_MCA_pml", "MPI needs `bfrun --mpi`"),
];

pub fn without_mpi(ranks: usize) -> Settings {
    let mut settings = Settings::default();
    settings.removed.push(OUTER_JOB.into());
    GUARDS.iter().filter(|_| ranks > 1).for_each(|(name, value)| settings.fix(name, value));
    settings
}

/// For a job that a rank of another starts.
pub fn remove_guards(environment: &mut Environment) {
    environment.0.retain(|name, value| !GUARDS.iter().any(|it| name == it.0 && value == it.1));
}

/// A variable by which the user has chosen how MPI is to cross hosts.
pub fn users_network(users: &Environment) -> Option<String> {
    let mut names = RANKS_NETWORK.iter().map(|parameter| format!("OMPI_MCA_{parameter}"));
    let ucx = users.text("OMPI_MCA_pml").filter(|it| it == "ucx").map(|_| "OMPI_MCA_pml".into());
    names.find(|name| users.get(name).is_some()).or(ucx)
}

pub struct MpiChooser<'a> {
    pub options: &'a Options,
    pub users: &'a Environment,
    pub mpirun: &'a Mpirun,
}

impl MpiChooser<'_> {
    /// For the ranks. `load` is their host's number of cores, and of ranks.
    pub fn for_job(&self, is_spread: bool, load: Option<(usize, usize)>) -> Settings {
        let (mut settings, infiniband) = (Settings::default(), self.options.cluster.use_infiniband);
        settings.set("OMPI_MCA_pml", if infiniband { "ucx" } else { "ob1" }, infiniband);
        // Without TCP no rank opens a port. Open MPI 5 accepts `vader` for its `sm`.
        let transports = if is_spread && !infiniband { "self,vader,tcp" } else { "self,vader" };
        settings.suggest("OMPI_MCA_btl", transports);
        if load.is_some_and(|(cores, ranks)| ranks > cores) {
            settings.suggest("OMPI_MCA_mpi_yield_when_idle", "1");
        }
        let installation = &self.mpirun.installation;
        installation.library.iter().for_each(|it| settings.suggest("MPI4PY_LIBMPI", it));
        installation.prefix.iter().for_each(|it| settings.fix(variables::MPI_PREFIX, it));
        settings
    }

    /// For the ranks of a host that has these variables.
    pub fn for_site(
        &self,
        endpoint: Option<&Endpoint>,
        folders: &Folders,
        variables: &Environment,
    ) -> Settings {
        let mut settings = self.overruled();
        settings.removed.push(OUTER_JOB.into());
        settings.suggest(variables::SECRET, &self.mpirun.secret);
        for name in BACKING_FOLDERS.map(|parameter| format!("OMPI_MCA_{parameter}")) {
            if variables.get(name.replace("vader", "sm")).is_none() {
                settings.suggest(&name, &folders.shared_memory);
            }
        }
        if let Some(endpoint) = endpoint.filter(|_| self.may_choose(&RANKS_NETWORK)) {
            settings.fix("OMPI_MCA_btl_tcp_if_include", &endpoint.interface);
            let other_family = if endpoint.address.is_ipv4() { "6" } else { "4" };
            settings.suggest("OMPI_MCA_btl_tcp_disable_family", other_family);
        }
        settings
    }

    /// Patterns for what a rank should take from mpirun, in spite of its host's `variables`.
    pub fn inherited(&self, variables: &Environment) -> String {
        let flags = self.options.extra_mpi_flags.as_deref().unwrap_or_default();
        let exported = flags.windows(2).filter(|pair| flag_name(&pair[0]) == Some("x"));
        let mut patterns: Vec<_> = exported.flat_map(|pair| pair[1].split('=').next()).collect();
        patterns.extend(["LD_LIBRARY_PATH"].iter().filter(|name| variables.get(name).is_none()));
        format!("{FROM_MPIRUN} {}", patterns.join(" "))
    }

    /// The whole environment of mpirun. `endpoints` are those of all hosts.
    pub fn for_mpirun(&self, endpoints: &[&Endpoint], folders: &Folders) -> Environment {
        let mut settings = self.overruled();
        settings.removed.push(SCHEDULERS.into());
        if self.options.cluster.use_infiniband {
            settings.removed.push("OMPI_MCA_pml".into());
        }
        settings.fix("TMPDIR", &folders.session);
        settings.suggest("HOME", &folders.session); // It refuses to start without one.
        // Under the names of Open MPI 5 and 4.
        let mut suggest = |five: &str, four: &str, value: &str| {
            settings.suggest(&format!("PRTE_MCA_{five}"), value);
            settings.suggest(&format!("OMPI_MCA_{four}"), value);
        };
        if let Some(network) = network_of(endpoints).filter(|_| self.may_choose(&DAEMONS_NETWORK)) {
            suggest("prte_if_include", "oob_tcp_if_include", &network);
        }
        match &self.mpirun.logins {
            Logins::None => {}
            Logins::Srun(flags) => suggest("plm_slurm_args", "plm_slurm_args", flags),
            Logins::Ssh(flags) => {
                suggest("plm_ssh_args", "plm_rsh_args", flags);
                // Only the launching host is known to have the keys.
                suggest("plm_ssh_no_tree_spawn", "plm_rsh_no_tree_spawn", "1");
                suggest("prte_keep_fqdn_hostnames", "orte_keep_fqdn_hostnames", "1");
                // The values would show on the daemons' command lines.
                suggest("plm_ssh_pass_environ_mca_params", "plm_rsh_pass_environ_mca_params", "0");
            }
        }
        let uses_srun = matches!(self.mpirun.logins, Logins::Srun(_));
        settings.removed.push(if uses_srun { SRUN_INPUTS } else { "SLURM_*" }.into());
        let mut environment = self.users.clone();
        environment.0.retain(|_, value| !value.is_empty()); // Or it would undo a rank's default.
        remove_guards(&mut environment);
        settings.apply_to(&mut environment);
        environment
    }

    /// Takes out the user's variables that would contradict `--network-interface`.
    fn overruled(&self) -> Settings {
        let mut settings = Settings::default();
        if self.has_network_flag() {
            let parameters = RANKS_NETWORK.iter().chain(&DAEMONS_NETWORK).copied();
            settings.removed.extend(parameters.flat_map(spellings));
        }
        settings
    }

    fn has_network_flag(&self) -> bool {
        !self.options.cluster.network_interface.is_empty()
    }

    /// Open MPI refuses to both include and exclude, so any choice by the user replaces ours.
    fn may_choose(&self, parameters: &[&str]) -> bool {
        let flags = self.options.extra_mpi_flags.as_deref().unwrap_or_default();
        let is_set = |parameter: &&str| {
            flags.iter().any(|word| word == parameter)
                || spellings(parameter).iter().any(|name| self.users.get(name).is_some())
        };
        self.has_network_flag() || !parameters.iter().any(is_set)
    }
}

/// One name or IPv4 subnet for all these endpoints, if there is a telling one. mpirun gives the same
/// list to all its daemons, and version 5 can crash on a name that a host does not have.
fn network_of(endpoints: &[&Endpoint]) -> Option<String> {
    let first = endpoints.first()?;
    if endpoints.iter().all(|it| it.interface == first.interface) {
        return Some(first.interface.clone());
    }
    let mut subnets = iter::successors(Some(IpNet::from(first.address)), IpNet::supernet);
    let subnet = subnets.find(|subnet| endpoints.iter().all(|it| subnet.contains(&it.address)))?;
    (first.address.is_ipv4() && subnet.prefix_len() >= 8).then(|| subnet.to_string())
}

fn spellings(parameter: &str) -> [String; 2] {
    ["OMPI", "PRTE"].map(|project| format!("{project}_MCA_{parameter}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command_line::options;

    /// For four ranks on a host with eth0 and that many cores.
    fn setting(name: &str, flags: &str, users: &[(&str, &str)], cores: usize) -> Option<String> {
        let (options, users) = (options(&format!("-np 4 {flags} true")), Environment::of(users));
        let chooser = MpiChooser { options: &options, users: &users, mpirun: &Mpirun::default() };
        let endpoint = Endpoint { interface: "eth0".into(), address: [10, 0, 0, 1].into() };
        let (mut settings, mut ranks) = (chooser.for_job(true, Some((cores, 4))), users.clone());
        settings.add(chooser.for_site(Some(&endpoint), &Folders::default(), &users));
        settings.apply_to(&mut ranks);
        ranks.text(name)
    }

    #[test]
    fn mpi_yields_once_the_cores_run_out() {
        let yields = |cores| setting("OMPI_MCA_mpi_yield_when_idle", "", &[], cores).is_some();
        assert_eq!([4, 3].map(yields), [false, true]);
    }

    #[test]
    fn a_flag_beats_the_environment_which_beats_a_default() {
        let names = ["OMPI_MCA_btl", "OMPI_MCA_pml"];
        let get = |name| setting(name, "--use-infiniband", &names.map(|it| (it, "mine")), 1);
        assert_eq!(names.map(get), [Some("mine".into()), Some("ucx".into())]);
    }

    #[test]
    fn the_users_own_network_for_mpi_gives_way_only_to_the_flag() {
        let get = |flags, users| setting("OMPI_MCA_btl_tcp_if_include", flags, users, 1);
        let users = [("OMPI_MCA_btl_tcp_if_exclude", "lo")];
        assert_eq!(get("", &[]), Some("eth0".into()));
        assert_eq!(get("", &users), None);
        assert_eq!(get("--extra-mpi-flags '--mca btl_tcp_if_exclude lo'", &[]), None);
        assert_eq!(get("--network-interface eth0", &users), Some("eth0".into()));
    }
}
