"""Runs each simulated rank in a thread. Only one runs at a time, so no result depends on timing."""

import os
import random
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bluefog import _native, _threads, _turns
from bluefog._default_group import simulated
from bluefog._group import Group
from bluefog._process.settings import read_settings
from bluefog.torch._step import arrivals

#: The simulated seconds that any call takes, so that time passes in a loop that polls.
_CALL = 1e-5
#: How many calls a killed rank may try before it counts as never ending.
_LAST_CALLS = 100


class _Killed(BaseException):
    """Unwinds the program of a rank that has died, or whose simulation is being stopped."""


def _generators() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def _seeded_generators(seed: int, rank: int) -> tuple[Any, ...]:
    seeds = np.random.SeedSequence([seed, rank]).generate_state(3).tolist()
    of_numpy, of_torch = np.random.RandomState(seeds[1]), torch.Generator().manual_seed(seeds[2])
    return random.Random(seeds[0]).getstate(), of_numpy.get_state(), of_torch.get_state()


class Rank:
    """A `Player`. `play` runs on the caller's thread, and the other methods on the rank's."""

    def __init__(
        self,
        group: Group,
        program: Callable[[], Any],
        seed: int,
        step_time: Callable[[int, int], float],
        clock: Callable[[], float],
    ) -> None:
        self.group, self._program, self._step_time = group, program, step_time
        self._clock = clock
        self._generators, self._steps = _seeded_generators(seed, group.rank), 0
        self._last_calls = 0
        self._thread = threading.Thread(target=self._run, name=f"rank {group.rank}", daemon=True)
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Event()
        self._has_paused.set()
        self._is_stalled = self.is_killed = self.has_ended = False
        #: How long the last pause is to be.
        self.seconds = 0.0
        self.result: Any = None
        self.error: BaseException | None = None

    def play(self, is_stalled: bool, is_killed: bool) -> None:
        """Run the program until it pauses or ends."""
        # After Ctrl-C, its last turn may not be over.
        self._has_paused.wait()
        self.has_ended |= is_killed and self._thread.ident is None
        self._is_stalled, self.is_killed = is_stalled, is_killed
        if self.has_ended:
            return
        _set_generators(self._generators)
        if self._thread.ident is None:
            self._thread.start()
        self._has_paused.clear()
        self._may_run.release()
        self._has_paused.wait()
        self._generators = _generators()

    def _run(self) -> None:
        self._may_run.acquire()
        try:
            simulated.set(self.group)
            _turns.player.set(self)
            _threads.act_as_main()
            result = self._program()
            arrivals.settle_simulated()
            self.result = result
        except SystemExit as exit:
            self.error = exit if exit.code else None
        except BaseException as error:
            self.error = None if self.is_killed else error
        finally:
            self.has_ended = True
            self._has_paused.set()

    def pause(self, seconds: float) -> bool:
        if not self.is_killed:
            self.seconds = max(seconds, _CALL)
            self._has_paused.set()
            self._may_run.acquire()
        if self.is_killed:
            self._last_calls += 1
            if self._last_calls > _LAST_CALLS:
                # The program catches even `_Killed` and tries again, so its thread stops here.
                self.has_ended = True
                self._has_paused.set()
                threading.Event().wait()
            raise _Killed
        return self._is_stalled

    def now(self) -> float:
        return self._clock()

    def begin_step(self) -> None:
        self._steps += 1
        self.pause(self._step_time(self.group.rank, self._steps - 1))


def run_ranks(
    job: _native.Simulation,
    program: Callable[[], Any],
    seed: int,
    step_time: Callable[[int, int], float],
) -> list[Rank]:
    """Run them all to their ends. The caller's generators are left as they were."""
    settings = read_settings(os.environ)
    # Whether an exchange starts early must not depend on this machine's cores.
    settings = replace(settings, overlap="never" if settings.overlap == "never" else "always")
    ranks = [Rank(Group(it), program, seed, step_time, lambda: job.now) for it in job.jobs()]
    for it in ranks:
        it.group.open(settings, None)
    with ExitStack() as undo:
        undo.callback(_set_generators, _generators())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        # Each rank would start a pool of its own, and sums would depend on the pool's size.
        torch.set_num_threads(1)
        undo.callback(_stop, ranks)
        while turn := job.next_turn():
            rank = ranks[turn[0]]
            rank.play(*turn[1:])
            if error := rank.error:
                note = f"This was rank {turn[0]} of a simulation, after {job.now:g} s."
                vars(error).setdefault("__notes__", []).append(note)
                raise error
            if rank.has_ended:
                job.end(turn[0])
            else:
                job.pause(turn[0], rank.seconds)
    return ranks


def _stop(ranks: list[Rank]) -> None:
    for rank in ranks:
        if not rank.has_ended:
            rank.play(is_stalled=False, is_killed=True)
        rank.group.close()
