"""Whatever happens in one cell, the next can exchange."""

import signal

import pytest
from bfrun_harness import TIMEOUT

from notebook.ibfrun_harness import cell, ibfrun, outcomes, private, started, submit

PRELUDE = """
    import os, time
    from pathlib import Path
    import numpy as np
    import bluefog.numpy as bf
    bf.shutdown()
    bf.init()
    rank = bf.rank()
    x = np.full(100_000, float(rank))
    def mark(): Path(f'mark{rank}').touch()
    def await_marks(*ranks):
        while not all(os.path.exists(f'mark{it}') for it in ranks): time.sleep(0.01)
"""
EXCHANGE = "print(bf.neighbor_allreduce(x)[0], bf.allreduce(x, average=False)[0])"
EXCHANGED = ["1.0 3.0"] * 3


@pytest.fixture(scope="module", params=["auto", pytest.param("mpi", marks=pytest.mark.thorough)])
def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    with started(folder, 3, env={"BLUEFOG_TRANSPORT": request.param}) as (job, client):
        yield job, client
        assert ibfrun(folder, "stop") == (0, "", "")
        assert job.finish() == (0, "", "")


@pytest.fixture
def client(cluster):
    job, client = cluster
    for mark in job.folder.glob("mark*"):
        mark.unlink()
    assert cell(client, PRELUDE) == [""] * 3
    yield client
    assert cell(client, EXCHANGE) == EXCHANGED


def interrupt_once_marked(job, client, targets=None):
    job.wait_for(*(f"mark{rank}" for rank in range(3)))
    client.send_signal(signal.SIGINT, targets=targets, block=True)


def test_engines_are_the_ranks_in_the_starting_folder(cluster, client):
    assert client.ids == [0, 1, 2]
    assert cell(client, "print(rank, os.getcwd())") == [
        f"{r} {cluster[0].folder}" for r in range(3)
    ]


def test_push_pull_and_published_data(client):
    client[:].push({"offset": 10}, block=True)
    code = "import ipyparallel.datapub as d; y = offset + rank; d.publish_data({'y': y})"
    result = submit(client[:], code)
    assert outcomes(result) == [""] * 3
    assert result.data == [{"y": 10}, {"y": 11}, {"y": 12}]
    assert client[:].pull("y", block=True) == [10, 11, 12]


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_exception_releases_the_others_and_tells_them_why(client, culprit):
    results = cell(client, f"bf.barrier(); bf.allreduce(x / (1 // (rank != {culprit})))")
    assert results.pop(culprit).startswith("ZeroDivisionError")
    for result in results:
        assert result.startswith("PeerLostError: ")
        assert f"rank {culprit} has failed: ZeroDivisionError" in result


def test_a_mismatch_is_readable_on_every_engine(client):
    for result in cell(client, "bf.allreduce(np.zeros(3 + (rank == 1)))"):
        assert "shape [3]" in result
        assert "shape [4]" in result


def test_a_cell_that_fails_at_once_can_be_run_again_and_again(client):
    """The others have yet to begin the cell in some runs, and are in it in others."""
    code = "assert rank != culprit; print(bf.allreduce(x)[0])"
    for turn in range(8):
        client[:].push({"culprit": turn % 4}, block=True)
        for _ in range(2):
            results = [result.split(":")[0] for result in cell(client, code)]
            failed = ["AssertionError" if r == turn % 4 else "PeerLostError" for r in range(3)]
            assert results == (["1.0"] * 3 if turn % 4 == 3 else failed)


def test_an_engine_that_gets_the_cell_after_the_failure_fails_too(client):
    code = "assert rank; bf.barrier()"
    results = [outcomes(submit(client[rank : rank + 1], code))[0] for rank in range(3)]
    assert [it.split(":")[0] for it in results] == ["AssertionError", *["PeerLostError"] * 2]


def test_an_engine_that_has_finished_the_cell_goes_on_with_the_next(client):
    assert cell(client, "mark()\nif rank == 0: await_marks(1, 2); 1 / 0")[1:] == ["", ""]


def test_a_failure_on_one_engine_alone_costs_the_others_nothing(client):
    for rank in (0, 2, 2, 1):
        assert outcomes(submit(client[rank : rank + 1], "typo"))[0].startswith("NameError")
    missing = client[0:1].pull("missing", block=False).get(TIMEOUT, return_exceptions=True)
    assert missing[0].ename == "NameError"


def test_queued_cells_never_exchange_with_a_different_cell(client):
    failing = submit(client[:], "if rank == 1: await_marks(0, 2); 1 / 0")
    queued = [submit(client[:], f"mark(); print(bf.allreduce(np.array({n}.0)))") for n in range(4)]
    assert outcomes(failing)[1].startswith("ZeroDivisionError")
    for number, result in enumerate(queued):
        for outcome in outcomes(result):
            assert outcome == f"{number}.0" or outcome.startswith("PeerLostError")


def test_a_cell_that_the_others_have_finished_does_not_hang_the_late_culprit(client):
    code = """
        if rank == 0:
            bf.allreduce(x)
            await_marks(1, 2)
            1 / 0
    """
    failing = submit(client[:], code)
    queued = submit(client[:], "bf.allreduce(x); mark()")
    assert outcomes(failing)[0].startswith("ZeroDivisionError")
    assert "an earlier one had failed" in outcomes(queued)[0]


@pytest.mark.parametrize(
    ("failure", "reason"), [("exit()", "SystemExit"), ("raise OSError('\\udcff')", "\\udcff")]
)
def test_unusual_failures(client, failure, reason):
    assert reason in cell(client, f"if rank == 1: {failure}\nbf.barrier()")[0]


def test_a_failure_before_the_others_shut_down_and_init(client):
    results = cell(client, "assert rank; bf.shutdown(); bf.init(); bf.barrier()")
    assert [it.split(":")[0] for it in results] == ["AssertionError", *["PeerLostError"] * 2]


@pytest.mark.parametrize("targets", [None, [1]])
def test_an_interruption_in_mid_exchange_releases_all(cluster, client, targets):
    code = "mark()\nwhile True: bf.neighbor_allreduce(x)"
    result = submit(client[:], code)
    interrupt_once_marked(cluster[0], client, targets)
    kinds = {it.split(":")[0] for it in outcomes(result)}
    assert "KeyboardInterrupt" in kinds
    assert kinds <= {"KeyboardInterrupt", "PeerLostError"}


def test_interrupt_hanged_processes_ends_a_deadlock(cluster, client, monkeypatch):
    from bluefog.run.interactive_run import interrupt_hanged_processes

    job = cluster[0]
    result = submit(client[:], "mark(); bf.allreduce(x, name=str(rank))")
    job.wait_for("mark0", "mark1", "mark2")
    monkeypatch.setenv("IPYTHONDIR", private(job.folder)["IPYTHONDIR"])
    interrupt_hanged_processes()
    assert all("KeyboardInterrupt" in it or "interrupted" in it for it in outcomes(result))
    # Idle engines take no harm.
    assert ibfrun(job.folder, "interrupt") == (0, "", "")


def test_windows_survive_and_their_mutexes_are_released(client):
    cell(client, "bf.win_create(x, 'w', zero_init=True); bf.win_put(x, 'w'); bf.barrier()")
    code = """
        if rank == 0:
            never_left = bf.win_mutex('w')
            never_left.__enter__()
        bf.barrier()
        assert rank
        with bf.win_mutex('w', for_self=True):
            while True: bf.win_update('w', clone=True)
    """
    assert all("AssertionError" in result for result in cell(client, code))
    code = """
        for for_self in (False, True):
            with bf.win_mutex('w', for_self=for_self):
                mean = bf.win_update('w', clone=True)[0]
            bf.barrier()
        print(mean, bf.win_free())
    """
    assert cell(client, code) == ["1.0 True"] * 3
