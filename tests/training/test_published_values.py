"""Each algorithm gives the values that float64 runs of its published equations give."""

import math
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

import bluefog.torch as bf
from bluefog import topology
from bluefog.torch.algorithms import (
    ClippedGossip,
    DiLoCo,
    NoLoCo,
    PeriodicGlobalAveraging,
    StochasticGradientPush,
)
from bluefog.torch.compression import TopK
from training.fixture import OPTIMUM, RING, SHORTCUTS, Problem, everyones

pytestmark = pytest.mark.ranks(8)

A, B = 1 + np.arange(8) / 8, np.arange(8.0)
#: The published limits are those of 3,000 steps. All runs have settled long before.
LONG = 500
ALONE = nx.empty_graph(8)
OWN_ALGORITHM = Path(__file__).parents[2] / "examples" / "own_algorithm.py"


def near(value, within=1e-9):
    return approx(value, rel=0, abs=within)


def allreduce_sgd(steps):
    return OPTIMUM * (1 - (1 - 0.05 * A.mean()) ** steps)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "limit"),
    [("adapt_then_combine", 3.7638742808), ("adapt_with_combine", 3.5638891543)],
)
def test_decentralized_sgd(algorithm, limit):
    problem = Problem(algorithm)
    before, gradients = problem.run(5), everyones(problem.gradient())
    assert problem.run(1).mean() == near(before.mean() - 0.05 * gradients.mean())
    assert problem.run(LONG)[0] == near(limit)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"topology": topology.complete(8)},
        lambda: {"algorithm": PeriodicGlobalAveraging(period=1)},
    ],
)
def test_the_exact_mean_gives_allreduce_sgd(options):
    assert Problem(**options()).run(10) == near([allreduce_sgd(10)] * 8)


@pytest.mark.thorough
def test_exact_diffusion():
    problem = Problem("exact_diffusion")
    assert problem.run(10)[0] == near(2.0849854695)
    assert problem.error(2 * LONG) < 1e-10
    problem.optimizer.param_groups[0]["lr"] /= 10
    assert problem.error(5) < 1e-10


@pytest.mark.thorough
def test_exact_diffusion_does_not_drift_in_float32():
    """Weights of a third do not sum to 1 there, which would add up in the corrections."""
    problem = Problem("exact_diffusion", dtype=torch.float32)
    assert problem.error(3000) < 2e-5


def test_gradient_tracking():
    problem = Problem("gradient_tracking")
    w, x, y, earlier = RING.matrix(), np.zeros(8), 0, 0
    for _ in range(10):
        assert everyones(problem.advance().kept("correction")).mean() == near(0, 1e-14)
        y, earlier = w @ (y + A * (x - B) - earlier), A * (x - B)
        x = w @ (x - 0.05 * y)
    assert problem.run() == near(x)
    by_default, dense = (
        Problem("gradient_tracking", it) for it in (None, topology.symmetric_exponential(8))
    )
    assert by_default.run(3).tolist() == dense.run(3).tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "schedule", [RING, topology.one_peer_exponential(8), topology.one_peer_hypercube(8)]
)
def test_gradient_tracking_finds_the_optimum(schedule):
    assert Problem("gradient_tracking", schedule).error(LONG + 100) < 1e-12


@pytest.mark.thorough
@pytest.mark.parametrize("delay", [0, 2])
def test_gradient_push_finds_the_mean(delay):
    problem = Problem(StochasticGradientPush(delay), SHORTCUTS, start=bf.rank(), lr=0)
    for _ in range(5):
        state = problem.advance().optimizer.state_dict()["gossip"]
        assert sum(bf.allgather_object(state["w"] + sum(state["arrived"].values()))) == near(8)
    assert problem.run((1 + 2 * delay) * 200) == near([3.5] * 8)
    if (delay, bf.rank()) == (0, 0):
        w = problem.optimizer.state_dict()["gossip"]["w"]
        assert w * problem.x.item() == near(2.9473684211)


@pytest.mark.thorough
def test_gradient_push():
    assert Problem("stochastic_gradient_push", SHORTCUTS).error(LONG) == near(0.530242, 1e-6)
    base_2 = topology.base_k(8)
    assert Problem("stochastic_gradient_push", base_2).run(20) == near(
        Problem(topology=base_2).run(20)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_quasi_global_momentum(momentum):
    problem = Problem("quasi_global_momentum", inner=partial(torch.optim.SGD, momentum=momentum))
    assert problem.run(10)[0] == near(2.5818119939)
    assert problem.error(LONG) == near(0.609542, 1e-6)
    assert problem.optimizer.param_groups[0]["momentum"] == momentum
    m = problem.kept("momentum").clone()
    problem.optimizer.param_groups[0]["lr"] = 0
    assert problem.advance().kept("momentum") == m


@pytest.mark.thorough
def test_local_momentum_has_a_larger_error():
    problem = Problem(inner=partial(torch.optim.SGD, momentum=0.9))
    assert problem.error(LONG) == near(2.304267, 1e-6)


@pytest.mark.thorough
def test_periodic_global_averaging():
    assert Problem(PeriodicGlobalAveraging(4)).run(LONG) == near([3.9332170427] * 8)


def test_local_sgd_is_a_case_of_two_algorithms():
    x = 0
    for _ in range(3):
        x = np.mean(B + (x - B) * (1 - 0.05 * A) ** 4)
    assert Problem(PeriodicGlobalAveraging(4), ALONE).run(12) == near([x] * 8)
    assert Problem(DiLoCo(4, outer_lr=1, outer_momentum=0), None).run(12) == near([x] * 8)


def test_diloco():
    assert Problem(DiLoCo(inner_steps=4), None).run(12) == near([4.0555108591] * 8)


def test_diloco_unites_ranks_that_start_apart():
    assert len(set(Problem(DiLoCo(inner_steps=4), None, start=bf.rank()).run(4))) == 1


def test_the_slowmo_of_the_examples():
    definitions, _ = OWN_ALGORITHM.read_text().split("bf.init()")
    exec(definitions, names := {})
    assert Problem(names["SlowMo"]()).run(12) == near([3.3278967517] * 8)


def test_noloco():
    z = Problem(NoLoCo(inner_steps=4), topology.one_peer_hypercube(8)).run(12)
    assert z[[0, 7]] == near([1.30841426, 3.66903775], 1e-8)
    idle = Problem(NoLoCo(inner_steps=1), None, start=bf.rank(), lr=0)
    assert idle.run(200) == near([3.5] * 8, 1e-12)


def test_accum_adam():
    x = Problem("adapt_with_combine", inner=bf.AccumAdam, drift_correction=False).run(10)
    assert x[[0, 7]] == near([0.22671565, 0.34308460], 1e-8)


def test_clipped_gossip_without_attackers():
    assert Problem(ClippedGossip(math.inf)).run(10) == near(Problem().run(10))
    assert Problem(ClippedGossip(0.5), start=bf.rank(), lr=0).run(200) == near([3.5] * 8)


@pytest.mark.parametrize("poison", [1e3, -1e30, 1e300, math.inf, math.nan])
def test_an_attacker_moves_a_rank_by_at_most_the_radius_times_its_weight(poison):
    problem = Problem(ClippedGossip(0.5), start=poison if bf.rank() == 7 else 1.0, lr=0)
    problem.optimizer.step()
    pull = math.copysign(0.5 / 3, poison) if abs(poison) < 1e100 else 0
    # Whether the square of 1e300 overflows on the way is up to torch.
    allowed = [pull, 0.5 / 3] if poison == 1e300 else [pull]
    assert any(problem.run()[:7] == near([1 + p, *[1] * 5, 1 + p]) for p in allowed)


@pytest.mark.thorough
@pytest.mark.parametrize("poison", [-1e30, math.nan])
def test_the_default_radius_lets_honest_ranks_learn(poison):
    problem = Problem("clipped_gossip", None)
    for _ in range(200):
        if bf.rank() == 7:
            problem.x.detach().fill_(poison)
        problem.advance()
    # The honest ranks' optimum is 3.36, and each alone would end between 0 and 6.
    assert problem.run()[:7] == near([3.36] * 7, 1.5)


def test_choco_without_compression_is_adapt_then_combine():
    assert Problem(compression=TopK(1, step_size=1)).run(20) == near(Problem().run(20), 1e-12)
