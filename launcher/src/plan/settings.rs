//! What bfrun adds to the environment of the ranks. `mpi_settings` has Open MPI's part.

use std::ffi::OsString;
use std::net::IpAddr;

use crate::options::{Backend, Options};
use crate::probe::network::Endpoint;
use crate::variables::{self, Environment};

/// Changes to an environment. A default gives way to the user's value; a fixed setting does not.
#[derive(Default)]
pub struct Settings {
    /// Each with whether it is fixed.
    values: Vec<(String, OsString, bool)>,
    /// Patterns for the variables to take out first.
    pub removed: Vec<String>,
}

impl Settings {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>, is_fixed: bool) {
        self.values.push((name.into(), value.into(), is_fixed));
    }

    pub fn suggest(&mut self, name: &str, value: impl Into<OsString>) {
        self.set(name, value, false);
    }

    pub fn fix(&mut self, name: &str, value: impl Into<OsString>) {
        self.set(name, value, true);
    }

    pub fn add(&mut self, other: Self) {
        self.values.extend(other.values);
        self.removed.extend(other.removed);
    }

    /// The values that take effect.
    pub fn changes_to(self, environment: &Environment) -> Vec<(String, OsString)> {
        let values = self.values.into_iter();
        let effective =
            values.filter(|(name, _, is_fixed)| *is_fixed || environment.get(name).is_none());
        effective.map(|(name, value, _)| (name, value)).collect()
    }

    pub fn apply_to(self, environment: &mut Environment) {
        environment.remove(&self.removed.join(" "));
        for (name, value) in self.changes_to(environment) {
            environment.set(&name, value);
        }
    }
}

pub struct Chooser<'a> {
    pub options: &'a Options,
    pub users: &'a Environment,
}

impl Chooser<'_> {
    /// What the user would otherwise have to set. `load` is a host's number of cores, and of ranks.
    pub fn for_user(&self, load: Option<(usize, usize)>, terminal: Option<(u16, u16)>) -> Settings {
        let mut settings = Settings::default();
        if let Some((cores, ranks)) = load {
            settings.suggest("OMP_NUM_THREADS", (cores / ranks.max(1)).max(1).to_string());
        }
        settings.suggest("PYTHONUNBUFFERED", "1");
        if let Some((columns @ 1.., lines @ 1..)) = terminal {
            // The ranks write to pipes, so this is how a progress bar learns its width.
            settings.suggest("COLUMNS", columns.to_string());
            settings.suggest("LINES", lines.to_string());
        }
        if let Some(file) = &self.options.timeline_filename {
            settings.fix(variables::TIMELINE, file);
        }
        if self.options.cluster.backend == Backend::Mpi {
            settings.fix(variables::OPS_ON_CPU, "1");
        }
        settings
    }

    /// What describes the job. A rank's wrapper adds its own place in it.
    pub fn for_job(&self, ranks: usize, restarts: u32, launcher: IpAddr) -> Settings {
        let mut settings = Settings::default();
        settings.fix("OMPI_COMM_WORLD_SIZE", ranks.to_string());
        settings.fix(variables::LAUNCHER_ADDRESS, launcher.to_string());
        settings.fix(variables::RESTARTS, restarts.to_string());
        settings
    }

    /// The rest of torchrun's variables, for the host that is `node` among the `nodes` with ranks.
    pub fn for_torch(
        &self,
        job: &str,
        restarts: u32,
        (address, port): (IpAddr, Option<u16>),
        node: usize,
        nodes: usize,
    ) -> Settings {
        let mut settings = Settings::default();
        // Beside a rank, an address is that of an outer job.
        let is_nested = self.users.get("RANK").is_some();
        settings.set("MASTER_ADDR", address.to_string(), is_nested);
        port.iter().for_each(|port| settings.set("MASTER_PORT", port.to_string(), is_nested));
        settings.fix("GROUP_RANK", node.to_string());
        settings.fix("GROUP_WORLD_SIZE", nodes.to_string());
        settings.fix("ROLE_NAME", "default");
        settings.fix("TORCHELASTIC_RUN_ID", job);
        settings.fix("TORCHELASTIC_RESTART_COUNT", restarts.to_string());
        settings.fix("TORCHELASTIC_MAX_RESTARTS", self.options.max_restarts.to_string());
        settings.fix("TORCHELASTIC_USE_AGENT_STORE", "False");
        settings
    }

    /// For the ranks of the host that has this endpoint.
    pub fn for_endpoint(&self, Endpoint { interface, .. }: &Endpoint) -> Settings {
        let mut settings = Settings::default();
        let is_chosen = !self.options.cluster.network_interface.is_empty();
        // Without the `=`, NCCL takes eth1 to mean eth10 too.
        settings.set("NCCL_SOCKET_IFNAME", format!("={interface}"), is_chosen);
        settings.set("GLOO_SOCKET_IFNAME", interface, is_chosen);
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command_line::options;

    #[test]
    fn cores_are_divided_and_a_flag_beats_the_environment_which_beats_a_default() {
        let options = options("-np 4 --timeline-filename flag true");
        for (cores, threads) in [(32, "8"), (11, "2"), (3, "1")] {
            let mut ranks =
                Environment::of(&[(variables::TIMELINE, "a"), ("PYTHONUNBUFFERED", "0")]);
            let chooser = Chooser { options: &options, users: &ranks.clone() };
            chooser.for_user(Some((cores, 4)), None).apply_to(&mut ranks);
            let expected = [
                (variables::TIMELINE, "flag"),
                ("PYTHONUNBUFFERED", "0"),
                ("OMP_NUM_THREADS", threads),
            ];
            assert_eq!(ranks.0, Environment::of(&expected).0);
        }
    }
}
