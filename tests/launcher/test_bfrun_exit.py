"""Exit codes, and who is named as the cause."""

import pytest
from bfrun_harness import python, run

import rust_examples

MPIRUN_HINT = "hint: any message from Open MPI is above; --verbose shows how mpirun is started\n"
SHORT_WAIT = {"BFRUN_ROOT_CAUSE_MS": "100"}


@pytest.fixture(scope="module")
def notify():
    """The path of a program that calls `bluefog_control::notify`."""
    return rust_examples.built("notify")


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        ("os._exit(7)", 7, "error: rank 1 exited with code 7\n"),
        ("signal.raise_signal(signal.SIGTERM)", 143, "error: rank 1 was killed by SIGTERM\n"),
        (
            "signal.raise_signal(signal.SIGKILL)",
            137,
            "error: rank 1 was killed by SIGKILL\n"
            "hint: rank 1 may have run out of memory; `dmesg` would say so\n",
        ),
    ],
)
def test_a_failure_stops_the_ranks_that_wait_in_mpi(tmp_path, failure, code, message):
    program = f"""
        from mpi4py import MPI
        if rank == 1:
            {failure}
        MPI.COMM_WORLD.recv(source=1)
    """
    assert run(tmp_path, ["--mpi", *python(3, program)]) == (code, "", message)


def test_later_failures_do_not_change_the_code(tmp_path):
    program = """
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: (print("stopping"), sys.exit(9)))
            mark("ready")
            time.sleep(600)
        wait_for("ready")
        sys.stderr.write("no newline")
        sys.exit(3)
    """
    expected = "no newline\nerror: rank 1 exited with code 3\n"
    assert run(tmp_path, python(2, program)) == (3, "stopping\n", expected)


def test_a_rank_that_succeeds_early_stops_nobody(tmp_path):
    program = """
        if rank == 0:
            Path("pid").write_text(str(os.getppid()))
            mark("ready")
        else:
            wait_for("ready")
            # Rank 0's wrapper exits once bfrun has taken note.
            while os.path.exists(f"/proc/{Path('pid').read_text()}"):
                time.sleep(0.01)
        print(rank)
    """
    assert run(tmp_path, python(2, program)) == (0, "0\n1\n", "")


@pytest.mark.parametrize(
    ("command", "code", "cause", "hint"),
    [
        (
            "no-such-command",
            127,
            "No such file or directory (os error 2)",
            "the command must be an executable on PATH, or the path of one",
        ),
        ("./a.py", 126, "Permission denied (os error 13)", "name the interpreter: `python ./a.py`"),
    ],
)
def test_a_command_that_cannot_run_is_one_error(tmp_path, command, code, cause, hint):
    (tmp_path / "a.py").touch()
    message = f"error: cannot run `{command}`\ncause: {cause}\nhint: {hint}\n"
    assert run(tmp_path, ["-np", "4", command]) == (code, "", message)


def test_mpi_abort_gives_its_code(tmp_path):
    program = "from mpi4py import MPI; MPI.COMM_WORLD.Abort(5) if rank else time.sleep(600)"
    assert run(tmp_path, ["--mpi", *python(2, program)])[0] == 5


def test_a_missing_finalize_is_explained_by_mpirun(tmp_path):
    program = "from mpi4py import MPI; os._exit(0) if rank else time.sleep(600)"
    code, _, err = run(tmp_path, ["--mpi", *python(2, program)])
    assert code == 1
    assert 'without calling "finalize"' in err
    assert err.endswith(f"ended the job\ncause: mpirun exited with code 1\n{MPIRUN_HINT}")


def test_mpirun_explains_a_flag_that_it_refuses(tmp_path):
    code, _, err = run(tmp_path, ["-np", "1", "--extra-mpi-flags", "--no-such-flag", "true"])
    assert code != 0
    assert "--no-such-flag" in err
    assert err.endswith(MPIRUN_HINT)


def test_success_of_an_mpirun_that_ran_nothing_is_a_failure(tmp_path):
    mpirun = tmp_path / "bin" / "mpirun"
    mpirun.parent.mkdir()
    mpirun.write_text("#!/bin/sh\n")
    mpirun.chmod(0o755)
    message = f"error: mpirun ended the job\ncause: mpirun exited with code 0\n{MPIRUN_HINT}"
    assert run(tmp_path, ["-np", "1", "--prefix", ".", "true"]) == (1, "", message)


def test_a_follower_is_not_the_cause(tmp_path, notify):
    program = f"""
        if rank == 0:
            wait_for("ready")
            subprocess.run([{notify!r}, "lost", "1"])
            mark("followed")
            os._exit(1)
        mark("ready")
        wait_for("followed")
        time.sleep(0.2)
        os._exit(7)
    """
    assert run(tmp_path, python(2, program)) == (7, "", "error: rank 1 exited with code 7\n")


def test_a_follower_is_the_cause_if_nobody_else_fails(tmp_path, notify):
    program = f"time.sleep(600 * rank); subprocess.run([{notify!r}, 'lost', '1']); sys.exit(4)"
    message = (
        "error: rank 1 left rank 0 waiting for a call\n"
        "cause: it had ended or left the call, so rank 0 exited with code 4\n"
        "hint: a rank that runs out of data before the others should call bf.join()\n"
    )
    assert run(tmp_path, python(2, program), env=SHORT_WAIT) == (4, "", message)


def test_a_failing_rank_that_blocks_in_finalize_stops_the_job(tmp_path, notify):
    program = f"""
        from mpi4py import MPI
        if rank == 0:
            time.sleep(600)
        subprocess.run([{notify!r}, "failing"])
        sys.exit(3)
    """
    # MPI lets it go once rank 0 has been stopped.
    result = run(tmp_path, ["--mpi", *python(2, program)], env=SHORT_WAIT)
    assert result == (3, "", "error: rank 1 exited with code 3\n")


def test_a_notice_outside_a_job_does_nothing(tmp_path, notify):
    assert run(tmp_path, ["failing"], launcher=[notify]) == (0, "", "")
