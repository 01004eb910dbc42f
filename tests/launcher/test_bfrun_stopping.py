"""Who gets a signal, and the grace period in which ranks can save."""

import signal

import pytest
from bfrun_harness import PREEMPTED, Job, python, wait_until

STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: mark("asked"))
    mark("ready")
    time.sleep(600)
"""


def saves(folder):
    return sorted(path.name for path in folder.glob("saved?"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
@pytest.mark.parametrize("in_script", [False, True], ids=["direct", "script"])
def test_a_signal_spares_the_workers_so_that_ranks_can_save(tmp_path, name, in_script):
    number, arguments = signal.Signals[name], python(2, PREEMPTED)
    if in_script:
        arguments[2:2] = ["sh", "-c", '"$@"; touch next_line', "sh"]
    with Job(tmp_path, arguments) as job:
        job.wait_for("ready0", "ready1")
        job.process.send_signal(number)
        job.wait_for("asked0", "asked1")
        job.mark("go")
        status, _, errors = job.finish()
    is_stop = name != "SIGUSR1"
    assert (status, saves(tmp_path)) == ((128 + number) * is_stop, ["saved0", "saved1"]), errors
    assert (tmp_path / "next_line").exists() == (in_script and not is_stop)


def test_a_slow_save_is_waited_for_and_named(tmp_path):
    with Job(tmp_path, python(2, PREEMPTED), env={"BFRUN_REMINDER_MS": "100"}) as job:
        job.wait_for("ready0", "ready1")
        job.process.send_signal(signal.SIGTERM)
        assert b"for ranks 0, 1 to exit" in job.process.stderr.readline()
        job.mark("go")
        assert job.finish() == (143, "", "error: the job was stopped by SIGTERM\n")
    assert saves(tmp_path) == ["saved0", "saved1"]


@pytest.mark.parametrize("seconds", ["0", "1"])
def test_a_rank_that_will_not_stop_is_killed_after_the_grace_period(tmp_path, seconds):
    with Job(tmp_path, ["--grace-period", seconds, *python(1, STUBBORN)]) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGTERM)
        status, _, errors = job.finish()
    notice, error = errors.splitlines()
    assert notice.endswith(f"killing rank 0 after {seconds} s (--grace-period)")
    assert (status, error) == (143, "error: the job was stopped by SIGTERM")


def test_all_ranks_that_raise_finish_their_exit_handlers(tmp_path):
    code = """
        import atexit, bluefog.numpy as bf
        bf.init()
        atexit.register(lambda: (wait_for("stopping"), mark(f"saved{rank}")))
        bf.barrier()
        raise ValueError
    """
    waits = {f"BFRUN_{name}_MS": "100" for name in ("ROOT_CAUSE", "RAISE", "REMINDER")}
    with Job(tmp_path, python(2, code), env=waits) as job:
        assert any(b"for ranks 0, 1 to exit" in line for line in job.process.stderr)
        job.mark("stopping")
        assert (job.finish()[0], saves(tmp_path)) == (1, ["saved0", "saved1"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
def test_another_signal_ends_the_grace_period(tmp_path, number):
    with Job(tmp_path, ["--grace-period", "600", *python(1, STUBBORN)]) as job:
        job.wait_for("ready")
        job.process.send_signal(number)
        job.wait_for("asked")
        wait_until(lambda: job.process.send_signal(number) or job.process.poll() is not None)
        assert job.finish()[0] == 128 + number


def test_a_rank_that_saves_does_not_wait_for_one_that_the_signal_has_killed(tmp_path):
    code = """
        import bluefog.numpy as bf
        bf.init()
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: None)
        mark(f"ready{rank}")
        time.sleep(600) if rank else bf.barrier()
    """
    with Job(tmp_path, ["--grace-period", "600", *python(2, code)]) as job:
        job.wait_for("ready0", "ready1")
        job.process.send_signal(signal.SIGTERM)
        status, _, errors = job.finish()
    assert status == 143
    assert "PeerLostError: barrier on rank 0: rank 1 was killed by SIGTERM" in errors


def test_ctrl_c_reaches_a_scripts_child_that_has_not_called_init(tmp_path):
    command = ["sh", "-c", "sh -c 'touch ready; exec sleep 600'; touch next_line"]
    with Job(tmp_path, ["-np", "1", "--grace-period", "600", *command]) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGINT)
        assert job.finish()[0] == 130
    assert not (tmp_path / "next_line").exists()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_all_of_bfruns_processes_spoils_nothing(tmp_path, name):
    number = signal.Signals[name]
    with Job(tmp_path, python(2, PREEMPTED)) as job:
        job.wait_for("ready0", "ready1")
        for process in job.processes():
            if process.name() == "bfrun":
                process.send_signal(number)
        job.wait_for("asked0", "asked1")
        job.mark("go")
        status, _, errors = job.finish()
    assert (status, saves(tmp_path)) == (143 * (name == "SIGTERM"), ["saved0", "saved1"]), errors
