//! Passes variables from an agent through Open MPI to the wrappers, by renaming them on the way.
//!
//! mpirun would otherwise change some, act on others, and copy the launching host's `OMPI_MCA_`
//! settings over those of every other host.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::variables::{Environment, FOR_RANKS, Variables, matches};

/// The agent points `TMPDIR` at the job's folder, and mpirun may put its own folder first on
/// `PATH`, ahead of the user's `python`.
const CHANGED: &str = "PATH TMPDIR";
/// With these, mpirun would take hosts from a scheduler and start its daemons through that.
const HIDDEN: &str = "SLURM_* PBS_* LSB_* SGE_* PE_HOSTFILE";

/// The environment for Open MPI, from the one that is meant for the ranks.
pub fn pack(mut environment: Environment, mut renamed: Variables) -> Environment {
    renamed.retain(|(name, _)| environment.get(name).is_none());
    let at_risk = |name: &OsStr| matches(name, CHANGED) || matches(name, HIDDEN);
    renamed.extend(environment.0.clone().into_iter().filter(|(name, _)| at_risk(name)));
    environment.0.retain(|name, _| !matches(name, HIDDEN));
    for (name, value) in renamed {
        let packed: OsString = [FOR_RANKS.as_ref(), &name[..]].into_iter().collect();
        environment.0.insert(packed, value);
    }
    environment
}

/// A rank's environment, from its wrapper's. What the user had mpirun set still beats a default.
pub fn unpack(environment: &Environment) -> Environment {
    let mut ranks = environment.clone();
    ranks.0.retain(|name, _| !matches(name, CHANGED));
    for (packed, value) in &environment.0 {
        if let Some(name) = packed.as_bytes().strip_prefix(FOR_RANKS.as_bytes()) {
            let name = OsStr::from_bytes(name);
            ranks.0.remove(packed);
            if ranks.get(name).is_none() {
                ranks.0.insert(name.into(), value.clone());
            }
        }
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_what_mpirun_must_not_see_or_change() {
        let users = Environment::of(&[("PATH", "/a"), ("SLURM_JOBID", "7"), ("A", "user")]);
        let defaults = Environment::of(&[("A", "ours"), ("B", "ours"), ("C", "ours")]);
        let mut mpiruns = pack(users, defaults.0.into_iter().collect());
        assert_eq!(mpiruns.get("SLURM_JOBID"), None);
        mpiruns.0.extend(Environment::of(&[("PATH", "/b"), ("TMPDIR", "/c"), ("C", "flag")]).0);
        let ranks =
            [("PATH", "/a"), ("SLURM_JOBID", "7"), ("A", "user"), ("B", "ours"), ("C", "flag")];
        assert_eq!(unpack(&mpiruns).0, Environment::of(&ranks).0);
    }
}
