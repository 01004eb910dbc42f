"""One cluster, started in awkward conditions, seen from outside while it runs."""

import ipaddress
import json
import stat
import subprocess
import textwrap
from pathlib import Path

import pytest
from bfrun_harness import TIMEOUT

from bluefog.notebook._cluster import await_output
from notebook.ibfrun_harness import (
    EXCHANGE,
    NO_CLUSTER,
    assert_engines_died,
    cell,
    configure,
    ibfrun,
    keep_busy,
    security,
    started,
)

PROFILE = ("--ipython-profile", "other")
#: Runs in each of the cluster's Python processes before any of bluefog.
SITECUSTOMIZE = """
    import sys
    if {"bluefog.notebook._controller", "bluefog.notebook._engine"} & set(sys.orig_argv):
        import ipyparallel.controller.app, ipyparallel.engine.app, library_snapshot
        snapshot = library_snapshot.Snapshot("ipyparallel", "ipykernel")
"""
#: Notes some facts about the controller when it has chosen its ports and is about to use them.
OBSERVER = """
    import json, os, socket, sitecustomize
    from ipyparallel.controller.app import IPController
    def is_free(port):
        with socket.socket() as rival:
            try:
                rival.bind(("127.0.0.1", port))
            except OSError:
                return False
        return True
    def observe(path=os.environ["TEST_JOB"] + "/controller.json"):
        if not os.path.exists(path):
            it = IPController.instance()
            monitor = it.config.HeartMonitor
            facts = {
                "free": [is_free(it.engine_info[channel]) for channel in ("mux", "hb_ping")],
                "registration": it.hub.registration_timeout,
                "silence": monitor.period * monitor.max_heartmonitor_misses / 1000,
                "changes": sitecustomize.snapshot.changes(),
            }
            with open(path, "w") as file:
                json.dump(facts, file)
    os.register_at_fork(before=observe)
"""


@pytest.fixture(scope="module")
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bystander):
    """Its end is the test of `ibfrun stop`."""
    folder = tmp_path_factory.mktemp("running") / ("a long path, with $ and 'quotes' " * 4)
    secrets = security(folder, "other")
    for name in ("pid/ipcontroller.pid", "security/ibfrun.lock", "security/ibfrun.socket"):
        (secrets.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (secrets.parent / name).write_text(str(bystander.pid))
    assert ibfrun(folder, "stop", *PROFILE) == (0, "profile other has no cluster\n", "")

    configure(folder, "ipcontroller", OBSERVER, "other")
    (folder / "sitecustomize.py").write_text(textwrap.dedent(SITECUSTOMIZE))
    env = {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}
    options = "--enable-heartbeat", "--timeline-filename", "t"
    with started(folder, 2, *options, env=env, profile="other") as (job, client):
        yield job, client
        busy = keep_busy(job, client)
        assert ibfrun(folder, "stop", *PROFILE) == (0, "", "")
        assert {process.pid for process in job.processes()} <= {job.process.pid}
        assert [path.name for path in secrets.iterdir()] == ["ibfrun.lock"]
        assert_engines_died(busy)
        assert job.finish()[::2] == (0, "")
    assert bystander.poll() is None


@pytest.fixture
def controller(cluster):
    return json.loads((cluster[0].folder / "controller.json").read_text())


def test_status_names_the_folder_and_the_process(cluster):
    job = cluster[0]
    code, output, _ = ibfrun(job.folder, "status", *PROFILE)
    assert code == 0
    assert output.startswith(
        f"2 engines are ready, in {job.folder}, under process {job.process.pid}"
    )


def test_a_profile_has_one_cluster_and_other_profiles_leave_it_alone(cluster):
    job, client = cluster
    code, _, errors = ibfrun(job.folder, "start", "-np", "1", *PROFILE)
    assert code == 1
    assert "profile other has a cluster already" in errors
    assert ibfrun(job.folder, "stop") == (0, NO_CLUSTER, "")
    assert cell(client, EXCHANGE) == ["0 2.0", "1 2.0"]


def test_process_ids_in_old_files_are_not_signalled(cluster, bystander):
    assert bystander.poll() is None


def test_a_cluster_on_one_host_is_private(cluster):
    job, client = cluster
    secrets = security(job.folder, "other")
    assert stat.S_IMODE(secrets.stat().st_mode) == 0o700
    assert stat.S_IMODE((secrets / "ipcontroller-client.json").stat().st_mode) == 0o600
    ours = [it for it in job.processes() if it.name() not in ("prterun", "mpirun", "prte")]
    listening = [c.laddr.ip for it in ours for c in it.net_connections() if c.status == "LISTEN"]
    assert listening
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)
    key = client.session.key.decode()
    assert key
    assert not any(key in " ".join(process.cmdline()) for process in job.processes())


def test_no_other_program_gets_a_port_between_its_choice_and_its_use(controller):
    assert controller["free"] == [False, False]


def test_an_engine_gets_180_s_to_register_and_30_s_to_answer_a_heartbeat(controller):
    assert (controller["registration"], controller["silence"]) == (180, 30)


def test_no_class_or_module_of_ipyparallel_or_ipykernel_is_changed(cluster, controller):
    assert controller["changes"] == []
    code = "import sitecustomize; print(sitecustomize.snapshot.changes())"
    assert cell(cluster[1], code) == ["[]", "[]"]


def test_a_restart_replaces_the_engines_and_keeps_clients_and_timelines(cluster):
    job, client = cluster
    assert cell(client, EXCHANGE) == ["0 2.0", "1 2.0"]
    view, busy = client[:], keep_busy(job, client)
    assert ibfrun(job.folder, "restart", *PROFILE) == (0, "2 engines are ready\n", "")
    assert_engines_died(busy)
    client.wait_for_engines(2, timeout=TIMEOUT, interactive=False)
    await_output(client)
    assert view.apply_sync(eval, "'bf' in dir(__import__('__main__'))") == [False, False]
    assert cell(client, EXCHANGE) == ["0 2.0", "1 2.0"]
    assert (job.folder / "t1.json").read_text() != (job.folder / "restart1/t1.json").read_text()
