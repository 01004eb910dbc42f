"""A start that meets trouble either succeeds or says why it has not."""

import fcntl
import signal
import socket

import pytest
from bfrun_harness import Job, run, script

from bluefog.notebook import Cluster, ClusterError
from notebook.ibfrun_harness import (
    IBFRUN,
    NO_CLUSTER,
    configure,
    hurried,
    ibfrun,
    private,
    security,
)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["start"], "required: -np/--num-proc"),
        (["start", "-np", "0"], "--num-proc"),
        (["start", "-np", "2", "python"], "unrecognized arguments: python"),
        (["start", "-np", "2", "-H", "localhost:1"], "slot"),
        (["start", "-np", "1", "-hostfile", "missing"], "missing"),
        (["start", "-np", "1", "--extra-mpi-flags", "--no-such-flag"], "no-such-flag"),
        (["status", "--ipython-profile", "../x"], "a profile's name holds"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, complaint):
    code, output, errors = run(tmp_path, arguments, launcher=[IBFRUN], env=private(tmp_path))
    assert code
    assert complaint in errors
    assert "Traceback" not in errors + output


@pytest.mark.thorough
def test_a_bad_setting_is_named(tmp_path):
    env = private(tmp_path) | {"BLUEFOG_TRANSPORT": "pigeon"}
    code, _, errors = run(tmp_path, ["start", "-np", "1"], launcher=[IBFRUN], env=env)
    assert code == 1
    assert "BLUEFOG_TRANSPORT" in errors


def test_bad_keywords_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with pytest.raises(ClusterError, match=r"(?s)the engines cannot be launched.*slot"):
        Cluster(2, hosts="localhost:1").start()
    with pytest.raises(TypeError, match="there is no option host;"):
        Cluster(2, host="localhost").start()


def test_commands_say_that_there_is_no_cluster(tmp_path):
    assert ibfrun(tmp_path, "stop") == (0, NO_CLUSTER, "")
    for command in ("status", "restart", "interrupt"):
        assert ibfrun(tmp_path, command) == (1, "", f"ibfrun: {NO_CLUSTER}")


def test_a_cluster_on_another_host_with_the_same_home_is_named(tmp_path):
    security(tmp_path).mkdir(parents=True)
    with (security(tmp_path) / "ibfrun.lock").open("w") as lock:
        print("node7", end="", file=lock, flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        complaint = "ibfrun: the cluster of profile bluefog is on node7; ask it there\n"
        assert ibfrun(tmp_path, "stop") == (1, "", complaint)


@pytest.mark.thorough
def test_a_configured_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        configure(tmp_path, "ipcontroller", f"c.IPController.client_ports = [{port}]")
        arguments = ["start", "-np", "1"]
        code, output, errors = run(tmp_path, arguments, launcher=[IBFRUN], env=private(tmp_path))
    assert (code, output) == (1, "")
    assert f"Address already in use (addr='tcp://127.0.0.1:{port}')" in errors
    assert errors.endswith("its helper ControlScheduler has ended with code 1\n")


@pytest.mark.thorough
def test_an_engine_that_fails_as_it_registers_ends_the_start(tmp_path):
    sabotage = """
        import os
        from ipyparallel.engine import app
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            app.IPEngine.start_heartbeat = lambda *_: 1 / 0
    """
    configure(tmp_path, "ipengine", sabotage)
    code, _, errors = run(tmp_path, ["start", "-np", "2"], launcher=[IBFRUN], env=private(tmp_path))
    assert code == 255
    assert errors.startswith("ibfrun: the engines have ended:")
    assert "division by zero" in errors


@pytest.mark.thorough
def test_a_start_that_takes_too_long_names_the_missing_engines(tmp_path):
    stuck = """
        import os, sys, time
        rank = os.environ["OMPI_COMM_WORLD_RANK"]
        if rank == "1":
            print("the disk is slow", file=sys.stderr)
            time.sleep(600)
        if rank == "2":
            c.IPEngine.startup_command = "import time; time.sleep(600)"
    """
    configure(tmp_path, "ipengine", stuck)
    missing = "ranks [1] have not called the controller; ranks [2] have sent no heartbeat"
    launcher = hurried(f"self.report.missing == {missing!r} and 'slow' in self.job.stderr_tail()")
    code, _, errors = run(tmp_path, ["start", "-np", "3"], launcher=launcher, env=private(tmp_path))
    assert code == 1
    assert errors.startswith(f"ibfrun: the engines did not start within 180 s\n{missing}\n")
    assert "the disk is slow" in errors


@pytest.fixture
def stuck_trial(tmp_path):
    """Arguments with which the trial job never ends."""
    stuck = 'echo the disk is slow >&2; touch "$TEST_JOB/stuck"; exec sleep 600'
    script(tmp_path / "bin" / "mpirun", stuck)
    return ["start", "-np", "1", "--prefix", "."]


def test_a_trial_job_that_takes_too_long_ends_the_start(tmp_path, stuck_trial):
    launcher = hurried("'slow' in self.job.stderr_tail()")
    code, _, errors = run(tmp_path, stuck_trial, launcher=launcher, env=private(tmp_path))
    assert code == 1
    assert errors.startswith("ibfrun: a trial job did not start within 180 s\n")
    assert "the disk is slow" in errors


@pytest.mark.parametrize("how", ["stop", signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_during_the_trial_job_is_quiet(tmp_path, stuck_trial, how):
    with Job(tmp_path, stuck_trial, launcher=[IBFRUN], env=private(tmp_path)) as job:
        job.wait_for("stuck")
        if how == "stop":
            assert ibfrun(tmp_path, "stop") == (0, "", "")
        else:
            job.process.send_signal(how)
        assert job.finish() == (0, "", "")


@pytest.mark.parametrize(
    "program", ["ipcontroller", pytest.param("ipengine", marks=pytest.mark.thorough)]
)
def test_a_stop_while_a_child_starts_is_quiet(tmp_path, program):
    stuck = "import os, time; open(os.environ['TEST_JOB'] + '/stuck', 'w').close(); time.sleep(600)"
    configure(tmp_path, program, stuck)
    with Job(tmp_path, ["start", "-np", "1"], launcher=[IBFRUN], env=private(tmp_path)) as job:
        job.wait_for("stuck")
        code, output, _ = ibfrun(tmp_path, "status")
        assert (code, output.split(",")[0]) == (1, "engines are starting")
        assert ibfrun(tmp_path, "stop") == (0, "", "")
        assert job.finish() == (0, "", "")
