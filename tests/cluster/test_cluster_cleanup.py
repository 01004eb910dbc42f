"""However a job ends, no host keeps a process or a file, and a loss never gives exit code 0."""

import signal

import pytest
from bfrun_harness import BFRUN, PREEMPTED, TIMEOUT, UNTIDY, python, script

JOB = ["-H", "node1,node2,node3", *python(3, UNTIDY)]
READY = ["ready0", "ready1", "ready2"]


def part(host, last_word=None, name=None):
    """One of the job's processes on a host."""
    (found,) = (
        process
        for process in host.processes()
        if process.name() == (name or "bfrun") and (name or process.cmdline()[-1] == last_word)
    )
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_bfrun(start, number):
    with start(JOB) as job:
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
    ("number", "victim", "message"),
    [
        (
            2,
            {"last_word": "__wrapper"},
            "error: the process that watched rank 1 was killed (on node2)",
        ),
        (2, {"name": "prted"}, "error: mpirun ended the job"),
        (1, {"name": "prterun"}, "cause: mpirun was killed by SIGKILL"),
    ],
)
def test_a_part_is_killed(cluster, start, number, victim, message):
    with start(JOB) as job:
        job.wait_for(*READY)
        part(cluster[number], **victim).kill()
        code, _, err = job.finish()
    assert code != 0
    assert message in err.splitlines()


def test_a_login_is_killed(start):
    with start(JOB) as job:
        job.wait_for(*READY)
        (ssh,) = (it for it in job.bfrun().children() if "node3" in it.cmdline())
        ssh.kill()
        code, _, err = job.finish()
    assert (code, err.splitlines()[-2]) == (1, "error: lost contact with node3")


def test_both_sides_of_a_cut_link_clean_up(cluster, start):
    with start(JOB, env={"BFRUN_KEEPALIVE_MS": "1000", "IGNORED": "TERM"}) as job:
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
        code, _, err = run(["-np", "2", "-H", "node1,node2", "true"])
    error = "error: Open MPI's daemon on node2 exited with code 3 before its ranks started"
    assert (code, err.splitlines()[:2]) == (1, ["no libprrte", error])


def test_mpi_abort_on_another_host_gives_its_code(run):
    program = "from mpi4py import MPI; MPI.COMM_WORLD.Abort(5) if rank else time.sleep(600)"
    assert run(["-H", "node1,node2", *python(2, program)])[0] == 5
