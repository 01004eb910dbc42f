"""`averaged`, `consensus_distance` and `broadcast_optimizer_state`."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn

import bluefog.torch as bf
from training.probes import Probe, mixed_once, warmed_up


def filled(value):
    """Every kind of tensor that a model holds, all with one value."""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def values(state):
    return {value for tensor in state.values() for value in tensor.flatten().tolist()}


@pytest.mark.ranks(1, 2, 3, 5)
def test_averaged_holds_the_mean_and_then_the_own_model():
    model = filled(2 * bf.rank())
    places = [tensor.data_ptr() for tensor in model.state_dict().values()]
    with bf.averaged(model):
        saved = model.state_dict()
        assert bf.consensus_distance(model) == pytest.approx(0, abs=1e-12)
    assert sorted(values(saved)) == pytest.approx([bf.size() - 1])
    assert values(model.state_dict()) == {2 * bf.rank()}
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == places


@pytest.mark.ranks(2)
def test_averaged_undoes_a_block_that_writes_and_raises():
    models = [filled(bf.rank()), filled(bf.rank())]
    with contextlib.suppress(ZeroDivisionError), bf.averaged(models):
        assert models[1][0].bias.tolist() == [0.5, 0.5]
        models[1](torch.ones(3, 2))
        raise ZeroDivisionError
    assert values(models[1].state_dict()) == {bf.rank()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_training_goes_on_after_averaged(mode):
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))
    with getattr(torch, mode)(), bf.averaged(model):
        assert (model.x * model()).tolist() == [0.5, 0.5]
        assert bf.consensus_distance(model) == 0
    model.x.detach().mul_(2)
    (model.x * model()).sum().backward()
    optimizer.step()
    assert model.x.tolist() == [1, 1]


@pytest.mark.ranks(1, 2, 3, 5)
def test_consensus_distance():
    """Twelve distinct parameters count, each with the variance of the ranks' numbers."""
    expected = math.sqrt(12 * (bf.size() ** 2 - 1) / 12)
    assert bf.consensus_distance(filled(bf.rank())) == pytest.approx(expected)
    assert bf.consensus_distance([filled(bf.rank()).bfloat16()]) == pytest.approx(expected)
    equal = [torch.empty(0), torch.tensor([-math.inf, torch.finfo().min, 0.1])]
    assert bf.consensus_distance(nn.ParameterList(equal)) == 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "helper",
    [
        lambda model: bf.averaged(model).__enter__(),
        lambda model: bf.consensus_distance(model),
        lambda model: bf.broadcast_optimizer_state(torch.optim.SGD(model.parameters()), 0),
    ],
    ids=["averaged", "consensus_distance", "broadcast_optimizer_state"],
)
def test_helpers_refuse_different_models(helper):
    with pytest.raises(bf.MismatchError, match=r"shape \[1, 2\], but on rank 2 .* \[1, 3\]"):
        helper(nn.Linear(3 if bf.rank() == 2 else 2, 1))
    assert bf.allreduce(torch.ones(1)) == 1


@pytest.mark.ranks(2)
def test_bad_argument_on_one_rank_raises_on_all():
    model = Probe()
    optimizer = model.wrapped()
    for call, good, bad, error, message in [
        (bf.consensus_distance, [model], [None], TypeError, "model must be"),
        (bf.broadcast_optimizer_state, [optimizer, 0], [model, 0], TypeError, "Optimizer, not"),
        (bf.broadcast_optimizer_state, [optimizer, 0], [optimizer, 2], ValueError, "out of range"),
    ]:
        with pytest.raises(error if bf.rank() else bf.MismatchError, match=message):
            call(*(bad if bf.rank() else good))
    assert mixed_once(model, optimizer) == [0.5, 0.5]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("kind", ["Adam", "LBFGS"])
@pytest.mark.parametrize("stepped", ["root", "others"])
def test_broadcast_optimizer_state(is_wrapped, kind, stepped):
    model, root = Probe(), bf.size() - 1
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1 + bf.rank())
    optimizer.param_groups[0]["notes"] = (None, bf.rank())
    if (bf.rank() == root) == (stepped == "root"):
        optimizer.step(lambda: (loss := model().square()).backward() or loss)
    expected = bf.broadcast_object(copy.deepcopy(optimizer.state_dict()), root)
    before = model.x.tolist()
    bf.broadcast_optimizer_state(
        bf.GossipOptimizer(optimizer, model, broadcast=False) if is_wrapped else optimizer, root
    )
    assert repr(optimizer.state_dict()["state"]) == repr(expected["state"])
    assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
    assert model.x.tolist() == before
