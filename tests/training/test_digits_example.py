"""The program of `make demo`, cut short."""

import re
import subprocess
from pathlib import Path

import pytest

from fork_server import python
from standing_job import BFRUN

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.mark.thorough
def test_gossip_learns_the_digits_that_a_rank_alone_cannot(tmp_path):
    plot = tmp_path / "new" / "digits.png"
    command = [BFRUN, "-np", "3", *python(), EXAMPLE, "--steps", "150", "--plot", plot]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    *alone, allreduce, gossip = map(float, re.findall(r"([\d.]+)%", run.stdout))
    assert len(alone) == 3
    assert 20 < min(alone) <= max(alone) < 50
    assert min(allreduce, gossip) > 90
    by_allreduce, by_gossip = map(float, re.findall(r"([\d.]+) MB", run.stdout))
    assert 0 < by_gossip < by_allreduce
    assert "150/150" in run.stderr
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_the_survivors_of_a_loss_learn_them_too():
    example = EXAMPLE.with_name("survive_a_loss.py")
    command = [BFRUN, "-np", "3", "--min-np", "2", *python(), example, "--steps", "150"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    assert "rank 1 now has the digits [0, 2, 4, 6, 8]" in run.stdout
    assert float(re.search(r"([\d.]+)%", run.stdout)[1]) > 90
    assert run.stderr.endswith("without 1 of 3 ranks: rank 0 was killed by SIGKILL\n")


@pytest.mark.thorough
def test_the_example_for_spot_machines(tmp_path):
    example = [*python(), EXAMPLE.with_name("spot_digits.py"), "--checkpoint", tmp_path]
    command = [BFRUN, "-np", "2", "--min-np", "1", "--max-np", "3", *example, "--pause", "0"]
    run = subprocess.run([*command, "--steps", "150"], capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    assert "step 100: rank 1 of [0, 1] has" in run.stdout
    assert float(re.search(r"([\d.]+)% on", run.stdout)[1]) > 90
