"""State that must add up over the ranks is mended when they come and go, or swap their states."""

import copy

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog.torch.algorithms import DiLoCo, StochasticGradientPush
from checkpoints.absences import among
from training.fixture import SHORTCUTS, Problem

each_exact_algorithm = pytest.mark.parametrize(
    "algorithm", ["exact_diffusion", "gradient_tracking"]
)
SETTLED = 400


def assert_optimal(problem):
    """For the data of the ranks that are working."""
    ranks = np.array(bf.allgather_object(bf.rank()))
    optimum = np.average(ranks, weights=1 + ranks / 8)
    np.testing.assert_allclose(problem.run(SETTLED), optimum, rtol=0, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.ranks(4)
@each_exact_algorithm
def test_the_optimum_is_that_of_the_ranks_that_work(algorithm):
    problem = Problem(algorithm, None).advance(21)
    if bf.rank() != 3:
        assert_optimal(problem)
    bf.join()
    assert_optimal(problem)


@pytest.mark.thorough
@pytest.mark.ranks(4)
@each_exact_algorithm
@pytest.mark.parametrize("way", ["broadcast", "one_state_dict", "checkpoint_of_others"])
def test_another_ranks_state_does_no_lasting_harm(tmp_path, algorithm, way):
    problem = Problem(algorithm, None).advance(21)
    optimizer = problem.optimizer
    if way == "broadcast":
        bf.broadcast_optimizer_state(optimizer, 1)
    elif way == "one_state_dict":
        optimizer.load_state_dict(bf.broadcast_object(optimizer.state_dict(), 1))
    else:
        among([1, 3], lambda: bf.save_checkpoint(tmp_path, problem.model, optimizer))
        bf.load_checkpoint(tmp_path, problem.model, optimizer)
    assert_optimal(problem)


@pytest.mark.ranks(4)
def test_another_algorithms_state_is_ignored():
    other = Problem("gradient_tracking", None).advance(5)
    problem = Problem("exact_diffusion", None)
    problem.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
    assert "kept" not in problem.optimizer.state_dict()["gossip"]
    assert_optimal(problem)


@pytest.mark.ranks(1)
def test_state_of_another_shape_is_refused():
    state = Problem("exact_diffusion", None, start=[0, 0]).advance().optimizer.state_dict()
    with pytest.raises(ValueError, match=r"'correction' has shape \[2\] for parameter 0, not \[\]"):
        Problem("exact_diffusion", None).optimizer.load_state_dict(state)


@pytest.mark.ranks(4)
def test_learning_rates_that_differ_are_named_and_then_forgotten():
    problem = Problem("exact_diffusion", None, lr=0.05 + 0.01 * bf.rank())
    with pytest.warns(UserWarning, match="the ranks' learning rates differ"):
        problem.advance(21)
    problem.optimizer.param_groups[0]["lr"] = 0.05
    assert_optimal(problem)


@pytest.mark.thorough
@pytest.mark.ranks(4)
@pytest.mark.parametrize("compression", ["int8", "sign", "top_k"])
def test_choco_agrees_again_and_stops_drifting(compression):
    def settle():
        mean = problem.run(17).mean(axis=0)
        np.testing.assert_allclose(problem.run(SETTLED) - mean, 0, atol=1e-6)

    start = torch.randn(20, generator=torch.Generator().manual_seed(bf.rank()))
    problem = Problem(topology=None, start=start, lr=0, compression=compression).advance(3)
    if bf.rank() != 3:
        settle()
    bf.join()
    settle()


@pytest.mark.ranks(3)
def test_diloco_is_one_model_again_after_a_join():
    problem = Problem(DiLoCo(inner_steps=2), None).advance(5 * bf.rank())
    bf.join()
    assert len(set(problem.run())) == 3
    assert len(set(problem.run(2))) == len(set(problem.run(2))) == 1


@pytest.mark.thorough
@pytest.mark.ranks(8)
@pytest.mark.parametrize("delay", [0, 1])
def test_shares_for_a_joined_rank_come_back(delay):
    problem = Problem(StochasticGradientPush(delay), SHORTCUTS, start=bf.rank(), lr=0)
    # The rest stay strongly connected, by the edge from rank 0 to rank 2.
    if bf.rank() != 1:
        np.testing.assert_allclose(problem.run(250), 27 / 7, rtol=0, atol=1e-6)
    bf.join()
    np.testing.assert_allclose(problem.run(250), 3.5, rtol=0, atol=1e-6)
