"""The algorithms under what real training brings, and their papers leave out."""

from functools import partial

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog.torch.algorithms import DiLoCo, NoLoCo, StochasticGradientPush
from training.fixture import SHORTCUTS, Problem, everyones


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["exact_diffusion", "quasi_global_momentum"])
def test_a_warm_up_does_not_magnify_the_first_disagreement(algorithm):
    problem = Problem(algorithm, None, start=bf.rank())
    scheduler = torch.optim.lr_scheduler.LinearLR(problem.optimizer, 1e-6, total_iters=30)
    for _ in range(40):
        assert np.abs(problem.run(1) - 1).max() < 1.5
        scheduler.step()


@pytest.mark.ranks(1)
def test_quasi_global_momentum_takes_in_steps_that_bfloat16_rounds_away():
    options = {"inner": torch.optim.Adam, "lr": 0.01, "start": 1, "dtype": torch.bfloat16}
    assert Problem("quasi_global_momentum", None, **options).run(100) < 0.75


@pytest.mark.ranks(2)
def test_gradient_tracking_leaves_alone_what_no_rank_uses():
    problem = Problem("gradient_tracking", None, start=1, inner=torch.optim.AdamW)
    for _ in range(3):
        problem.optimizer.step()
    assert problem.x == 1


@pytest.mark.ranks(2, 4, thorough=(8,))
@pytest.mark.filterwarnings("ignore:.*give a radius")
def test_clipping_does_not_split_honest_ranks_into_camps():
    camp = 10.0 * (bf.rank() >= bf.size() / 2)
    problem = Problem("clipped_gossip", None, start=camp)
    for _ in range(200):
        problem.x.grad = problem.x.detach() - camp
        problem.optimizer.step()
    np.testing.assert_allclose(problem.run(), 5, atol=0.3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [DiLoCo, NoLoCo])
def test_inner_steps_are_steps_however_many_backward_runs_each_has(kind):
    problem = Problem(kind(inner_steps=3), None)
    for step in range(1, 7):
        for _ in range(1 + bf.rank()):
            problem.x.backward()
        problem.optimizer.step()
        assert problem.optimizer.state_dict()["gossip"]["round"] == step // 3


@pytest.mark.ranks(8)
@pytest.mark.parametrize(("saved", "loaded"), [(0, 0), (1, 1), (1, 0)])
def test_push_weights_sum_to_the_ranks_after_all_have_loaded_those_of_one(saved, loaded):
    new = partial(Problem, topology=SHORTCUTS)
    state = new(StochasticGradientPush(saved)).advance(20).optimizer.state_dict()
    problem = new(StochasticGradientPush(loaded))
    problem.optimizer.load_state_dict(bf.broadcast_object(state, 1))
    state = problem.advance(3).optimizer.state_dict()["gossip"]
    held = torch.tensor(state["w"] + sum(state["arrived"].values()))
    assert everyones(held).sum() == pytest.approx(8)


@pytest.mark.ranks(4)
def test_another_ranks_correction_is_dropped_before_it_is_used():
    problem = Problem("exact_diffusion", None).advance(17)
    problem.optimizer.load_state_dict(bf.broadcast_object(problem.optimizer.state_dict(), 0))
    assert everyones(problem.advance().kept("correction")).sum() == pytest.approx(0)
