//! The environment variables through which the parts of a job find one another.
//!
//! The settings that bfrun chooses for other software are in `plan::settings`.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};

/// The Open MPI installation to use instead of the wheel's. The Python package reads it too.
pub const MPI_PREFIX: &str = "BLUEFOG_MPI_PREFIX";
/// The file name for the ranks' timelines.
pub const TIMELINE: &str = "BLUEFOG_TIMELINE";
/// Keeps tensors off NCCL.
pub const OPS_ON_CPU: &str = "BLUEFOG_OPS_ON_CPU";
/// The address at which every rank reaches the launching host.
pub const LAUNCHER_ADDRESS: &str = "BLUEFOG_LAUNCHER_ADDRESS";
/// How often the job has been started again.
pub const RESTARTS: &str = "BLUEFOG_RESTARTS";
/// Which links the ranks use.
pub const TRANSPORT: &str = "BLUEFOG_TRANSPORT";
/// What a newcomer must know. It also keeps the TCP link's secret from those who can read MPI's traffic.
pub const SECRET: &str = "BLUEFOG_SECRET";

/// Names and values, in the form that crosses to another host.
pub type Variables = Vec<(OsString, OsString)>;

/// A process's variables, as a value.
#[derive(Clone, Default)]
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        Self(env::vars_os().collect())
    }

    #[cfg(test)]
    pub fn of(variables: &[(&str, &str)]) -> Self {
        Self(variables.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsString> {
        self.0.get(name.as_ref()).filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    /// Takes out the variables that [`matches()`] finds.
    pub fn remove(&mut self, patterns: &str) {
        self.0.retain(|name, _| !matches(name, patterns));
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.to_string_lossy().into())
    }

    /// Reads a flag as the Python package does.
    pub fn is_on(&self, name: &str) -> bool {
        let word = self.text(name).unwrap_or_default().trim().to_lowercase();
        ["1", "true", "yes", "on", "t", "y"].contains(&&word[..])
    }
}

/// `patterns` has spaces between its items, each of which is a name, or a prefix and `*`.
pub fn matches(name: &OsStr, patterns: &str) -> bool {
    patterns.split(' ').any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_encoded_bytes().starts_with(prefix.as_bytes()),
        None => name == pattern,
    })
}
