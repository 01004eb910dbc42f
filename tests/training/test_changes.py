"""`Algorithm.on_change`, the one hook for changes of the members or the parameters."""

import pytest
import torch

import bluefog.torch as bf
from bluefog.torch.algorithms import AdaptThenCombine, Change, PushSum


class Listening(AdaptThenCombine):
    def __init__(self):
        self.heard = []

    def on_change(self, step, change):
        self.heard.append(change)
        if change is not Change.EXCHANGES:
            assert step.group.allgather_object(change) == [change] * 2


def wrapped(algorithm):
    model = torch.nn.Linear(2, 1)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, bf.GossipOptimizer(inner, model, algorithm=algorithm)


@pytest.mark.ranks(2)
def test_each_change_is_reported_once_on_all_ranks(tmp_path):
    model, optimizer = wrapped(algorithm := Listening())
    for steps in (1, 1 + bf.rank()):
        for _ in range(steps):
            optimizer.step()
        bf.join()
    bf.save_checkpoint(tmp_path / "saved", model, optimizer)
    bf.load_checkpoint(tmp_path / "saved", model, optimizer)
    changes = Change.EXCHANGES, Change.MEMBERS, Change.PARAMETERS
    assert algorithm.heard == list(changes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hook", ["after_join", "forget_step", "restart"])
@pytest.mark.parametrize("base", [AdaptThenCombine, PushSum])
def test_a_hook_that_nothing_would_call_is_refused(hook, base):
    algorithm = type("Mine", (base,), {hook: lambda *_: None})()
    with pytest.raises(TypeError, match=rf"Mine\.{hook}; call it from on_change"):
        wrapped(algorithm)
