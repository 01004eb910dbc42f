//! The command that starts an agent on a host, and the environment variables that are sent there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use crate::hosts::{Access, Host};
use crate::options::ClusterOptions;
use crate::protocol::AGENT_MODE;
use crate::variables::{Environment, Variables, matches};

/// A control master that we started would outlive the job, though one that exists is still used.
/// The other settings are meant for the user's own logins, and would be in our way; OpenSSH knows
/// the last three only from version 8.7. Without keepalives, an outage does not end the login.
const SSH_FLAGS: &str = "-T -x -oBatchMode=yes -oControlMaster=no -oServerAliveInterval=0 \
    -oClearAllForwardings=yes -oRemoteCommand=none -oIgnoreUnknown=* -oStdinNull=no \
    -oSessionType=default -oForkAfterAuthentication=no";
/// One task, which holds all that the job has on its node.
const SRUN_FLAGS: &str = "--nodes=1 --ntasks=1 --ntasks-per-node=1 --mpi=none --export=ALL --quiet";
pub const SRUN_SHARING: &str = "--overlap --whole --cpu-bind=none";
/// srun reads these as flags. They would give the agent one task's share, or label its replies.
pub const SRUN_INPUTS: &str = "SLURM_CPU_BIND* SLURM_CPUS_PER_* SLURM_GPU_BIND SLURM_GPUS* \
    SLURM_LABELIO SLURM_NTASKS_PER_* SLURM_TRES_* SRUN_CPUS_PER_TASK SLURM_EXACT SLURMD_TRES_*";
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
/// These describe a login on the launching host, and would be wrong on another.
const NOT_FORWARDED: &str = "DBUS_SESSION_BUS_ADDRESS DISPLAY HOME HOST HOSTNAME KRB5CCNAME \
    LOGNAME MAIL SHELL SLURM* SSH_* USER XAUTHORITY XDG_RUNTIME_DIR XDG_SESSION_*";

pub fn command(host: &Host, options: &ClusterOptions, executable: &Path) -> Command {
    let mut command;
    match host.access {
        Access::Local => command = Command::new(executable),
        Access::Srun => {
            command = Command::new("srun");
            command.args(SRUN_FLAGS.split(' ')).args(SRUN_SHARING.split(' '));
            command.arg(format!("--nodelist={}", host.name)).args(&host.srun_flags).arg(executable);
            for name in Environment::current().0.keys().filter(|name| matches(name, SRUN_INPUTS)) {
                command.env_remove(name);
            }
        }
        Access::Ssh => {
            command = Command::new("ssh");
            // This path is all that the remote shell ever reads.
            command.args(ssh_flags(host, options)).args(["--", &host.name]);
            command.arg(quote(executable.as_os_str()));
        }
    }
    command.arg(AGENT_MODE);
    // So the shell stays, and turns a signal that kills the agent into a code other than ssh's 255.
    command.args((host.access == Access::Ssh).then_some(";exit"));
    command
}

pub fn ssh_flags(host: &Host, options: &ClusterOptions) -> Vec<OsString> {
    let valued = [
        ("-p", options.ssh_port.map(|port| port.to_string().into())),
        ("-i", options.ssh_identity_file.clone().map(OsString::from)),
        ("-l", host.user.clone().or(options.ssh_user.clone()).map(Into::into)),
    ];
    let valued = valued.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?]));
    SSH_FLAGS.split(' ').map(Into::into).chain(valued.flatten()).collect()
}

/// The user's variables that the agent does not inherit. srun passes them on by itself.
pub fn forwarded(host: &Host, environment: &Environment) -> Variables {
    // Slurm's choice holds for this node, and a UUID names a GPU of this host.
    let chosen = environment.text(VISIBLE_GPUS).unwrap_or_default();
    let are_ours = environment.get("SLURM_JOB_ID").is_some() || has_uuids(&chosen);
    let stays = |name: &OsStr| matches(name, NOT_FORWARDED) || name == VISIBLE_GPUS && are_ours;
    let variables = environment.0.clone().into_iter();
    variables.filter(|(name, _)| host.access == Access::Ssh && !stays(name)).collect()
}

fn has_uuids(gpus: &str) -> bool {
    gpus.contains("GPU-") || gpus.contains("MIG-")
}

/// As one word of a POSIX shell.
pub fn quote(word: &OsStr) -> OsString {
    // Quoting fails only for a NUL, which no argument or variable can hold.
    OsString::from_vec(shlex::bytes::try_quote(word.as_bytes()).unwrap_or_default().into_owned())
}
