"""However a cluster ends, its clients hear of it, the cause is named, and nothing is left."""

import contextlib
import signal
import sys

import ipyparallel
import pytest
from bfrun_harness import TIMEOUT, Job

from notebook.ibfrun_harness import (
    EXCHANGE,
    NO_CLUSTER,
    assert_engines_died,
    cell,
    configure,
    controller_of,
    hurried,
    ibfrun,
    keep_busy,
    private,
    security,
    started,
    submit,
)

ENGINE_LEFT = "ibfrun: an engine has been shut down, or has stopped answering\n"
HURRIED = hurried("os.path.exists('hurry')")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_signal_to_ibfrun_leaves_nothing(tmp_path, number, code):
    with started(tmp_path, 1) as (job, client):
        busy = keep_busy(job, client)
        job.process.send_signal(number)
        assert_engines_died(busy)
        assert job.process.wait(TIMEOUT) == code
        job.wait_until_clean()
    assert not (security(tmp_path) / "ipcontroller-client.json").exists()
    assert ibfrun(tmp_path, "stop") == (0, NO_CLUSTER, "")


def test_a_dead_engine_ends_the_cluster_and_the_cell(tmp_path):
    with started(tmp_path, 2) as (job, client):
        cell(client, EXCHANGE)
        result = submit(client[:], "import os; bf.rank() and os._exit(7); bf.barrier()")
        survivor, dead = map(str, result.get(TIMEOUT, return_exceptions=True))
        # The survivor has a second in which to report.
        assert "rank 1 exited with code 7" in survivor or "died" in survivor
        assert "died" in dead
        code, _, errors = job.finish()
    assert code == 7
    assert errors.startswith("ibfrun: the engines have ended:")
    assert "rank 1" in errors


@pytest.mark.thorough
def test_a_dead_controller_ends_the_cluster(tmp_path):
    with started(tmp_path, 1) as (job, _):
        controller_of(job).kill()
        code, _, errors = job.finish()
    assert (code, errors) == (1, "ibfrun: the controller has ended with code -9\n")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("use_threads", "helper"), [(False, "IOPubScheduler"), (True, "HeartMonitor")]
)
def test_a_dead_helper_of_the_controller_ends_the_cluster(tmp_path, use_threads, helper):
    settings = f"c.IPController.use_threads = {use_threads}; print('a profile may print', end='')"
    configure(tmp_path, "ipcontroller", settings)
    with started(tmp_path, 1) as (job, client):
        busy = keep_busy(job, client)
        controller_of(job).children()[0].kill()
        assert_engines_died(busy)
        code, _, errors = job.finish()
    assert code == 1
    assert errors.splitlines() == [
        "ibfrun: the controller has ended with code 1",
        f"its helper {helper} has ended with code -9",
    ]


@pytest.mark.thorough
def test_an_engine_that_leaves_alone_ends_the_cluster(tmp_path):
    with started(tmp_path, 2, launcher=HURRIED) as (job, client):
        client.shutdown(targets=[1], block=True)
        job.mark("hurry")
        assert job.finish()[::2] == (1, ENGINE_LEFT)


@pytest.mark.thorough
def test_with_heartbeats_a_frozen_engine_ends_the_cluster(tmp_path):
    # ipyparallel counts missed heartbeats, so this makes its clock run ten times as fast.
    faster = """
        from ipyparallel.controller.app import IPController
        IPController.instance().cli_config.HeartMonitor.period //= 10
    """
    configure(tmp_path, "ipcontroller", faster)
    with started(tmp_path, 1, "--enable-heartbeat", launcher=HURRIED) as (job, client):
        job.mark("hurry")
        assert_engines_died(submit(client[:], "import os; os.kill(os.getpid(), 19)"))
        assert job.finish()[::2] == (1, ENGINE_LEFT)


@pytest.mark.thorough
@pytest.mark.parametrize("hub", [False, True])
def test_a_client_can_shut_the_cluster_down(tmp_path, hub):
    with started(tmp_path, 2) as (job, client):
        cell(client, EXCHANGE)
        with contextlib.suppress(ipyparallel.error.EngineError):
            client.shutdown(hub=hub, block=True)
        assert job.finish() == (0, "", "")


@pytest.mark.thorough
def test_a_cluster_ends_with_its_block_its_successor_or_its_process(tmp_path):
    code = """
import psutil
from IPython import InteractiveShell
from bluefog.notebook import Cluster
shell = InteractiveShell.instance()

def px(client):
    shell.run_line_magic("pxconfig", "--progress-after -1")
    shell.run_line_magic("px", "import bluefog.numpy as bf; bf.init(); x = bf.size()")
    print(client[:]["x"])

px(Cluster(2).start())
cluster = Cluster(1)
with cluster as client:
    first = client[:].execute("print(end='heard')", block=True)
    assert first.wait_for_output(60) and first.stdout == ["heard"]
    px(client)
    print(cluster.restart() is client, client[:].apply_sync(abs, -1))
print(psutil.Process().children())
cluster.start()
"""
    with Job(tmp_path, ["-c", code], launcher=[sys.executable], env=private(tmp_path)) as job:
        output, errors = job.process.communicate(timeout=TIMEOUT)
        job.wait_until_clean()
    assert not errors, errors.decode()
    assert output.decode().splitlines() == ["[2, 2]", "[1]", "True [1]", "[]"]
