"""However a job ends, no host keeps a process or a file, and a loss never gives exit code 0."""

import signal
import subprocess

import pytest
from bfrun_harness import BFRUN, PREEMPTED, TIMEOUT, UNTIDY, each_start, python, script, wait_until

JOB = ["-H", "node1,node2,node3", *python(3, UNTIDY)]
READY = ["ready0", "ready1", "ready2"]


def part(host, name):
    """The job's process on a host that has this name, or this first argument."""
    named = (it for it in host.processes() if name in (it.name(), *it.cmdline()[1:2]))
    return max(named, key=lambda it: len(it.parents()))  # A daemon has a parent of its name.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@each_start
def test_a_signal_to_bfrun(start, flags, number):
    with start([*flags, *JOB]) as job:
        job.wait_for(*READY)
        assert all(host.leftovers() for host in job.cluster.hosts)
        job.bfrun().send_signal(number)
        assert job.finish()[0] == (130 if number == signal.SIGINT else -number)


def test_ranks_on_every_host_outlast_sigterm_and_save(start):
    env = {"BFRUN_REMINDER_MS": "100"}
    with start(["-H", "node1,node2,node3", *python(3, PREEMPTED)], env=env) as job:
        job.wait_for(*READY)
        job.bfrun().send_signal(signal.SIGTERM)
        assert b"for ranks 0, 1, 2 to exit" in job.process.stderr.readline()
        job.mark("go")
        assert job.finish()[0] == 143
    assert len(list(job.folder.glob("saved?"))) == 3


@pytest.mark.parametrize(
    ("flags", "number", "victim", "message"),
    [
        ([], 2, "__wrapper", "error: the process that watched rank 1 was killed (on node2)"),
        ([], 2, "__agent", "error: lost contact with node2"),
        (["--mpi"], 2, "prted", "error: mpirun ended the job"),
        (["--mpi"], 1, "prterun", "cause: mpirun was killed by SIGKILL"),
    ],
)
def test_a_part_is_killed(cluster, start, flags, number, victim, message):
    with start([*flags, *JOB]) as job:
        job.wait_for(*READY)
        part(cluster[number], victim).kill()
        code, _, err = job.finish()
    assert code != 0
    assert message in err.splitlines()


@pytest.mark.parametrize("victim", ["bfrun", "agent"])
def test_a_killed_end_of_a_busy_tunnel_is_noticed(cluster, start, victim):
    # With unread data in its socket, its connection is reset, just as a bad network would do.
    program = python(2, "mark(f'ready{rank}')\nwhile True: print('x' * 999)")
    with start(["-H", "node1,node2", *program], stdout=subprocess.DEVNULL) as job:
        job.wait_for("ready0", "ready1")
        process = job.bfrun() if victim == "bfrun" else part(cluster[2], "__agent")
        process.suspend()
        job.cluster[2].sh("sleep 0.2")
        process.kill()
        job.process.send_signal(signal.SIGCONT)  # nsenter stops with its child.
        code, _, err = job.finish()
    assert (code, "lost contact with node2" in err) == (
        (1, True) if victim == "agent" else (-9, False)
    )


def test_ctrl_z_suspends_the_ranks_of_every_host(cluster, start):
    with start(JOB) as job:
        job.wait_for(*READY)
        all = [part(host, "__wrapper").children() for host in cluster.hosts]
        ranks = [
            it
            for children in all
            for it in children
            if "-c" in it.cmdline()[:2] and it.name() != "sh"
        ]
        job.bfrun().send_signal(signal.SIGTSTP)
        wait_until(lambda: {it.status() for it in [*ranks, job.bfrun()]} == {"stopped"})
        job.mark("go")
        # nsenter stops with its child.
        for process in job.bfrun(), job.process:
            process.send_signal(signal.SIGCONT)
        assert (len(ranks), job.finish()[0]) == (3, 0)


def test_the_job_outlives_a_login(start):
    with start(JOB) as job:
        job.wait_for(*READY)
        (ssh,) = (it for it in job.bfrun().children() if "node3" in it.cmdline())
        login = next(it for it in part(job.cluster[3], "__agent").parents() if it.name() == "sshd")
        ssh.kill()
        wait_until(lambda: login not in job.cluster[3].processes())
        job.mark("go")
        assert job.finish()[0] == 0


def test_both_sides_of_a_cut_link_clean_up(cluster, start):
    with start(["--host-timeout", "3", *JOB], env={"IGNORED": "TERM"}) as job:
        job.wait_for(*READY)
        with cluster.switch.changed(
            "ip link set main-3 nomaster", "ip link set main-3 master main"
        ):
            assert job.process.wait(TIMEOUT) == 1
            # The sshd of the cut host still waits for its client. That is not ours to end.
            job.wait_until_clean(but=["sshd"])
        for process in job.processes():
            process.kill()
        assert "error: lost contact with node3" in job.finish()[2]


def test_a_daemon_that_fails_at_once_does_not_hang_the_job(cluster, run, tmp_path):
    broken = script(tmp_path / "prted", "echo 'no libprrte' >&2; exit 3")
    with cluster[2].covered(BFRUN.with_name("prted"), broken):
        code, _, err = run(["--mpi", "-np", "2", "-H", "node1,node2", "true"])
    assert code != 0
    assert {"no libprrte", "error: mpirun ended the job"} <= set(err.splitlines()), err


def test_mpi_abort_on_another_host_gives_its_code(run):
    program = "from mpi4py import MPI; MPI.COMM_WORLD.Abort(5) if rank else time.sleep(600)"
    assert run(["--mpi", "-H", "node1,node2", *python(2, program)])[0] == 5
