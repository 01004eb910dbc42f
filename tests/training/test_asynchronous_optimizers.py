"""The optimizers on windows, when the ranks do not keep in step."""

import copy
import json

import pytest
import torch

import bluefog.torch as bf
from bluefog.common.util import env
from bluefog.topology import one_peer_exponential, ring

WRAPPERS = [
    bf.DistributedWinPutOptimizer,
    bf.DistributedPullGetOptimizer,
    bf.DistributedPushSumOptimizer,
]
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def one_weight(value):
    model = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.constant_(model.weight, value)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.ranks(3, transports=("auto", "mpi"))
@each_wrapper
def test_a_rank_trains_on_while_the_others_take_no_step(wrapper):
    model, inner = one_weight(bf.rank())
    optimizer = wrapper(inner, model)
    bf.broadcast_parameters(model.state_dict(), root_rank=2)
    bf.barrier()
    for _ in range(2000 if bf.rank() == 0 else 0):
        optimizer.zero_grad()
        (model.weight - 2).square().sum().backward()
        optimizer.step()
    bf.barrier()
    # Nothing from before the broadcast is mixed in, and a tiny p does no harm.
    for _ in range(3):
        optimizer.step()
    assert model.weight.item() == pytest.approx(2, abs=1e-9)


@pytest.mark.ranks(2, 5)
@each_wrapper
def test_ranks_at_their_own_pace_agree_in_the_end(wrapper):
    model, inner = one_weight(bf.rank())
    optimizer = wrapper(inner, model)
    for _ in range(60):
        for _ in range(1 + bf.rank()):
            optimizer.step()
        bf.barrier()
    assert bf.consensus_distance(model) < 1e-6
    if wrapper is bf.DistributedPushSumOptimizer:
        assert model.weight.item() == pytest.approx((bf.size() - 1) / 2, abs=1e-6)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", ["put", "get", "push", "push-list", "push-own"])
def test_assigned_weights_choose_the_edges(case):
    me = bf.rank()
    left, right, other = (me - 1) % 3, (me + 1) % 3, (me + 1) % 3
    wrapper, attributes, expected = {
        "put": (0, {"dst_weights": {right: 0.5}}, (2 * me + 0.5 * left) / 3),
        "get": (1, {"src_weights": {left: 2}}, (2 * me + 2 * left) / 3),
        "push": (2, {"dst_weights": {right: 0.25}}, 0.75 * me + 0.25 * left),
        "push-list": (2, {"dst_weights": [right]}, (me + left) / 2),
        "push-own": (2, {"self_weight": 0.8}, 0.8 * me + 0.1 * (left + other)),
    }[case]
    model, inner = one_weight(me)
    optimizer = WRAPPERS[wrapper](inner, model)
    for name, value in (attributes | {"force_barrier": True}).items():
        setattr(optimizer, name, value)
    optimizer.step()
    assert model.weight.item() == pytest.approx(expected)


@pytest.mark.ranks(2)
def test_windows_have_the_prefix_and_can_be_freed():
    model, inner = one_weight(0)
    optimizer = bf.DistributedWinPutOptimizer(inner, model, window_prefix="mine")
    [name] = bf.get_current_created_window_names()
    assert name.startswith("mine")
    with pytest.raises(ValueError, match="belongs to an optimizer"):
        bf.win_update(name)
    optimizer.unregister_window()
    assert bf.get_current_created_window_names() == []


@pytest.mark.ranks(5)
def test_the_topology_argument_must_be_static():
    model, inner = one_weight(bf.rank())
    with pytest.raises(ValueError, match="needs a static graph"):
        bf.GossipOptimizer(inner, model, algorithm="win_put", topology=one_peer_exponential(5))
    optimizer = bf.GossipOptimizer(inner, model, algorithm="win_put", topology=ring(5))
    optimizer.force_barrier = True
    optimizer.step()
    assert model.weight.item() == pytest.approx(ring(5).matrix()[bf.rank()] @ range(5))


@pytest.mark.ranks(2)
def test_bad_input():
    model = torch.nn.Linear(1, 1 + bf.rank())
    with pytest.raises(bf.MismatchError, match="win_create"):
        bf.DistributedPushSumOptimizer(torch.optim.SGD(model.parameters()), model)
    model, inner = one_weight(3)
    optimizer = bf.DistributedPushSumOptimizer(inner, model)
    optimizer.dst_weights = {1 - bf.rank(): 1.5}
    with pytest.raises(ValueError, match=r"shares of 0 or more, but keeps -0\.5"):
        optimizer.step()
    assert model.weight.item() == 3


@pytest.mark.ranks(1)
def test_passes_are_in_the_timeline_while_it_is_turned_on(tmp_path):
    bf.shutdown()
    with env(BLUEFOG_TIMELINE=tmp_path / "t"):
        bf.init()
    model, inner = one_weight(0)
    optimizer = bf.GossipOptimizer(inner, model)
    for switch in (optimizer.turn_on_timeline, optimizer.turn_off_timeline):
        switch()
        for module in (copy.deepcopy(model), model):
            module(torch.ones(1).double()).backward()
        optimizer.step()
    bf.barrier()
    events = json.loads((tmp_path / "t0.json").read_text())
    passes = [(e["ph"], e["name"]) for e in events if e["name"] in ("FORWARD", "GRADIENT COMPT.")]
    assert passes == [(phase, name) for name in ("FORWARD", "GRADIENT COMPT.") for phase in "be"]
