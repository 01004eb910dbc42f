"""Hosts, hostfiles and Slurm's variables. Only stand-ins for ssh run, so no host is contacted."""

import os

import pytest
from bfrun_harness import BFRUN, Job, run, script

SSH = (
    "ssh -T -x '-oBatchMode=yes' '-oControlMaster=no' '-oServerAliveInterval=0' "
    "'-oClearAllForwardings=yes' '-oRemoteCommand=none' '-oIgnoreUnknown=*' '-oStdinNull=no' "
    "'-oSessionType=default' '-oForkAfterAuthentication=no'"
)
FILE_HINT = "hint: a hostfile has one host on each line: `a`, `a:4`, `a 4` or `a slots=4`\n"
LIST_HINT = "hint: a list looks like `-H a:4,me@b:4,[fd00::3]:2`\n"
INSTALL_HINT = (
    "hint: install the same bluefog-rs at the same path on every host, or on a shared file system\n"
)
#: An address, so that no name server is asked either.
OTHER = "198.51.100.7"


def stand_in_ssh(folder, text):
    script(folder / "bin" / "ssh", text)
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


def placement(folder, arguments, **options):
    code, out, err = run(folder, ["--dry-run", *arguments, "true"], **options)
    assert (code, err) == (0, "")
    return out.partition("\ncommand: ")[0].splitlines()


def test_a_dry_run_shows_ranks_and_commands_and_contacts_no_one(tmp_path):
    hostfile = "\ufeff# ours\r\nb SLOTS = 2\r\n\r\nlocalhost\r\nme@[fd00::1]:4\r\nb\r\nunused 8\r\n"
    (tmp_path / "hosts").write_bytes(hostfile.encode())
    flags = ["-hostfile", "hosts", "-p", "2222", "-i", "a key", "--ssh-user", "you"]
    env = stand_in_ssh(tmp_path, "touch contacted") | {"TOKEN": "hidden", "BLUEFOG_MPI_PREFIX": ""}
    plan = (
        "b: ranks 0-2\n"
        "localhost: rank 3\n"
        "fd00::1: ranks 4-5\n"
        "command: python train.py\n"
        "setting: PYTHONUNBUFFERED=1\n"
        f"login: {SSH} -p 2222 -i 'a key' -l you -- b {BFRUN} __agent ';exit'\n"
        f"login: {SSH} -p 2222 -i 'a key' -l me -- fd00::1 {BFRUN} __agent ';exit'\n"
    )
    arguments = ["--dry-run", "-np", "6", *flags, "python", "train.py"]
    assert run(tmp_path, arguments, env=env) == (0, plan, "")
    assert not (tmp_path / "contacted").exists()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-H", "fd00::1,b"], "an IPv6 address"),
        (["-H", "me@a,b"], "different users"),
        (["-H", "a,b", "-i", "a key"], "a key whose path has a space"),
    ],
)
def test_logins_that_mpirun_cannot_make_are_refused(tmp_path, flags, reason):
    code, _, err = run(tmp_path, ["--dry-run", "--mpi", "-np", "2", *flags, "true"])
    assert (code, f"cannot be given {reason}\nhint: " in err) == (2, True), err


def test_a_hostfile_may_name_the_most_hosts_but_has_a_limit(tmp_path):
    (hostfile := tmp_path / "hosts").write_text("".join(f"node{n}\n" for n in range(380_000)))
    assert placement(tmp_path, ["-np", "1", "--hostfile", hostfile]) == ["node0: rank 0"]
    message = f"error: the hostfile /dev/zero is longer than 4 MiB\n{FILE_HINT}"
    assert run(tmp_path, ["-np", "1", "--hostfile", "/dev/zero", "true"]) == (2, "", message)


def test_the_names_of_this_host_are_one_host_and_need_no_ssh(tmp_path):
    hosts = ["-np", "4", "-H", f"localhost,127.0.0.1:2,{os.uname().nodename}"]
    assert placement(tmp_path, hosts) == ["localhost: ranks 0-3"]
    env = stand_in_ssh(tmp_path, "exit 1")
    assert run(tmp_path, [*hosts, "echo"], env=env) == (0, "\n" * 4, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["-H", "a:2,b"],
            "error: cannot place 4 ranks\ncause: the hosts offer 3 slots\n"
            "hint: add a host, give one more slots (`a:4`), or pass `-np 3`\n",
        ),
        (
            ["-H", "-oProxyCommand=true"],
            'error: cannot use "-oProxyCommand=true" in -H\n'
            f"cause: a host name cannot start with '-'\n{LIST_HINT}",
        ),
        (
            ["-H", "a:4,$(b)"],
            "error: cannot use \"$(b)\" in -H\ncause: a host name cannot contain '$'\n" + LIST_HINT,
        ),
        (
            ["--hostfile", "bad"],
            'error: cannot use line 3 of bad: "b cpus=4"\n'
            f'cause: "cpus" is neither `slots` nor `max_slots`\n{FILE_HINT}',
        ),
        (["--hostfile", "empty"], f"error: empty names no host\n{FILE_HINT}"),
        (
            ["--hostfile", "missing"],
            "error: cannot read the hostfile missing\n"
            f"cause: No such file or directory (os error 2)\n{FILE_HINT}",
        ),
    ],
)
def test_bad_hosts_are_refused(tmp_path, arguments, message):
    (tmp_path / "bad").write_text("a\n\nb cpus=4\n")
    (tmp_path / "empty").write_text("# a\n")
    assert run(tmp_path, ["--dry-run", "-np", "4", *arguments, "true"]) == (2, "", message)


def test_slurm_gives_the_hosts_unless_the_user_does(tmp_path):
    env = {"SLURM_JOB_NODELIST": "gpu[09-10],big", "SLURM_TASKS_PER_NODE": "2(x2),1"}
    expected = ["gpu09: ranks 0-1", "gpu10: ranks 2-3", "big: rank 4"]
    assert placement(tmp_path, ["-np", "5"], env=env) == expected
    assert placement(tmp_path, ["-np", "2", "-H", "big:2"], env=env) == ["big: ranks 0-1"]


def test_a_heterogeneous_job_has_the_nodes_of_all_its_components(tmp_path):
    env = {
        f"SLURM_{name}_HET_GROUP_{group}": value
        for group, values in enumerate([("a", "2"), ("b[1-2],a", "1(x3)")])
        for name, value in zip(["JOB_NODELIST", "TASKS_PER_NODE"], values, strict=True)
    }
    assert placement(tmp_path, ["-np", "5"], env=env) == [
        "a: ranks 0-2",
        "b1: rank 3",
        "b2: rank 4",
    ]


@pytest.mark.parametrize(
    ("ssh", "message"),
    [
        (
            'echo 7; echo \'{"bfrun_version": "0.1.0"}\'; cat >/dev/null',
            f"error: {OTHER} has another version of bluefog-rs\n"
            "cause: it has 0.1.0, and the launching host has VERSION\n" + INSTALL_HINT,
        ),
        (
            "echo Waiting >&2; sleep 600",
            f"error: cannot start bfrun on {OTHER}\n"
            "cause: ssh gave no answer within 1 s:\n  Waiting\n"
            "hint: check that the host is up; --check-timeout allows more time\n",
        ),
        (
            None,
            f"error: cannot start bfrun on {OTHER}\n"
            "cause: cannot run ssh: No such file or directory (os error 2)\n"
            "hint: install OpenSSH's client\n",
        ),
    ],
)
def test_a_host_that_does_not_answer_as_it_should(tmp_path, ssh, message):
    message = message.replace("VERSION", run(tmp_path, ["-v"])[1].split()[1])
    env = stand_in_ssh(tmp_path, ssh) if ssh else {"PATH": str(tmp_path)}
    arguments = ["-np", "1", "-H", OTHER, *["--check-timeout", "1"] * ("within" in message), "true"]
    assert run(tmp_path, arguments, env=env) == (1, "", message)


def test_hosts_are_checked_at_once_and_one_fault_is_not_told_for_ever(tmp_path):
    # No ssh ends before all have started.
    meet = "touch met$$; until set -- met*; [ $# = 8 ]; do sleep 0.02; done; exit 255"
    hosts = [f"198.51.100.{number}" for number in range(1, 9)]
    arguments = ["-np", "8", "-H", ",".join(hosts), "true"]
    error = "error: cannot start bfrun on {}\ncause: ssh exited with code 255\n"
    message = "".join(map(error.format, hosts[:6])) + (
        "hint: `ssh HOST true` must work without a prompt; see ssh-copy-id, --ssh-port, "
        "--ssh-user and --ssh-identity-file\n`bfrun doctor` lists 2 other problems too\n"
    )
    assert run(tmp_path, arguments, env=stand_in_ssh(tmp_path, meet)) == (1, "", message)


def test_a_stuck_ssh_dies_with_bfrun(tmp_path):
    env = stand_in_ssh(tmp_path, "touch ready; exec sleep 600")
    with Job(tmp_path, ["-np", "1", "-H", OTHER, "true"], env=env) as job:
        job.wait_for("ready")
        job.process.kill()
        job.wait_until_clean()
