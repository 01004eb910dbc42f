//! The command that starts an agent on a host, and the environment variables that are sent there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use crate::hosts::{Access, Host};
use crate::options::ClusterOptions;
use crate::protocol::AGENT_MODE;
use crate::timeouts::Timeouts;
use crate::variables::{Environment, Variables, matches};

/// A control master that we started would outlive the job, though one that exists is still used.
/// Forwardings and remote commands are meant for the user's own logins, and would be in our way.
const SSH_FLAGS: &str = "-T -x -o BatchMode=yes -o ControlMaster=no -o ClearAllForwardings=yes \
    -o RemoteCommand=none";
/// One task that holds all that the job has on its node.
const SRUN_FLAGS: &str = "--nodes=1 --ntasks=1 --ntasks-per-node=1 --overlap --whole \
    --cpu-bind=none --mpi=none --export=ALL --quiet";
/// srun reads these as flags. They would give the agent one task's share, or label its replies.
const SRUN_INPUTS: &str = "SLURM_CPU_BIND* SLURM_CPUS_PER_* SLURM_GPU_BIND SLURM_GPUS* \
    SLURM_LABELIO SLURM_NTASKS_PER_* SLURM_TRES_* SRUN_CPUS_PER_TASK SLURM_EXACT";
/// These describe a login on the launching host, and would be wrong on another.
const NOT_FORWARDED: &str = "DBUS_SESSION_BUS_ADDRESS DISPLAY HOME HOST HOSTNAME KRB5CCNAME \
    LOGNAME MAIL SHELL SLURM* SSH_* USER XAUTHORITY XDG_RUNTIME_DIR XDG_SESSION_*";

pub fn command(host: &Host, options: &ClusterOptions, executable: &Path) -> Command {
    let environment = Environment::current();
    let mut command;
    match host.access {
        Access::Local => command = Command::new(executable),
        Access::Srun => {
            command = Command::new("srun");
            command.args(SRUN_FLAGS.split(' ')).arg(format!("--nodelist={}", host.name));
            command.args(host.gres.iter().map(|gpus| format!("--gres={gpus}"))).arg(executable);
            for name in environment.0.keys().filter(|name| matches(name, SRUN_INPUTS)) {
                command.env_remove(name);
            }
        }
        Access::Ssh => {
            command = Command::new("ssh");
            command.args(SSH_FLAGS.split(' '));
            let interval = Timeouts::new(&environment).keepalive.as_secs();
            command.args(["-o", &format!("ServerAliveInterval={interval}")]);
            command.args(["-o", "ServerAliveCountMax=5"]);
            if let Some(port) = options.ssh_port {
                command.args(["-p", &port.to_string()]);
            }
            if let Some(file) = &options.ssh_identity_file {
                command.arg("-i").arg(file);
            }
            if let Some(user) = host.user.as_ref().or(options.ssh_user.as_ref()) {
                command.args(["-l", user]);
            }
            // This path is all that the remote shell ever reads.
            command.args(["--", &host.name]).arg(quote(executable.as_os_str()));
        }
    }
    command.arg(AGENT_MODE);
    command
}

/// The user's variables that the agent does not inherit. srun passes them on by itself, and sets
/// `CUDA_VISIBLE_DEVICES` for each node.
pub fn forwarded(host: &Host, environment: &Environment) -> Variables {
    let is_slurms =
        |name: &OsStr| name == "CUDA_VISIBLE_DEVICES" && environment.get("SLURM_JOB_ID").is_some();
    let stays = |name: &OsStr| matches(name, NOT_FORWARDED) || is_slurms(name);
    let variables = environment.0.clone().into_iter();
    variables.filter(|(name, _)| host.access == Access::Ssh && !stays(name)).collect()
}

/// As one word of a POSIX shell.
pub fn quote(word: &OsStr) -> OsString {
    // Quoting fails only for a NUL, which no argument or variable can hold.
    OsString::from_vec(shlex::bytes::try_quote(word.as_bytes()).unwrap_or_default().into_owned())
}
