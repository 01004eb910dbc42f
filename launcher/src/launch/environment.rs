//! What bfrun adds to the ranks' environment.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

use super::mpirun::Installation;
use super::options::Options;
use crate::variables;

/// The facts about this host that a plan depends on.
#[derive(Default)]
pub struct Host {
    pub cores: usize,
    pub variables: HashMap<OsString, OsString>,
    /// Columns and lines, if stderr is a terminal.
    pub terminal: Option<(u16, u16)>,
}

impl Host {
    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&OsString> {
        let value = self.variables.get(OsStr::new(name));
        value.filter(|value| !value.is_empty())
    }
}

/// Defaults give way to the user's environment; what a flag asks for does not.
pub fn settings(
    options: &Options,
    installation: &Installation,
    host: &Host,
) -> Vec<(&'static str, OsString)> {
    let threads = (host.cores / options.ranks).max(1);
    let mut settings = vec![
        ("OMP_NUM_THREADS", threads.to_string().into()),
        ("PYTHONUNBUFFERED", "1".into()),
        // Shared memory only, so no rank opens a port. Open MPI 5 accepts `vader` for its `sm`.
        ("OMPI_MCA_pml", "ob1".into()),
        ("OMPI_MCA_btl", "self,vader".into()),
    ];
    if options.ranks > host.cores {
        settings.push(("OMPI_MCA_mpi_yield_when_idle", "1".into()));
    }
    if let Some((columns @ 1.., lines @ 1..)) = host.terminal {
        // The ranks write to pipes, so this is how a progress bar learns its width.
        settings.push(("COLUMNS", columns.to_string().into()));
        settings.push(("LINES", lines.to_string().into()));
    }
    if let Some(library) = &installation.library {
        settings.push(("MPI4PY_LIBMPI", library.into()));
    }
    settings.retain(|(name, _)| host.get(name).is_none());

    if let Some(prefix) = &installation.prefix {
        settings.push((variables::MPI_PREFIX, prefix.into()));
    }
    if let Some(timeline) = &options.timeline_filename {
        settings.push((variables::TIMELINE, timeline.clone()));
    }
    settings
}

/// The user's values of what is changed on the way to a rank. The guard points `TMPDIR` at the
/// job's folder, and mpirun may put its own folder first on `PATH`, ahead of the user's `python`.
pub fn restored(host: &Host) -> Vec<(OsString, Option<OsString>)> {
    let original = |name: &str| (name.into(), host.variables.get(OsStr::new(name)).cloned());
    ["PATH", "TMPDIR"].map(original).into()
}

#[cfg(test)]
mod tests {
    use super::super::options::tests::options;
    use super::*;

    fn setting(name: &str, line: &str, host: &Host) -> Option<String> {
        let settings = settings(&options(line), &Installation::default(), host);
        let (_, value) = settings.into_iter().find(|setting| setting.0 == name)?;
        value.into_string().ok()
    }

    #[test]
    fn cores_are_divided_and_mpi_yields_once_they_run_out() {
        let host = Host { cores: 8, ..Host::default() };
        for (ranks, threads, yields) in [(1, 8, false), (3, 2, false), (8, 1, false), (9, 1, true)]
        {
            let get = |name| setting(name, &format!("-np {ranks} true"), &host);
            assert_eq!(get("OMP_NUM_THREADS"), Some(threads.to_string()));
            assert_eq!(get("OMPI_MCA_mpi_yield_when_idle").is_some(), yields);
        }
    }

    #[test]
    fn a_flag_beats_the_environment_which_beats_a_default() {
        let names = ["OMPI_MCA_btl", variables::TIMELINE];
        let host = Host {
            variables: names.map(|name| (name.into(), "mine".into())).into(),
            ..Host::default()
        };
        let get = |name| setting(name, "-np 1 --timeline-filename flag true", &host);
        assert_eq!(names.map(get), [None, Some("flag".into())]);
    }
}
