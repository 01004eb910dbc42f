"""The trace that BLUEFOG_TIMELINE asks for, and the log."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import bluefog.numpy as bf
from bluefog.common.util import env
from standing_job import BFRUN

AWKWARD = 'a "name" with \\ and \n and </script> and \u00e9'


def record(folder):
    """Start again with a timeline, and give this rank's file."""
    bf.shutdown()
    with env(BLUEFOG_TIMELINE=folder / "new" / "trace"):
        bf.init()
    return Path(folder, "new", f"trace{bf.rank()}.json")


def run(folder, code, *flags, **variables):
    program = f"import numpy as np, bluefog.numpy as bf; bf.init(); {code}"
    command = [BFRUN, "-np", "2", *flags, sys.executable, "-c", program]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )


@pytest.mark.ranks(1, 3)
def test_a_barrier_writes_out_every_operation_and_activity(tmp_path):
    path, x = record(tmp_path), np.ones(3)
    bf.wait(bf.neighbor_allreduce_nonblocking(x, name=AWKWARD))
    bf.win_create(x, "w")
    with bf.timeline_context(AWKWARD, "mine\t"), bf.timeline_context(AWKWARD, "inner"):
        bf.win_accumulate(x, "w")
    bf.barrier()
    events = [event for event in json.loads(path.read_text()) if event["ph"] != "M"]
    spans = Counter((event["name"], event["args"]["tensor"]) for event in events)
    for operation, tensor in [("NEIGHBOR_ALLREDUCE", AWKWARD), ("WIN_ACCUMULATE", "w")]:
        assert spans[f"ENQUEUE_{operation}", tensor] == spans[f"MPI_{operation}", tensor] == 2
    ours = [(event["ph"], event["name"]) for event in events if event["name"].islower()]
    assert ours == [("b", "mine\t"), ("b", "inner"), ("e", "inner"), ("e", "mine\t")]
    assert {event["pid"] for event in events} == {bf.rank()}


@pytest.mark.ranks(2)
def test_events_appear_by_themselves_and_threads_are_numbered(tmp_path):
    path = record(tmp_path)
    bf.allreduce(np.ones(1))
    thread = threading.Thread(target=bf.timeline_start_activity, args=("x", "UNFINISHED"))
    thread.start()
    thread.join()
    while "UNFINISHED" not in (text := path.read_text()):
        time.sleep(0.01)
    assert '"tid": 1' in text
    assert '"tid": 2' in text
    assert bf.timeline_end_activity("x")
    assert not bf.timeline_end_activity("x")


@pytest.mark.ranks(1)
def test_activities_do_nothing_without_a_timeline():
    assert not bf.timeline_start_activity("x", "A")
    assert not bf.timeline_end_activity("x")


@pytest.mark.ranks(1)
def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "new").write_text("a file, not a folder")
    with pytest.raises(OSError, match=r"BLUEFOG_TIMELINE: cannot write .*trace0\.json"):
        record(tmp_path)


def test_bfrun_asks_for_a_timeline_which_is_complete_at_exit(tmp_path):
    job = run(tmp_path, "bf.allgather(np.ones(1))", "--timeline-filename", "t")
    assert job.returncode == 0, job.stderr
    for rank in (0, 1):
        events = json.loads((tmp_path / f"t{rank}.json").read_text())
        assert [event["ph"] for event in events if event["name"] == "MPI_ALLGATHER"] == ["b", "e"]


@pytest.mark.parametrize(
    ("level", "joins", "starts"),
    [("fatal", 0, 0), ("WARNING", 0, 0), ("info", 2, 0), ("trace", 2, 2)],
)
def test_log_levels(tmp_path, level, joins, starts):
    log = run(tmp_path, "bf.allgather(np.ones(1))", BLUEFOG_LOG_LEVEL=level).stderr
    assert (log.count("has joined"), log.count("starts allgather")) == (joins, starts)


@pytest.mark.parametrize(("hide", "begins"), [("YES", "bluefog"), ("off", "20")])
def test_the_time_can_be_left_out_of_the_log(tmp_path, hide, begins):
    log = run(tmp_path, "", BLUEFOG_LOG_LEVEL="info", BLUEFOG_LOG_HIDE_TIME=hide).stderr
    assert [line[: len(begins)] for line in log.splitlines()] == [begins] * 2
