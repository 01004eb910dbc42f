"""The optimizers on windows, when the ranks do not keep in step."""

import copy
import json

import pytest
import torch

import bluefog.torch as bf
from bluefog.common.util import env
from bluefog.topology import one_peer_exponential, ring, symmetric_exponential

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


@pytest.mark.thorough
@pytest.mark.ranks(3, transports=("auto", "mpi"))
@each_wrapper
def test_a_rank_trains_on_while_the_others_take_no_step(wrapper):
    model, inner = one_weight(bf.rank())
    optimizer = wrapper(inner, model)
    bf.broadcast_parameters(model.state_dict(), root_rank=2)
    bf.barrier()
    # Enough for push-sum's weight p, which shrinks to a third in each step, to underflow.
    steps = 800 if wrapper is bf.DistributedPushSumOptimizer else 100
    for _ in range(steps if bf.rank() == 0 else 0):
        optimizer.zero_grad()
        (model.weight - 2).square().sum().backward()
        optimizer.step()
    bf.barrier()
    # Nothing from before the broadcast is mixed in, and a tiny p does no harm.
    for _ in range(3):
        optimizer.step()
    assert model.weight.item() == pytest.approx(2, abs=1e-9)


@pytest.mark.ranks(2, thorough=(5,))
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


@pytest.mark.ranks(8)
@pytest.mark.parametrize("algorithm", ["win_put", "pull_get", "push_sum"])
def test_by_name_they_mix_after_the_inner_step_and_on_a_dense_graph(algorithm):
    model, inner = one_weight(bf.rank())
    optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm, broadcast=False)
    optimizer.force_barrier = True
    model.weight.grad = torch.full_like(model.weight, bf.rank() ** 2)
    optimizer.step()
    weights = symmetric_exponential(8, base=2).matrix()[bf.rank()]
    assert model.weight.item() == pytest.approx(weights @ [r - 0.1 * r * r for r in range(8)])


@pytest.mark.ranks(4)
def test_an_algorithm_without_a_static_default_gets_windows_on_the_static_graph():
    class Own(bf.algorithms.Algorithm):
        def step(self, step):
            self.sources = step.windows().topology.in_neighbours

    model, inner = one_weight(0)
    optimizer = bf.GossipOptimizer(inner, model, algorithm=(own := Own()))
    optimizer.step()
    assert sorted(own.sources) == sorted(bf.in_neighbor_ranks())


@pytest.mark.ranks(5)
def test_the_topology_argument_must_be_static():
    model, inner = one_weight(bf.rank())
    with pytest.raises(ValueError, match="needs a static graph"):
        bf.GossipOptimizer(inner, model, algorithm="win_put", topology=one_peer_exponential(5))
    assert model.weight.item() == bf.rank()
    options = {"algorithm": "win_put", "topology": ring(5), "broadcast": False}
    optimizer = bf.GossipOptimizer(inner, model, **options)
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
    with pytest.raises(ValueError, match=r"add up to 1, but keeps -0\.5"):
        optimizer.step()
    optimizer.self_weight, optimizer.dst_weights = 0.25, {1 - bf.rank(): 0.25}
    with pytest.raises(ValueError, match=r"add up to 1, but keeps 0\.25"):
        optimizer.step()
    state = optimizer.state_dict()
    state["gossip"]["p"] = [float("nan")]
    with pytest.raises(ValueError, match="must be finite"):
        optimizer.load_state_dict(state)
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


@pytest.mark.thorough
@pytest.mark.ranks(5)
def test_push_sum_weighs_all_ranks_data_alike_on_an_irregular_graph():
    bf.set_topology(bf.StarGraph(5))
    model, inner = one_weight(0)
    optimizer = bf.DistributedPushSumOptimizer(inner, model)
    optimizer.force_barrier = True
    inner.param_groups[0]["lr"] = 0.003
    for _ in range(1000):
        optimizer.zero_grad()
        (model.weight - 5 * (bf.rank() == 0)).square().sum().backward()
        optimizer.step()
    # Weighted by p, the optimum would be 25 / 13.
    assert model.weight.item() == pytest.approx(1, abs=0.03)
    bf.broadcast_optimizer_state(optimizer, root_rank=0)
    assert sum(bf.allgather_object(optimizer.state_dict()["gossip"]["p"][0])) == pytest.approx(5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, 1.0), (torch.float16, 40_000.0)])
def test_push_sum_in_16_bits_keeps_a_value_while_ranks_pause_in_turn(dtype, value):
    model, inner = one_weight(value)
    optimizer = bf.DistributedPushSumOptimizer(inner, model.to(dtype))
    for step in range(240):
        if step // 40 % 3 != bf.rank():
            optimizer.step()
        bf.barrier()
    assert model.weight.item() == value


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", [*WRAPPERS, bf.DistributedGradientAllreduceOptimizer])
def test_the_empty_type_exchanges_nothing(wrapper):
    model, inner = one_weight(bf.rank())
    optimizer = wrapper(inner, model)
    optimizer.communication_type, optimizer.force_barrier = bf.CommunicationType.empty, True
    model.weight.square().sum().backward()
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.8 * bf.rank())


@pytest.mark.ranks(2)
def test_wrapping_again_frees_the_earlier_windows():
    (model, inner), (other, its_inner) = one_weight(0), one_weight(0)
    in_use = [bf.DistributedWinPutOptimizer(its_inner, other)]
    for wrapper in WRAPPERS:
        in_use.append(wrapper(inner, model))
        in_use[-1].step()
    assert len(bf.get_current_created_window_names()) == 2


@pytest.mark.ranks(2)
@each_wrapper
def test_after_unregistering_nothing_old_is_mixed_in(wrapper):
    model, inner = one_weight(100)
    optimizer = wrapper(inner, model)
    optimizer.step()
    optimizer.unregister_window()
    model.weight.data = torch.zeros(1, 1).double()
    optimizer.step()
    assert model.weight.item() == 0


@pytest.mark.ranks(2)
def test_memory_that_neighbours_can_get_is_not_moved_into_shared_memory():
    (model, inner), x, shared = one_weight(1), torch.ones(9), torch.ones(9).share_memory_()
    bf.DistributedPullGetOptimizer(inner, model)
    bf.win_create(x, "x")
    bf.win_create(shared, "shared")
    bf.win_create((y := torch.ones(9)).numpy()[1:], "array")
    for share in (model.share_memory, x[2:].share_memory_, y.share_memory_):
        with pytest.raises(RuntimeError, match="cannot move the memory of window"):
            share()
    shared.share_memory_()
    bf.win_free()
    assert x.share_memory_().is_shared()
