"""What the ranks of gpu.py's jobs share: their device, and tables that keep to a time limit."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

import bluefog.torch as bf
from bluefog.torch._tensors import adapter
from gpu import INCOMPLETE
from peers import all_libraries
from timing import ROUNDS, WORLD, Action, each_round, report, say

Row = dict[str, float]


class Target(NamedTuple):
    wording: str
    #: Takes a row's label and values.
    is_met: Callable[[str, Row], bool]


class Bench:
    """All methods but `wait` are collective."""

    def __init__(self, on_cpu: bool, until: float) -> None:
        self.on_cpu, self._until, self._row_until = on_cpu, until, until
        self.is_complete, self._rounds = True, 0
        self.device, self._caveat = torch.device("cpu"), "This is a rehearsal on CPUs."
        if not on_cpu:
            self._choose_gpu()

    def _choose_gpu(self) -> None:
        if not (count := torch.cuda.device_count()):
            raise SystemExit("error: torch sees no GPU; --cpu rehearses without one")
        self.device, self._caveat = torch.device("cuda", WORLD.rank % count), ""
        torch.cuda.set_device(self.device)
        say(f"{torch.cuda.get_device_name(self.device)}, torch {torch.__version__}")
        if count < WORLD.size:
            self._caveat = "Ranks take turns on a GPU, with NCCL over loopback: no real exchange."
            sockets = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
            os.environ.update(sockets, NCCL_HOSTID=f"rank{WORLD.rank}")

    def wait(self) -> None:
        """Until all streams of the device are idle."""
        if not self.on_cpu:
            torch.cuda.synchronize(self.device)

    def blocking(self, action: Action) -> Action:
        def call() -> None:
            action()
            self.wait()

        return call

    def seconds(
        self, contenders: Mapping[str, Action], finish: Action = lambda: None, fewest: int = 2
    ) -> Row:
        """The median time of a call, over as many rounds as fit in the row's time. The host may
        run ahead within a turn, but the device is idle between turns."""
        samples: list[Row] = []
        start = time.time()
        for sample in each_round(contenders, self.blocking(finish), fewest):
            samples.append(sample)
            next_ends = time.time() + (time.time() - start) / len(samples)
            if WORLD.bcast(len(samples) == ROUNDS or next_ends > self._row_until):
                break
        self._rounds = len(samples)
        return {name: statistics.median(it[name] for it in samples) for name in contenders}

    def table(
        self,
        title: str,
        unit: str,
        cases: Mapping[str, Callable[[], Row]],
        ratio: tuple[str, str],
        target: Target | None = None,
    ) -> None:
        """Each case makes a row, and has an equal share of the time that is left."""
        done: dict[str, Row] = {}
        hurried = []

        def rows() -> Iterator[tuple[str, Row]]:
            for label, measure in cases.items():
                if (left := WORLD.bcast(self._until - time.time())) < 0:
                    return
                self._row_until = time.time() + left / (len(cases) - len(done))
                done[label] = measure()
                if self._rounds < ROUNDS:
                    hurried.append(f"{label} had {self._rounds}")
                yield label, done[label]

        report(title, rows(), [ratio], unit)
        say("")
        if hurried:
            say(f"There was no time for {ROUNDS} rounds: {'; '.join(hurried)}.")
        if left_out := [label for label in cases if label not in done]:
            self.is_complete = False
            say(f"NOT RUN, for lack of time: {'; '.join(left_out)}.")
        if target:
            missed = "; ".join(it for it, row in done.items() if not target.is_met(it, row))
            verdict = f"MISSED by {missed}" if missed else "undecided" if left_out else "met"
            say(f"Target, {target.wording}: {verdict}. {self._caveat}".rstrip())
        else:
            say(f"This table has no target. {self._caveat}".rstrip())


@contextmanager
def started(description: str | None, tables: Collection[str] = ()) -> Iterator[tuple[Bench, str]]:
    """Reads the command line, and starts the libraries. Also gives the choice among `tables`."""
    parser = argparse.ArgumentParser(description=description)
    if tables:
        parser.add_argument("table", choices=tables)
    parser.add_argument("--until", type=float, default=float("inf"), help="as time.time() counts")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--ordered", action="store_true")
    options = parser.parse_args(namespace=argparse.Namespace(table=""))
    bench = Bench(options.cpu, options.until)
    if not options.ordered:
        # Time our calls as in a program without torch's process group. Only one library is ever
        # busy here, so they need not keep order with it.
        adapter.has_process_group = lambda: False
    if WORLD.size == 1:
        bf.init()
        yield bench, options.table
    else:
        with all_libraries("gloo" if options.cpu else "nccl"):
            # torch needs all ranks in its first NCCL call.
            dist.all_reduce(torch.zeros(1, device=bench.device))
            bench.wait()
            yield bench, options.table
    if not bench.is_complete:
        sys.exit(INCOMPLETE)
