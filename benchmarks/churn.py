"""Kills one of 8 ranks every 30 s, and measures the pace of the job while that rank is replaced.

All systems train one model on the digits, with a step that mostly sleeps.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import psutil
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from tables import publish

RANKS = 8
#: In seconds: from one kill to the next, and the stretch before the first that gives the base pace.
INTERVAL, CALM = 30, 20
TIMEOUT = 240
RANK = [sys.executable, str(Path(__file__).with_name("churn_rank.py"))]
LIGHTHOUSE = "127.0.0.1:29517"


class Step(NamedTuple):
    time: float
    pid: int
    number: int
    loss: float
    ranks: int


def read_steps(folder: Path) -> list[Step]:
    lines = (line for path in folder.glob("steps-*") for line in path.read_text().splitlines())
    return sorted(Step(*json.loads(line)) for line in lines if line.endswith("]"))


def commands(system: str) -> list[list[str]]:
    """The processes of a job. Each is started again when it ends, as a cluster's scheduler does."""
    if system == "bluefog-rs":
        return [[*f"bfrun -np {RANKS} --min-np 2 --respawn 1000".split(), *RANK, system]]
    if system == "torchft":
        server = f"torchft.coordination.LighthouseServer('{LIGHTHOUSE}', 2, join_timeout_ms=10000)"
        lighthouse = f"import signal, torchft.coordination; server = {server}; signal.pause()"
        return [[sys.executable, "-c", lighthouse], *[[*RANK, system]] * RANKS]
    flags = f"--rdzv-endpoint localhost:0 --rdzv-backend c10d --nproc-per-node {RANKS}"
    return [["torchrun", *flags.split(), "--max-restarts", "1000", "--no-python", *RANK, system]]


class Job:
    def __init__(self, system: str, folder: Path) -> None:
        self._folder, self._commands = folder, commands(system)
        self._processes = list(map(self._start, self._commands))

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}"}
        with (self._folder / "output").open("ab") as log:
            return subprocess.Popen(
                command, cwd=self._folder, env=os.environ | variables, stdout=log, stderr=log
            )

    def run_until(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            time.sleep(0.05)
            for index, process in enumerate(self._processes):
                if process.poll() is not None:
                    self._processes[index] = self._start(self._commands[index])

    def working_ranks(self) -> list[int]:
        """The ids of the processes that have taken a step in the last second."""
        recent = (it for it in read_steps(self._folder) if it.time > time.monotonic() - 1)
        return sorted({step.pid for step in recent})

    def wait_for_ranks(self, count: int) -> list[int]:
        deadline = time.monotonic() + TIMEOUT
        while len(ranks := self.working_ranks()) < count:
            if time.monotonic() > deadline:
                raise TimeoutError((self._folder / "output").read_text()[-4000:])
            self.run_until(time.monotonic() + 0.5)
        return ranks

    def end(self) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                for each in (own := psutil.Process(process.pid)), *own.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


@contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        pixels, labels = load_digits(return_X_y=True)
        torch.save((torch.tensor(pixels).float() / 8 - 1, torch.tensor(labels)), f"{name}/data.pt")
        yield Path(name)


def play(system: str, kills: int) -> list[Step]:
    """All steps, timed from the start of the calm stretch. The oldest rank is always killed."""
    with new_folder() as folder:
        job = Job(system, folder)
        try:
            job.wait_for_ranks(RANKS)
            start = time.monotonic() + 2
            for kill in range(kills):
                job.run_until(start + CALM + kill * INTERVAL)
                oldest = min(job.wait_for_ranks(1), key=lambda it: psutil.Process(it).create_time())
                os.kill(oldest, signal.SIGKILL)
            job.run_until(start + CALM + kills * INTERVAL)
        finally:
            job.end()
        return [step._replace(time=step.time - start) for step in read_steps(folder)]


def figures(steps: list[Step], kills: int) -> dict[str, float]:
    end, firsts, own = CALM + kills * INTERVAL, dict[int, float](), defaultdict(list)
    for step in (it for it in steps if it.time >= 0):
        firsts.setdefault(step.number, step.time)
        own[step.pid].append(step.time)
    calm = [at for at in firsts.values() if at < CALM]
    pace = (len(calm) - 1) / (calm[-1] - calm[0])
    gaps = (b - a for times in ([*firsts.values(), end], *own.values()) for a, b in pairwise(times))
    expected = pace * (end - CALM)
    return {
        "Undisturbed step, ms": 1000 / pace,
        "Pace, %": 100 * sum(CALM <= at < end for at in firsts.values()) / expected,
        "Samples, %": 100 * sum(CALM <= it.time < end for it in steps) / (RANKS * expected),
        "Longest pause, s": max(gaps) - 1 / pace,
    }


def plot(steps: list[Step], path: Path) -> None:
    by_number = defaultdict(list)
    for step in steps:
        by_number[step.number].append(step)
    times = [own[0].time - steps[0].time for own in by_number.values()]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    upper.semilogy(times, [mean(it.loss for it in own) for own in by_number.values()], linewidth=1)
    upper.set(ylabel="training loss", title=f"One of {RANKS} ranks is killed every {INTERVAL} s")
    lower.step(times, list(map(len, by_number.values())), where="post", color="tab:orange")
    lower.set(
        xlabel="seconds", ylabel="members", xlim=(0, times[-3]), ylim=(RANKS - 2.5, RANKS + 0.5)
    )
    for axes in upper, lower:
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main() -> None:
    systems = ["bluefog-rs", "torchrun with DDP", *["torchft"] * bool(find_spec("torchft"))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--only", choices=systems)
    parser.add_argument("--plot", type=Path, help="where to save our loss and members over time")
    options = parser.parse_args()

    def rows() -> Iterator[tuple[str, dict[str, float]]]:
        for system in [options.only] if options.only else systems:
            steps = play(system, options.kills)
            if options.plot and system == systems[0]:
                plot(steps, options.plot)
            yield system, figures(steps, options.kills)

    publish(f"{RANKS} ranks, of which one is killed every {INTERVAL} s", rows())


if __name__ == "__main__":
    main()
