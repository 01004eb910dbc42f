"""A rank's child that calls `init` must not join the job as that rank."""

import subprocess
import sys
import textwrap

import bfrun_harness
import pytest

import bluefog.numpy as bf
from operands import assert_the_next_calls_work

GUARD = 'call it under `if __name__ == "__main__":`'
POOL = "pool = context.Pool(2); pool.apply(os.getpid); pool.terminate()"
#: As a DataLoader passes its dataset. It does not fit in a pipe.
LARGE_ARGUMENT = "p = context.Process(target=len, args=[bytes(1 << 20)]); p.start(); p.join()"


def run(folder, code):
    imports = "import multiprocessing as mp, os, numpy as np, bluefog.numpy as bf\n"
    (folder / "train.py").write_text(imports + textwrap.dedent(code))
    return bfrun_harness.run(folder, ["-np", "2", sys.executable, "train.py"])


@pytest.mark.ranks(2)
def test_a_subprocess_is_refused_and_the_job_goes_on():
    if bf.rank() == 1:
        command = [sys.executable, "-c", "import bluefog.numpy as bf; bf.init()"]
        child = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert child.returncode == 1
        assert "RuntimeError: bf.init() was called in a second process of rank 1" in child.stderr
        assert GUARD in child.stderr
    assert_the_next_calls_work()


def test_a_child_that_was_forked_before_init_is_refused(tmp_path):
    code = """
        joined = mp.get_context("fork").Event()
        child = mp.get_context("fork").Process(target=lambda: joined.wait() and bf.init())
        child.start(), bf.init(), joined.set(), child.join()
        print(child.exitcode, bf.allreduce(np.array(1.0 * bf.rank())))
    """
    status, output, errors = run(tmp_path, code)
    assert (status, output) == (0, "1 0.5\n" * 2), errors
    assert errors.count(GUARD) == 2


@pytest.mark.parametrize(
    "method", ["spawn", pytest.param("forkserver", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize(
    ("work", "is_guarded"),
    [(POOL, True), (POOL, False), (LARGE_ARGUMENT, False)],
    ids=["guarded pool", "pool", "large argument"],
)
def test_workers_need_the_guard_and_without_it_the_job_ends(tmp_path, method, work, is_guarded):
    code = f"""
        import tempfile
        tempfile.tempdir = os.getcwd()  # A killed rank leaves multiprocessing's folder behind.
        if __name__ == "__main__" or not {is_guarded}:
            bf.init()
        if __name__ == "__main__":
            context = mp.get_context("{method}")
            if bf.rank() == 0:
                {work}
            print(bf.allreduce(np.array(1.0 * bf.rank())))
    """
    status, output, errors = run(tmp_path, code)
    assert (status == 0, output) == (is_guarded, "0.5\n0.5\n" * is_guarded), errors
    assert (GUARD in errors) != is_guarded
