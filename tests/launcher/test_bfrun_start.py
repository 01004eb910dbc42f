"""The command line, finding Open MPI, and what reaches the ranks."""

import json
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from bfrun_harness import BFRUN, Job, each_start, python, run

WHEEL = BFRUN.parents[1]
USAGE_HINT = "hint: a job starts like `bfrun -np 4 python train.py`; see `bfrun --help`\n"
RANGE = "for '--num-proc <N>': expected a whole number from 1 to 65535"
NO_PREFIX = {"BLUEFOG_MPI_PREFIX": ""}


def environment(folder, flags=(), ranks=1, **options):
    program = python(ranks, "import json; rank or print(json.dumps(dict(os.environ)))")
    code, out, err = run(folder, [*flags, *program], **options)
    assert (code, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["true"], "the following required arguments were not provided: --num-proc <N>"),
        (["-np", "2"], "the following required arguments were not provided: <COMMAND>..."),
        (["-np"], "a value is required for '--num-proc <N>' but none was supplied"),
        (["-np", "0", "true"], f"invalid value '0' {RANGE}"),
        (["-np", "-1", "true"], f"invalid value '-1' {RANGE}"),
        (["-np", "python", "a.py"], f"invalid value 'python' {RANGE}"),
        (["-np", "2", "--stdin", "2", "true"], "--stdin is 2, but the job's last rank is 1"),
        (
            ["-np", "2", "--min-np", "1", "--backend", "mpi", "true"],
            "--min-np cannot go with --backend mpi, since a loss ends a job of MPI",
        ),
        (
            ["-np", "2", "--max-np", "3", "true"],
            "--max-np needs --min-np, the fewest ranks with which the job goes on",
        ),
        (
            ["-np", "2", "--min-np", "2", "--respawn", "1", "true"],
            "--respawn could never act, since with --min-np 2 the first loss ends the job; "
            "lower that",
        ),
        (["-np", "1", "--fast", "true"], "unexpected argument '--fast' found"),
        (
            ["-np", "1", "--extra-mpi-flags", '"a', "true"],
            "invalid value '\"a' for '--extra-mpi-flags <FLAGS>': "
            "a quote or an escape is left open",
        ),
        (
            ["-np", "1", "--extra-mpi-flags", "--host a", "true"],
            "invalid value '--host a' for '--extra-mpi-flags <FLAGS>': "
            "give hosts and the number of ranks to bfrun itself, which checks them",
        ),
    ],
)
def test_usage_errors(tmp_path, arguments, message):
    assert run(tmp_path, arguments) == (2, "", f"error: {message}\n{USAGE_HINT}")


def test_version_and_help(tmp_path):
    assert run(tmp_path, ["-v"]) == (0, f"bfrun {metadata.version('bluefog-rs')}\n", "")
    code, out, _ = run(tmp_path, ["--help"])
    assert code == 0
    assert "Usage: bfrun -np N [OPTIONS] COMMAND..." in out


@each_start
def test_dry_run_shows_the_plan_that_verbose_runs(tmp_path, flags):
    arguments = [*flags, "-np", "1", "touch", "a b"]
    env = {"OMP_NUM_THREADS": "1"} | NO_PREFIX
    plan = "localhost: rank 0\ncommand: touch 'a b'\nsetting: PYTHONUNBUFFERED=1\n"
    plan += bool(flags) * (
        "setting: OMPI_MCA_pml=ob1\n"
        "setting: OMPI_MCA_btl='self,vader'\n"
        f"{WHEEL}/bin/mpirun -np 1 --allow-run-as-root --oversubscribe --bind-to none "
        f"--host localhost:1 {BFRUN} __wrapper JOB\n"
    )
    assert run(tmp_path, ["--dry-run", *arguments], env=env) == (0, plan, "")
    assert not (tmp_path / "a b").exists()
    assert run(tmp_path, ["--verbose", *arguments], env=env) == (0, "", plan)
    assert (tmp_path / "a b").exists()


@each_start
def test_arguments_and_variables_arrive_unchanged(tmp_path, flags):
    odd = [b"-np", b"3", b":", b"", b"--", b"--mca", b"a b", b"$(x) 'y\"\n", b"\xff", b"z" * 99_999]
    program = python(2, "print([*map(os.fsencode, [*sys.argv[1:], os.environ['ODD']])])")
    result = run(tmp_path, [*flags, *program, *odd], env={"ODD": os.fsdecode(b"\xfe $x:\n")})
    assert result == (0, (repr([*odd, b"\xfe $x:\n"]) + "\n") * 2, "")


def test_the_users_path_and_tmpdir_survive_mpirun(tmp_path):
    seen = environment(tmp_path, ["--mpi"], env={"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path)})
    assert (seen["PATH"], seen["TMPDIR"]) == ("/usr/bin:/bin", str(tmp_path))


@each_start
def test_neither_a_home_nor_a_usable_tmpdir_is_needed(tmp_path, flags):
    launcher = ["env", "-u", "HOME", "TMPDIR=/proc", BFRUN]
    seen = environment(tmp_path, flags, launcher=launcher)
    assert (seen["TMPDIR"], "HOME" in seen) == ("/proc", False)


def test_a_low_limit_on_files_is_raised_or_else_named(tmp_path):
    job = ["-np", "16", "--output-dir", "logs", "true"]
    for limits in "64:1000", "270":
        assert run(tmp_path, job, launcher=["prlimit", f"--nofile={limits}", BFRUN]) == (0, "", "")
    code, _, err = run(tmp_path, job, launcher=["prlimit", "--nofile=64", BFRUN])
    error, hint = err.splitlines()
    assert error == "error: a process on localhost may open only 64 files, but this job needs 270"
    assert (code, "`ulimit -n`" in hint) == (1, True)


@each_start
def test_ranks_get_the_variables_of_torchrun_and_of_mpirun(tmp_path, flags):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
    names += [f"OMPI_COMM_WORLD_{it}" for it in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")]
    # Those of an outer job must not show through.
    env = dict.fromkeys(names[:6], "9")
    program = python(2, f"print(*map(os.environ.get, {names}))")
    code, out, err = run(tmp_path, [*flags, "-H", "localhost:2", *program], env=env)
    expected = [f"{rank} {rank} 2 2 0 127.0.0.1 {rank} {rank} 2 2" for rank in range(2)]
    assert (code, sorted(out.splitlines()), err) == (0, expected, "")


def test_the_users_own_address_for_torch_is_kept(tmp_path):
    seen = environment(tmp_path, env={"MASTER_ADDR": "localhost", "MASTER_PORT": "1234"})
    assert (seen["MASTER_ADDR"], seen["MASTER_PORT"]) == ("localhost", "1234")


@pytest.mark.parametrize(
    "start",
    [
        "from mpi4py import MPI",
        f"import ctypes; ctypes.CDLL('{WHEEL}/lib/libmpi.so.40', os.RTLD_GLOBAL).MPI_Init(0, 0)",
        # An mpi4py that was built on another MPI would load, and heed neither variable.
        "sys.modules['mpi4py.MPI'] = sys; import bluefog.numpy as bf; bf.init()",
    ],
    ids=["mpi4py", "Open MPI", "another MPI"],
)
def test_a_program_that_starts_mpi_is_told_the_flag(tmp_path, start):
    # Open MPI leaves a folder after a failure, and the wheel's must be told where its messages are.
    env = {"TMPDIR": str(tmp_path), "OPAL_PREFIX": str(WHEEL)}
    code, out, err = run(tmp_path, python(2, f"{start}; print('alone')"), env=env)
    assert (code != 0, out, "`bfrun --mpi`" in err) == (True, "", True), err


@pytest.mark.parametrize("flags", ["--mpi -np 2", "-np 1"])
def test_a_rank_may_start_a_job_that_uses_mpi(tmp_path, flags):
    inner = [str(BFRUN), *flags.split(), "-H", "localhost:2", sys.executable, "-c"]
    inner.append("from mpi4py import MPI; MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size)")
    env = {"TMPDIR": str(tmp_path)}  # Without mpirun, Open MPI leaves a folder there.
    result = run(tmp_path, python(2, f"rank or sys.exit(subprocess.call({inner}))"), env=env)
    assert result == (0, f"{flags[-1]}\n", "")


def test_flags_reach_the_ranks_without_a_shell(tmp_path):
    flags = ["--timeline-filename", "t l", "--extra-mpi-flags", "-x 'A=$(b) c' --bind-to none"]
    seen = environment(tmp_path, flags)
    assert (seen["BLUEFOG_TIMELINE"], seen["A"]) == ("t l", "$(b) c")


def test_threads_follow_the_affinity_unless_set(tmp_path):
    one_core = {min(os.sched_getaffinity(0))}
    seen = environment(tmp_path, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert seen["OMP_NUM_THREADS"] == "1"
    assert environment(tmp_path, env={"OMP_NUM_THREADS": "7"})["OMP_NUM_THREADS"] == "7"


def test_ranks_under_mpi_are_unbound_and_share_a_world(tmp_path):
    program = """
        from mpi4py import MPI
        print(sum(MPI.COMM_WORLD.alltoall([rank] * 4)), os.sched_getaffinity(0))
    """
    expected = f"6 {os.sched_getaffinity(0)}\n" * 4
    assert run(tmp_path, ["--mpi", *python(4, program)]) == (0, expected, "")


def test_no_process_of_a_job_on_one_host_opens_a_port_or_loads_mpi(tmp_path):
    program = "import bluefog.numpy as bf; bf.init(); mark(f'ready{rank}'); wait_for('go')"
    with Job(tmp_path, python(2, program)) as job:
        job.wait_for("ready0", "ready1")
        processes = job.processes()
        assert [process.net_connections("inet") for process in processes] == [[]] * 6
        assert not [it for each in processes for it in each.memory_maps() if "libmpi" in it.path]
        job.mark("go")
        assert job.finish() == (0, "", "")


def test_the_secret_is_on_no_command_line(tmp_path):
    program = python(1, "print(os.environ['BLUEFOG_SECRET']); wait_for('go')")
    with Job(tmp_path, ["--mpi", *program]) as job:
        secret = job.process.stdout.readline().decode().strip()
        lines = [" ".join(process.cmdline()) for process in job.processes()]
        assert len(lines) == 5
        assert not any(secret in line for line in lines)
        job.mark("go")
        assert job.finish() == (0, "", "")


def test_a_prefix_selects_the_library_too(tmp_path):
    (tmp_path / "mpi").symlink_to(WHEEL)
    seen = environment(tmp_path, ["--prefix", "mpi"], env={"BLUEFOG_MPI_PREFIX": "/nowhere"})
    assert seen["BLUEFOG_MPI_PREFIX"] == str(tmp_path / "mpi")
    assert seen["MPI4PY_LIBMPI"] == str(tmp_path / "mpi/lib/libmpi.so.40")


def test_a_missing_mpirun_lists_what_was_tried(tmp_path):
    def message(*folders):
        tried = "".join(f"  {folder}/mpirun\n" for folder in folders)
        return (
            f"error: cannot find mpirun\ncause: tried\n{tried}"
            "hint: --prefix or BLUEFOG_MPI_PREFIX names the folder that holds Open MPI's "
            "bin/mpirun; without them, `pip install 'bluefog-rs[mpi]'` provides it\n"
        )

    arguments = ["--mpi", *python(1, "print('ran')")]
    chosen = run(tmp_path, arguments, env={"BLUEFOG_MPI_PREFIX": "/nowhere"})
    assert chosen == (1, "", message("/nowhere/bin"))

    copy = [shutil.copy(BFRUN, tmp_path)]
    alone = run(tmp_path, arguments, launcher=copy, env={"PATH": "/a:/b"} | NO_PREFIX)
    assert alone == (1, "", message(tmp_path, "/a", "/b"))
    on_path = {"PATH": f"/a:{Path(sys.executable).parent}"} | NO_PREFIX
    assert run(tmp_path, arguments, launcher=copy, env=on_path) == (0, "ran\n", "")
