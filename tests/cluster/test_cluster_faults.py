"""A few of the rounds of `make test-faults`, between hosts."""

import signal

import pytest
from bfrun_harness import python

from cluster.fault_rounds import HOSTS, cut_round, signal_round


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
