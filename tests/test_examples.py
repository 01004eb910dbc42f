"""The short examples reach the errors that they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from bfrun_harness import each_start

import bluefog
import fork_server
import rust_examples
from standing_job import BFRUN

EXAMPLES = Path(__file__).parents[1] / "examples"


def figures(script, ranks, name="error", arguments=()):
    command = [BFRUN, "-np", str(ranks), *fork_server.python(), EXAMPLES / script, *arguments]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
    return [float(figure) for figure in re.findall(rf"{name} (\S+)", job.stdout)]


@pytest.mark.parametrize("ranks", [1, pytest.param(5, marks=pytest.mark.thorough)])
def test_average_consensus(ranks):
    on_ring, with_one_peer = figures("average_consensus.py", ranks)
    assert max(on_ring, with_one_peer) <= 1e-9


@pytest.mark.parametrize("ranks", [1, pytest.param(5, marks=pytest.mark.thorough)])
def test_push_sum(ranks):
    [error] = figures("push_sum.py", ranks)
    assert error < 1e-6


@pytest.mark.thorough
def test_least_squares():
    descent, tracking = figures("least_squares.py", 4)
    assert tracking < 1e-10 < descent < 0.1


@pytest.mark.thorough
def test_parameter_server():
    [error] = figures("parameter_server.py", 3)
    assert error < 1e-2


@pytest.mark.thorough
def test_own_algorithm():
    means = figures("own_algorithm.py", 3, "has")
    assert means == [1, 1, 1]


@pytest.mark.thorough
def test_sharded_digits():
    [accuracy] = figures("sharded_digits.py", 4, "accuracy")
    assert accuracy > 0.9


@pytest.mark.thorough
def test_simulate_digits():
    [accuracy] = figures("simulate_digits.py", 1, "accuracy")
    assert accuracy > 0.85


@pytest.mark.thorough
def test_train_language_model():
    arguments = [EXAMPLES.parent / "docs/training.md", "--steps", "60"]
    [loss] = figures("train_language_model.py", 2, "before,", arguments)
    assert loss < 3


@each_start
def test_consensus_in_rust(flags):
    program = rust_examples.built("consensus")
    libraries = Path(os.environ.get("BLUEFOG_MPI_PREFIX") or sys.prefix, "lib")
    path = f"{libraries}:{Path(bluefog.__file__).parent}" * bool(flags)
    command = ["env", f"LD_LIBRARY_PATH={path}", BFRUN, *flags, "-np", "5", program]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
    assert sorted(re.findall(r"rank (\d) has 2\.000000", job.stdout)) == list("01234")
