"""Kills or freezes ranks of a running job at a random moment, and checks what becomes of it."""

import json
import random
import signal
import sys
import time
from pathlib import Path

PROGRAM = [sys.executable, str(Path(__file__).with_name("gossip_until_stopped.py"))]
SIZE = 4
#: BLUEFOG_TIMEOUT, after which a frozen rank is evicted.
TIMEOUT = 2


def arguments(seed, survives):
    """For bfrun, after any that name hosts. Some tensors take many chunks, and some ride along."""
    length = random.Random(seed).choice([16, 20_000, 600_000])
    return ["-np", str(SIZE), *(["--min-np", "2"] if survives else []), *PROGRAM, str(length)]


def signal_ranks(job, seed, number, most):
    """Signals up to `most` ranks at once, and returns them."""
    rng = random.Random(seed)
    job.wait_for(*(f"ready{rank}" for rank in range(SIZE)))
    victims = rng.sample(range(SIZE), rng.randint(1, most))
    time.sleep(rng.uniform(0, 0.3))
    for rank in victims:
        job.signal_rank(rank, number)
    return victims


def check_survival(job, seed, number):
    """Returns the longest that a survivor's step took, less the timeout after a freeze."""
    victims = signal_ranks(job, seed, number, most=2)
    alive = [rank for rank in range(SIZE) if rank not in victims]
    job.wait_for(*(f"among{rank}_{len(alive)}" for rank in alive))
    job.mark("stop")
    status, output, errors = job.finish()
    assert status == 0, errors
    reports = [json.loads(line) for line in output.splitlines()]
    assert len(reports) == len(alive), errors
    assert len({report["sums"] for report in reports}) == 1, "the survivors' sums have differed"
    for report in reports:
        assert (report["alive"], report["heard"]) == (alive, [alive])
        assert abs(report["mean"] - sum(alive) / len(alive)) < 1e-9
    summary = errors.splitlines()[-1]
    assert summary.startswith(f"notice: the job went on without {len(victims)} of {SIZE} ranks")
    how = "was killed by SIGKILL" if number == signal.SIGKILL else "froze"
    assert all(f"rank {rank} {how}" in summary for rank in victims), errors
    return max(report["longest"] for report in reports) - TIMEOUT * (number == signal.SIGSTOP)


def check_stop(job, seed, number):
    """Returns how long the job took to end, less the timeout after a freeze."""
    (victim,) = signal_ranks(job, seed, number, most=1)
    start = time.monotonic()
    status, _, errors = job.finish()
    took = time.monotonic() - start
    how = "was killed by SIGKILL" if number == signal.SIGKILL else "froze"
    assert status == (137 if number == signal.SIGKILL else 1), errors
    assert f"\nerror: rank {victim} {how}" in errors, errors
    raised = [line for line in errors.splitlines() if line.startswith("bluefog.errors.")]
    peers = [rank for rank in range(SIZE) if rank != victim]
    assert all(any(f"on rank {rank}: " in line for line in raised) for rank in peers), errors
    assert all("gossip_until_stopped.py:" in line for line in raised), errors
    assert any(f"rank {victim}" in line for line in raised), errors
    return took - TIMEOUT * (number == signal.SIGSTOP)
