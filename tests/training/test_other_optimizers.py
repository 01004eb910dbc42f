"""Optimizers that keep weights of their own, or step by other methods than `step`."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog.torch.algorithms import ALGORITHMS, DiLoCo, NoLoCo
from training.fixture import everyones


class OneParameter(optim.Optimizer):
    def __init__(self, x):
        super().__init__([x], {"lr": 0.05})
        self.x = x


class MasterInState(OneParameter):
    def master(self):
        return self.state[self.x].setdefault("shadow", self.x.detach().double())

    @torch.no_grad()
    def step(self, closure=None):
        self.x.copy_(self.master().sub_(self.x.grad, alpha=0.05))


class MasterInAList(MasterInState):
    def __init__(self, x):
        super().__init__(x)
        self.precise = [x.detach().double()]

    def master(self):
        return self.precise[0]


class MastersByGroup(MasterInState):
    def __init__(self, x):
        super().__init__(x)
        self.add_param_group({"params": [torch.zeros(1), torch.zeros(1)]})
        self.precise = [[p.detach().double() for p in it["params"]] for it in self.param_groups]

    def master(self):
        return self.precise[0][0]


class MastersInAnotherOptimizer(MastersByGroup):
    def __init__(self, x):
        super().__init__(x)
        self.base = optim.SGD([master for group in vars(self).pop("precise") for master in group])

    def master(self):
        return self.base.param_groups[0]["params"][0]


class FlatMaster(MasterInState):
    def __init__(self, x):
        super().__init__(x)
        self.flat = x.detach().double().flatten()

    def master(self):
        return self.flat.view(self.x.shape)


class DualAveraging(OneParameter):
    """Its state holds the weights, but does not look like them."""

    @torch.no_grad()
    def step(self, closure=None):
        self.state[self.x]["total"] = self.state[self.x].get("total", 0) + self.x.grad
        self.x.copy_(-0.05 * self.state[self.x]["total"])


class ScheduleFree(OneParameter):
    """It trains between z and the mean of all z, and `eval` moves to that mean."""

    @torch.no_grad()
    def step(self, closure=None):
        state = self.state[self.x]
        z, state["count"] = state.setdefault("z", self.x.clone()), state.get("count", 0) + 1
        mean = self.x.lerp(z, -1 / 9)
        z.sub_(self.x.grad, alpha=0.05)
        self.x.copy_(mean.lerp(z, 1 / min(state["count"], 20)).lerp(z, 0.1))

    @torch.no_grad()
    def eval(self):
        self.x.lerp_(self.state[self.x]["z"], -1 / 9)


class Sharp(OneParameter):
    def __init__(self, x):
        super().__init__(x)
        self.base = optim.SGD([x], 0.05)

    @torch.no_grad()
    def climb(self):
        self.state[self.x]["start"] = self.x.clone()
        self.x.add_(self.x.grad, alpha=0.01)
        self.zero_grad(set_to_none=False)

    @torch.no_grad()
    def descend(self):
        self.x.copy_(self.state[self.x]["start"])
        self.base.step()
        self.zero_grad(set_to_none=False)

    def step(self, closure):
        self.climb()
        closure()
        self.descend()

    @torch.no_grad()
    def random_step(self):
        self.x.normal_()

    def largest_gradient(self):
        return self.x.grad.max().item()


def wrapped(kind, wrap=bf.GossipOptimizer, **options):
    model = nn.ParameterList([torch.full((1, 2), 0.5 * bf.rank())])
    return model[0], wrap(kind(model[0]), model, **options)


def backward(x):
    """The ranks want 1 and 3, and together 2."""
    ((x - 1 - 2 * bf.rank()).square().sum() / 2).backward()


def assert_ends_at_the_optimum(x, optimizer, steps=200):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(x)
        optimizer.step()
    getattr(optimizer, "eval", int)()
    np.testing.assert_allclose(everyones(x), 2, atol=0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [
        # Where the state is, which only the wrapper has to find out.
        (MasterInState, "drift_corrected"),
        (MasterInAList, "drift_corrected"),
        (MastersByGroup, "drift_corrected"),
        (MastersInAnotherOptimizer, "drift_corrected"),
        # What the state is, which also matters to the order of the step and the exchange.
        *(
            pytest.param(kind, algorithm, marks=pytest.mark.thorough)
            for kind in (FlatMaster, DualAveraging, ScheduleFree)
            for algorithm in ("drift_corrected", "adapt_then_combine", "adapt_with_combine")
        ),
    ],
)
def test_state_that_holds_the_weights_is_mixed(kind, algorithm):
    options = {} if algorithm == "drift_corrected" else {"drift_correction": False}
    assert_ends_at_the_optimum(*wrapped(kind, algorithm=algorithm, **options))


@pytest.mark.thorough
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*give a radius")
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_master_copy_follows_every_algorithm(name):
    outer = {"diloco": DiLoCo(2, outer_momentum=0.5), "noloco": NoLoCo(2)}
    x, optimizer = wrapped(MasterInState, algorithm=outer.get(name, name), drift_correction=False)
    optimizer.force_barrier = True
    assert_ends_at_the_optimum(x, optimizer, 400 if name == "quasi_global_momentum" else 200)
    np.testing.assert_allclose(optimizer.master(), x.detach(), atol=1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [MasterInState, ScheduleFree])
def test_bluefogs_wrappers_mix_copies_of_the_weights(kind):
    assert_ends_at_the_optimum(*wrapped(kind, bf.DistributedAdaptThenCombineOptimizer))


@pytest.mark.ranks(2)
def test_state_may_appear_in_different_steps():
    x, optimizer = wrapped(ScheduleFree)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(x.sum() * (torch.inf if bf.rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_ends_at_the_optimum(x, optimizer)


@pytest.mark.ranks(2)
def test_a_master_copy_that_is_made_early_starts_as_rank_0s():
    assert not wrapped(MasterInAList)[1].master().any()


@pytest.mark.ranks(2)
def test_windows_refuse_a_schedule_free_optimizer():
    x, optimizer = wrapped(ScheduleFree, bf.DistributedPullGetOptimizer)
    backward(x)
    with pytest.raises(ValueError, match=r"ScheduleFree\.eval\(\) builds the weights from state"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["drift_corrected", "adapt_with_combine"])
def test_two_steps_around_a_closure(algorithm):
    x, optimizer = wrapped(Sharp, algorithm=algorithm)
    for _ in range(200):
        backward(x)
        optimizer.step(lambda: backward(x))
        assert not x.grad.any()
    np.testing.assert_allclose(everyones(x), 2, atol=0.01)


@pytest.mark.ranks(2)
def test_another_method_that_steps_is_refused_and_undone():
    x, optimizer = wrapped(Sharp)
    backward(x)
    assert optimizer.largest_gradient() == -1 - 2 * bf.rank()
    with pytest.raises(RuntimeError, match=r"climb\(\) takes a step .*step\(closure\)"):
        optimizer.climb()
    with pytest.raises(RuntimeError, match=r"random_step\(\) takes a step"):
        optimizer.random_step()
    assert not x.any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["gradient_allreduce", "inner_wrapped"])
def test_the_ways_that_the_refusal_names(way):
    if way == "gradient_allreduce":
        x, optimizer = wrapped(Sharp, algorithm=way)
    else:
        model = nn.ParameterList([torch.zeros(2)])
        x, optimizer = model[0], Sharp(model[0])
        optimizer.base = bf.GossipOptimizer(optimizer.base, model)
    for _ in range(200):
        for method in optimizer.climb, optimizer.descend:
            backward(x)
            method()
    np.testing.assert_allclose(everyones(x), 2, atol=0.01)
