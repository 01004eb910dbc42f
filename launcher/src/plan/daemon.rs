//! How Open MPI's daemons get to the other hosts.
//!
//! mpirun takes `bfrun __ssh` for its ssh. That hands its arguments to bfrun, which has the agent
//! that is already on the host run the daemon. So there is no second login, no shell, and no limit
//! on the ssh options and host names that bfrun can take.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{mem, process};

use bluefog_control::{Client, Purpose, frame};

use super::settings::Setting;
use crate::diagnosis::{Context, Failure};
use crate::options::UsageError;
use crate::variables::Variables;

/// The first argument that makes the executable mpirun's ssh.
pub const MODE: &str = "__ssh";

pub fn run(arguments: &[OsString]) -> Result<(), Failure> {
    let client = Client::new(|name| std::env::var(name).ok()).ok_or(UsageError::internal(MODE))?;
    let connection = client.connect(Purpose::Daemon, None).context("reach bfrun")?;
    Ok(frame::send(&connection, &arguments).context("reach bfrun")?)
}

/// For mpirun, under the names of Open MPI 5 and 4.
pub fn settings() -> Vec<Setting> {
    // mpirun splits this at spaces and colons, which bfrun's own path may hold.
    let agent = format!("/proc/{}/exe {MODE}", process::id());
    let both = [
        (["PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent"], &agent[..]),
        (["PRTE_MCA_plm_ssh_no_tree_spawn", "OMPI_MCA_plm_rsh_no_tree_spawn"], "1"),
        (["PRTE_MCA_prte_keep_fqdn_hostnames", "OMPI_MCA_orte_keep_fqdn_hostnames"], "1"),
        (
            [
                "PRTE_MCA_plm_ssh_pass_environ_mca_params",
                "OMPI_MCA_plm_rsh_pass_environ_mca_params",
            ],
            "0",
        ),
    ];
    both.into_iter().flat_map(|(names, value)| names.map(|name| (name, value.into()))).collect()
}

/// Drops a warning that mpirun 5 gives whenever its ssh starts quickly, and itself ignores.
pub fn without_false_alarm(output: &[u8]) -> Vec<u8> {
    let lines = output.split_inclusive(|&byte| byte == b'\n');
    let is_alarm = |line| String::from_utf8_lossy(line).contains("plm:ssh: Warning: setpgid(");
    lines.filter(|line| !is_alarm(line)).flatten().copied().collect()
}

/// What mpirun wants run on another host.
#[derive(Debug, PartialEq)]
pub struct Daemon {
    /// An index into the labels.
    pub host: usize,
    pub command: Vec<OsString>,
    /// Where the installation is.
    pub environment: Variables,
}

impl Daemon {
    /// `words` are any ssh flags, a host's label, a script that ends with the daemon's path, and
    /// the daemon's arguments. For `sh` and `ksh` there are brackets round the last two.
    pub fn parse(words: &[OsString], labels: &[String]) -> Option<Self> {
        let is_label = |word: &OsString, label: &String| word.eq_ignore_ascii_case(label);
        let mut words = words.iter();
        let host = words.find_map(|word| labels.iter().position(|label| is_label(word, label)))?;
        let is_daemon = |word: &[u8]| word.ends_with(b"prted") || word.ends_with(b"orted");
        let script = words.by_ref().map(|word| word.as_bytes()).find(|word| is_daemon(word))?;
        let mut steps = script.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);

        let program = OsStr::from_bytes(steps.next_back()?);
        // The agent must stay its parent, and hear its errors. prted forks unless told not to.
        let attached = program.as_bytes().ends_with(b"prted");
        let attached = attached.then_some("--leave-session-attached".as_ref());
        let arguments = words.filter(|word| *word != "--daemonize" && *word != ")");
        let arguments = arguments.map(|word| {
            let inside = word.as_bytes().strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\""));
            inside.map_or(&word[..], OsStr::from_bytes)
        });
        let command = [program].into_iter().chain(attached).chain(arguments);
        let command = command.map(Into::into).collect();
        let mut daemon = Self { host, command, environment: steps.filter_map(prefix_in).collect() };
        // A daemon starts no other, but complains unless mpirun's ssh exists on its host too.
        daemon.values_of("sh_agent").for_each(|agent| *agent = "/bin/false".into());
        Some(daemon)
    }

    /// mpirun passes on its own interface, whose name may mean nothing on the daemon's host.
    pub fn rename_interface(&mut self, ours: &str, theirs: &str) {
        let values = self.values_of("_if_include").filter(|value| *value == ours);
        values.for_each(|value| *value = theirs.into());
    }

    /// The values of the parameters whose names have this ending.
    fn values_of(&mut self, ending: &str) -> impl Iterator<Item = &mut OsString> {
        let mut follows_name = false;
        self.command.iter_mut().filter(move |word| {
            mem::replace(&mut follows_name, word.as_bytes().ends_with(ending.as_bytes()))
        })
    }
}

/// `NAME_PREFIX=FOLDER`, or `setenv NAME_PREFIX FOLDER` for `csh`.
fn prefix_in(step: &[u8]) -> Option<(OsString, OsString)> {
    let step = step.strip_prefix(b"setenv ").unwrap_or(step);
    let (name, value) = step.split_at(step.iter().position(|byte| b"= ".contains(byte))?);
    let [name, value] = [name, &value[1..]].map(|bytes| OsStr::from_bytes(bytes).to_owned());
    name.as_bytes().ends_with(b"_PREFIX").then_some((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &[&str]) -> Option<Daemon> {
        let words: Vec<_> = words.iter().map(Into::into).collect();
        Daemon::parse(&words, &["localhost".into(), "b".into()])
    }

    #[test]
    fn the_script_of_each_version_and_shell_is_read_and_not_run() {
        for (before, script, after) in [
            ("-x", "A_PREFIX=/a $b;export A_PREFIX;L=/a $b/lib:$L;/a $b/prted", ""),
            ("-x", "   A_PREFIX=/a $b ; export A_PREFIX;   /a $b/prted", ""),
            ("-x", "setenv A_PREFIX /a $b;if ( $?L == 1 ) set x;/a $b/prted", ""),
            ("( test ! -r ./.profile || . ./.profile;", "A_PREFIX=/a $b;/a $b/prted", ")"),
        ] {
            let rest =
                [script, "--daemonize", "-mca", "x_if_include", "\"eth0\"", "\"1;2\"", after];
            let words =
                [&["-p", "22", "b"][..], &Vec::from_iter(before.split(' ')), &rest].concat();
            let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
            let mut daemon = parse(&words).unwrap();
            daemon.rename_interface("eth0", "ens3");
            assert_eq!(daemon.host, 1);
            assert_eq!(daemon.command[..2], ["/a $b/prted", "--leave-session-attached"]);
            assert_eq!(daemon.command[2..], ["-mca", "x_if_include", "ens3", "1;2"]);
            assert_eq!(daemon.environment, [("A_PREFIX".into(), "/a $b".into())]);
        }
    }

    #[test]
    fn only_a_daemon_for_a_known_host_is_accepted() {
        assert_eq!(parse(&["c", "prted"]), None);
        assert_eq!(parse(&["b", "echo $SHELL"]), None);
    }
}
