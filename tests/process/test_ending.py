"""How jobs end. The harness checks that each leaves no process and no file."""

import signal

import bfrun_harness
import pytest
from bfrun_harness import Job

from rank_programs import each_transport, program, run


@pytest.mark.parametrize(
    ("failure", "status", "message", "clean_up"),
    [
        ("raise KeyError('broken')", 1, "rank 1 exited with code 1", "pass"),
        ("raise KeyError('broken')", 1, "rank 1 exited with code 1", "bf.shutdown()"),
        ("sys.exit(3)", 3, "rank 1 exited with code 3", "pass"),
        ("sys.exit(3)", 3, "rank 1 exited with code 3", "bf.shutdown()"),
        # The rank does not reach its clean-up, but the others do.
        ("os._exit(4)", 4, "rank 1 exited with code 4", "bf.shutdown()"),
        ("signal.raise_signal(signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL", "pass"),
    ],
)
def test_the_first_failure_decides_the_code(tmp_path, failure, status, message, clean_up):
    code = f"""
        bf.init()
        try:
            bf.barrier()
            if rank == 1:
                {failure}
            bf.neighbor_allreduce(np.ones(3))
            print("went on")
        finally:
            {clean_up}
    """
    found, lines, errors = run(tmp_path, 3, code)
    assert (found, lines) == (status, []), errors
    assert f"error: {message}\n" in errors
    assert ("KeyError: 'broken'" in errors) == (status == 1)


def test_a_failure_with_calls_in_flight_over_mpi(tmp_path):
    code = """
        bf.init()
        handles = [bf.allreduce_nonblocking(np.ones(2**20), name=str(n)) for n in range(8)]
        if rank == 1:
            sys.exit(3)
        bf.barrier()
    """
    status, _, errors = run(tmp_path, 2, code, {"BLUEFOG_TRANSPORT": "mpi"})
    assert (status, errors.splitlines()[-1]) == (3, "error: rank 1 exited with code 3"), errors


def test_an_exception_ends_the_job_though_a_thread_keeps_its_rank_alive(tmp_path):
    code = """
        import threading
        bf.init()
        if rank == 1:
            threading.Thread(target=time.sleep, args=[600]).start()
            raise KeyError("broken")
        bf.barrier()
    """
    status, _, errors = bfrun_harness.run(tmp_path, ["--grace-period", "1", *program(2, code)])
    assert status == 1
    assert errors.endswith("error: rank 1 raised an exception and did not exit\n")


def test_a_rank_that_raises_finishes_its_exit_handlers_and_is_not_said_to_be_stuck(tmp_path):
    code = """
        import atexit
        bf.init()
        if rank == 1:
            atexit.register(lambda: (wait_for("stopped"), print("flushed")))
            raise KeyError("broken")
        signal.signal(signal.SIGTERM, lambda *_: (mark("stopped"), sys.exit(1)))
        time.sleep(600)
    """
    status, lines, errors = run(tmp_path, 2, code)
    assert (status, lines) == (1, ["flushed"])
    assert errors.endswith("error: rank 1 exited with code 1\n")


def test_an_exception_that_a_library_has_caught_and_shown_is_no_failure(tmp_path):
    code = """
        import code
        bf.init()
        code.InteractiveInterpreter().runsource("1 / 0")
        assert sys.last_type is ZeroDivisionError
    """
    assert run(tmp_path, 1, code, {"BLUEFOG_TIMELINE": "t"})[0] == 0
    assert '"finished"' in (tmp_path / "t0.json").read_text()


@pytest.mark.parametrize("status", [0, pytest.param(3, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("order", ["first", "last"])
def test_a_rank_that_exits_before_init_ends_the_job(tmp_path, status, order):
    code = f"""
        if rank == 1:
            time.sleep({order == "last"})
            mark("gone")
            sys.exit({status})
        if {order == "first"}:
            wait_for("gone")
            time.sleep(0.5)
        bf.init()
        print("joined")
    """
    found, lines, errors = run(tmp_path, 2, code)
    assert (found, lines) == (status or 1, []), errors
    reason = f"with code {status}" if status else "without calling bf.init()"
    assert f"error: rank 1 exited {reason}\n" in errors


@each_transport
def test_waiting_for_a_rank_that_has_ended_raises(tmp_path, env):
    code = """
        bf.init()
        if rank == 1:
            sys.exit()
        x = np.ones(3)
        for call in bf.neighbor_allreduce, bf.allreduce, lambda x: bf.pair_gossip(x, 1):
            try:
                call(x)
            except bf.PeerLostError as error:
                print(error)
        print(bf.pair_gossip(x * rank, 2 - rank))
    """
    expected = [
        f"{operation} on rank {rank}: rank 1 has shut down or ended without making this call"
        for operation in ("allreduce", "neighbor_allreduce", "pair_gossip")
        for rank in (0, 2)
    ]
    assert run(tmp_path, 3, code, env) == (0, ["[1. 1. 1.]"] * 2 + expected, "")


def test_an_uncaught_peer_lost_error_fails_the_job(tmp_path):
    status, _, errors = run(tmp_path, 2, "bf.init(); rank == 0 and bf.barrier()")
    assert status == 1
    assert "PeerLostError: barrier on rank 0: rank 1 has shut down or ended" in errors


@each_transport
def test_handles_that_nobody_waits_for_do_not_hold_up_the_exit(tmp_path, env):
    code = """
        bf.init()
        x = np.full(2**20, float(rank))
        never_matched = bf.allreduce_nonblocking(x, name=f"only on {rank}")
        unread = [bf.neighbor_allreduce_nonblocking(x + n) for n in range(4)]
        if rank == 0:
            wait_for("ending")
            time.sleep(0.2)
        served_during_exit = bf.allreduce_nonblocking(x + 1)
        if rank == 0:
            print(set(bf.wait(served_during_exit).tolist()))
        mark("ending")
    """
    assert run(tmp_path, 2, code, env) == (0, ["{1.5}"], "")


@each_transport
def test_a_daemon_thread_that_waits_does_not_spoil_the_exit(tmp_path, env):
    code = """
        import gc, threading
        bf.init()
        if rank == 0:
            threading.Thread(target=bf.allreduce, args=[np.ones(3)], daemon=True).start()
            # So that the interpreter ends quickly, between two of the wait's looks for signals.
            gc.freeze()
            time.sleep(0.11)
            mark("ending")
        else:
            wait_for("ending")
            time.sleep(0.5)
    """
    assert run(tmp_path, 2, code, env) == (0, [], "")


def test_exit_handlers_may_communicate(tmp_path):
    code = """
        import atexit
        atexit.register(lambda: print(bf.allgather_object(rank)))
        bf.init()
    """
    assert run(tmp_path, 2, code) == (0, ["[0, 1]"] * 2, "")


@each_transport
@pytest.mark.parametrize("is_ending", [False, True], ids=["waiting", "ending"])
def test_ctrl_c_ends_the_job(tmp_path, env, is_ending):
    code = f"""
        bf.init()
        bf.barrier()
        try:
            mark(str(rank))
            if rank == 0:
                time.sleep(600)
            elif not {is_ending}:
                bf.allreduce(np.ones(3), name="unanswered")
        except KeyboardInterrupt:
            mark(f"interrupted {{rank}}")
            wait_for("interrupted 0", "interrupted {int(not is_ending)}")
            raise
    """
    with Job(tmp_path, program(2, code), env=env) as job:
        job.wait_for("0", "1")
        job.process.send_signal(signal.SIGINT)
        status, _, errors = job.finish()
    assert status == 130, errors
    assert (tmp_path / "interrupted 0").exists()
    assert is_ending or (tmp_path / "interrupted 1").exists()


@each_transport
def test_the_job_goes_on_after_an_interrupted_wait(tmp_path, env):
    code = """
        import threading
        def interrupted(call, *arguments):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                call(*arguments)
            except KeyboardInterrupt:
                print("interrupted")
        bf.init()
        x = np.full(100_000, float(rank))
        if rank == 0:
            interrupted(bf.allreduce_, x)
            handle = bf.allreduce_nonblocking(x)
            interrupted(bf.wait, handle)
            mark("twice")
        else:
            wait_for("twice")
            try:
                bf.allreduce_(x)
            except bf.PeerLostError as error:
                print(error)
            handle = bf.allreduce_nonblocking(x)
        print(bf.wait(handle)[-2:])
    """
    lost = "allreduce on rank 1: rank 0 was interrupted in this call"
    expected = ["[0.5 0.5]", "[0.5 0.5]", lost, "interrupted", "interrupted"]
    assert run(tmp_path, 2, code, env) == (0, expected, "")
