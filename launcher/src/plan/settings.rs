//! What bfrun adds to the environment of the ranks, and of Open MPI's own processes.

use std::ffi::OsString;

use super::mpirun::Installation;
use crate::options::{Backend, Options};
use crate::probe::network::Endpoint;
use crate::variables::{self, Environment};

/// How the user may have chosen the network for the ranks, and for Open MPI's daemons.
const RANKS_NETWORK: [&str; 2] = ["btl_tcp_if_include", "btl_tcp_if_exclude"];
const DAEMONS_NETWORK: [&str; 4] =
    ["oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude"];

pub type Setting = (&'static str, OsString);

/// Chooses settings. A default gives way to the user's environment; what a flag asks for does not.
pub struct Chooser<'a> {
    pub options: &'a Options,
    pub users: &'a Environment,
    /// Whether the job has more than one host, counting the launching one.
    pub is_spread: bool,
}

impl Chooser<'_> {
    /// For the ranks of every host. `terminal` is the size of bfrun's, in columns and lines.
    pub fn for_job(&self, mpi: &Installation, terminal: Option<(u16, u16)>) -> Vec<Setting> {
        let cluster = &self.options.cluster;
        let mut settings = vec![("PYTHONUNBUFFERED", "1".into())];
        if !cluster.use_infiniband {
            settings.push(("OMPI_MCA_pml", "ob1".into()));
        }
        // Without TCP no rank opens a port. Open MPI 5 accepts `vader` for its `sm`.
        let uses_tcp = self.is_spread && !cluster.use_infiniband;
        let transports = if uses_tcp { "self,vader,tcp" } else { "self,vader" };
        settings.push(("OMPI_MCA_btl", transports.into()));
        if self.options.min_ranks.is_some() {
            // Finalizing must not wait for a rank that has died.
            settings.push(("OMPI_MCA_async_mpi_finalize", "1".into()));
        }
        if let Some((columns @ 1.., lines @ 1..)) = terminal {
            // The ranks write to pipes, so this is how a progress bar learns its width.
            settings.push(("COLUMNS", columns.to_string().into()));
            settings.push(("LINES", lines.to_string().into()));
        }
        settings.extend(mpi.library.clone().map(|library| ("MPI4PY_LIBMPI", library.into())));
        let mut settings = self.defaults(settings);

        let asked = [
            (variables::MPI_PREFIX, mpi.prefix.clone().map(Into::into)),
            (variables::TIMELINE, self.options.timeline_filename.clone()),
            (variables::OPS_ON_CPU, (cluster.backend == Backend::Mpi).then(|| "1".into())),
            ("OMPI_MCA_pml", cluster.use_infiniband.then(|| "ucx".into())),
        ];
        settings.extend(asked.into_iter().filter_map(|(name, value)| Some((name, value?))));
        settings
    }

    /// For the ranks of one host.
    pub fn for_cores(&self, cores: usize, ranks: usize) -> Vec<Setting> {
        let threads = (cores / ranks.max(1)).max(1);
        let mut settings = vec![("OMP_NUM_THREADS", threads.to_string().into())];
        if ranks > cores {
            settings.push(("OMPI_MCA_mpi_yield_when_idle", "1".into()));
        }
        self.defaults(settings)
    }

    /// For the ranks of the host that has this endpoint.
    pub fn for_endpoint(&self, endpoint: &Endpoint) -> Vec<Setting> {
        let mut settings = Vec::new();
        if self.may_choose(&RANKS_NETWORK) {
            let other_family = if endpoint.address.is_ipv4() { "6" } else { "4" };
            settings.push(("OMPI_MCA_btl_tcp_if_include", endpoint.interface.clone().into()));
            settings.extend(
                self.defaults(vec![("OMPI_MCA_btl_tcp_disable_family", other_family.into())]),
            );
        }
        if self.has_network_flag() || self.users.get("NCCL_SOCKET_IFNAME").is_none() {
            // Without the `=`, NCCL takes eth1 to mean eth10 too.
            settings.push(("NCCL_SOCKET_IFNAME", format!("={}", endpoint.interface).into()));
        }
        settings
    }

    /// For mpirun or its daemon on that host, under the names of Open MPI 5 and 4.
    pub fn for_daemon(&self, endpoint: &Endpoint) -> Vec<Setting> {
        let names = ["PRTE_MCA_prte_if_include", "OMPI_MCA_oob_tcp_if_include"];
        let names = names.into_iter().filter(|_| self.may_choose(&DAEMONS_NETWORK));
        names.map(|name| (name, endpoint.interface.clone().into())).collect()
    }

    /// The user's variables that would contradict `--network-interface`.
    pub fn overruled(&self) -> Vec<OsString> {
        let parameters = RANKS_NETWORK.iter().chain(&DAEMONS_NETWORK).copied();
        let parameters = parameters.filter(|_| self.is_spread && self.has_network_flag());
        parameters.flat_map(spellings).map(Into::into).collect()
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

    fn defaults(&self, mut settings: Vec<Setting>) -> Vec<Setting> {
        settings.retain(|(name, _)| self.users.get(name).is_none());
        settings
    }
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
        let chooser = Chooser { options: &options, users: &users, is_spread: true };
        let endpoint = Endpoint { interface: "eth0".into(), address: [10, 0, 0, 1].into() };
        let job = chooser.for_job(&Installation::default(), None);
        let all = [job, chooser.for_cores(cores, 4), chooser.for_endpoint(&endpoint)].concat();
        all.into_iter().find(|setting| setting.0 == name)?.1.into_string().ok()
    }

    #[test]
    fn cores_are_divided_and_mpi_yields_once_they_run_out() {
        for (cores, threads, yields) in
            [(32, 8, false), (11, 2, false), (4, 1, false), (3, 1, true)]
        {
            let get = |name| setting(name, "", &[], cores);
            assert_eq!(get("OMP_NUM_THREADS"), Some(threads.to_string()));
            assert_eq!(get("OMPI_MCA_mpi_yield_when_idle").is_some(), yields);
        }
    }

    #[test]
    fn a_flag_beats_the_environment_which_beats_a_default() {
        let names = ["OMPI_MCA_btl", variables::TIMELINE, "OMPI_MCA_pml"];
        let users = names.map(|name| (name, "mine"));
        let get = |name| setting(name, "--timeline-filename flag --use-infiniband", &users, 1);
        assert_eq!(names.map(get), [None, Some("flag".into()), Some("ucx".into())]);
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
