"""Measures the time that DDP and gossip add to a training step on a GPU."""

import copy
from collections.abc import Callable
from functools import partial

import bluefog.torch as bf
from gpu_models import TASKS, Task
from gpu_rank import Bench, Row, Target, started
from timing import WORLD, Action
from trainers import Trainer, Wrapper, alone, ddp, ours

#: The fewest steps in a turn, over which the host may run ahead of the device.
STEPS = 5
GOSSIP: dict[str, Wrapper] = {
    "the default": ours,
    "adapt_then_combine": partial(ours, algorithm="adapt_then_combine"),
}
TARGET = Target(
    "at most half of what DDP adds", lambda _, row: row["gossip adds"] <= row["DDP adds"] / 2
)


class Trainers:
    """Copies of one model, each under a wrapper. The first is "alone"."""

    def __init__(self, bench: Bench, task: Task, step_of: Callable[[Trainer], Action]) -> None:
        self._bench, self._task, self._step_of = bench, task, step_of
        self._trainers: dict[str, Trainer] = {}
        self._steps: dict[str, Action] = {}
        self._distance_alone = self._start("alone", alone)

    def _start(self, name: str, wrap: Wrapper) -> float:
        """Returns how far apart the ranks are after a few steps."""
        trainer = wrap(copy.deepcopy(self._task.model), self._task.make_optimizer)
        self._trainers[name], self._steps[name] = trainer, self._step_of(trainer)
        for _ in range(3):
            self._steps[name]()
        self._finish()
        distance = bf.consensus_distance(trainer.model)
        self._finish()
        return distance

    def _finish(self) -> None:
        for trainer in self._trainers.values():
            if isinstance(trainer.optimizer, bf.GossipOptimizer):
                trainer.optimizer.synchronize()
        self._bench.wait()

    def add(self, name: str, wrap: Wrapper) -> None:
        """Replaces any of that name. The wrapper must keep the ranks together."""
        closeness = self._start(name, wrap) / self._distance_alone
        assert closeness < 0.8, f"{name} leaves the ranks {closeness:.0%} as far apart"

    def milliseconds(self) -> Row:
        """The step alone, and what each wrapper adds to it."""
        times = self._bench.seconds(self._steps, self._finish, STEPS)
        base = times.pop("alone")
        return {"alone": 1e3 * base} | {f"{it} adds": 1e3 * (times[it] - base) for it in times}


def measure(trainers: Trainers, wrap: Wrapper) -> Row:
    trainers.add("gossip", wrap)
    return trainers.milliseconds()


if __name__ == "__main__":
    with started(__doc__, TASKS) as (bench, model):
        task = TASKS[model](bench.device)
        trainers = Trainers(bench, task, lambda trainer: partial(trainer.step, task.loss))
        trainers.add("DDP", ddp)
        cases = {name: partial(measure, trainers, wrap) for name, wrap in GOSSIP.items()}
        count = sum(parameter.numel() for parameter in task.model.parameters())
        title = f"A step of {model} ({count / 1e6:.1f}M parameters) at {WORLD.size} ranks"
        bench.table(title, "milliseconds", cases, ("gossip adds", "DDP adds"), TARGET)
