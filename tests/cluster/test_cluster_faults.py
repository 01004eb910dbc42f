"""A few of the rounds of `make test-faults`, between hosts."""

import signal
from functools import partial

import pytest
from bfrun_harness import python

from cluster.churn_rounds import JobOnHosts, bfrun_is_killed, host_of_one_bfrun_vanishes, partition
from cluster.fault_rounds import HOSTS, cut_round, signal_round
from elastic.open_jobs import training


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
@pytest.mark.parametrize("survives", [False, True], ids=["ends", "survives"])
def test_a_signal_at_a_random_moment(start, number, survives):
    signal_round(start, 5 + number, number, survives, HOSTS)


@pytest.mark.parametrize("restarts", [False, True], ids=["ends", "restarts"])
def test_a_cut_link(start, restarts):
    cut_round(start, 5, restarts, {"BFRUN_CONFIRMATION_MS": "2000"})


@pytest.mark.parametrize("hosts", ["node1,node2,node3", "node1,node2"])
def test_a_restart_takes_spare_slots_and_needs_enough_ranks(cluster, start, hosts):
    code = """
        if os.environ["BLUEFOG_RESTARTS"] == "1":
            sys.exit(print(os.uname().nodename))
        mark(f"ready{rank}")
        wait_for("go")
        sys.exit(1)
    """
    with start(["-H", hosts, "--max-restarts", "1", *python(2, code)]) as job:
        job.wait_for("ready0", "ready1")
        # No further login succeeds there.
        with cluster[2].covered("/etc/passwd", "/dev/null"):
            job.mark("go")
            status, output, errors = job.finish()
    assert "notice: leaving out node2, from which there is no answer\n" in errors
    if "node3" in hosts:
        assert (status, sorted(output.split())) == (0, ["node1", "node3"])
    else:
        assert status == 1
        assert errors.splitlines()[-2:] == [
            "error: cannot start the job again without node2",
            "cause: that leaves 1 rank, but the job needs 2 (--min-np)",
        ]


@pytest.mark.parametrize(
    "play",
    [partial(partition, host=1), bfrun_is_killed, host_of_one_bfrun_vanishes],
    ids=["partition", "bfrun", "host"],
)
def test_an_open_job_goes_on(cluster, tmp_path, play):
    env = {"BLUEFOG_EVICTION_TIMEOUT": "3"}
    with JobOnHosts(cluster, tmp_path, training("total = 400"), env) as job:
        ranks = play(job)
    job.assert_trained_together(*ranks)


def test_a_rank_that_saturates_its_link_is_not_evicted(cluster, run):
    code = """
        import numpy as np, bluefog.numpy as bf
        bf.init()
        print(bf.neighbor_allreduce(np.full(1 << 20, rank, np.float64))[-1], bf.alive_ranks())
    """
    shaping = "tc qdisc add dev eth0 root tbf rate 16mbit burst 32kbit latency 400ms"
    with cluster[1].changed(shaping, "tc qdisc del dev eth0 root"):
        flags = ["-H", "node1,node2,node3", "--min-np", "1"]
        ending = run([*flags, *python(3, code)], env={"BLUEFOG_EVICTION_TIMEOUT": "4"})
    assert ending == (0, "1.0 [0, 1, 2]\n" * 3, "")
