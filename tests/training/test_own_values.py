"""What ranks start from, what stays their own, and what a program writes over the parameters."""

import gc

import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog.torch.algorithms import ALGORITHMS, DiLoCo, NoLoCo
from training.probes import Probe, warmed_up


def is_alike(tensor):
    first, *others = bf.allgather(tensor.detach()[None])
    return all(torch.equal(first, other) for other in others)


def trunk_and_expert():
    torch.manual_seed(bf.rank())
    model = nn.ModuleDict({"trunk": nn.Linear(2, 2), "expert": nn.Linear(2, 1)})
    for module in model.values():
        module.register_buffer("table", torch.rand(3))
    return model


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr)


@pytest.mark.ranks(3)
def test_all_start_from_rank_0s_model_unless_told_not_to():
    model = trunk_and_expert()
    model.trunk.bias.requires_grad_(False)
    bf.GossipOptimizer(sgd(model), model, broadcast=False)
    bf.DistributedNeighborAllreduceOptimizer(sgd(model), model)
    assert not any(map(is_alike, model.state_dict().values()))
    first = bf.broadcast_object(model.state_dict(), 0)
    bf.GossipOptimizer(sgd(model), model)
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_replicas_get_the_same_lazy_and_added_parameters():
    torch.manual_seed(bf.rank())
    model, head = nn.LazyLinear(2), nn.Linear(2, 1)
    optimizer = bf.GossipOptimizer(sgd(model), model, algorithm="gradient_allreduce")
    optimizer.add_param_group({"params": head.parameters()})
    head(model(torch.ones(3))).backward()
    optimizer.step()
    assert all(map(is_alike, [*model.parameters(), *head.parameters()]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["drift_corrected", "gradient_allreduce", "push_sum"])
@pytest.mark.parametrize("way", ["name", "module", "tensors", "ignore_list"])
def test_excluded_tensors_stay_each_ranks_own(algorithm, way):
    model = trunk_and_expert()
    own = model.expert.state_dict(keep_vars=True)
    start = {name: tensor.detach().clone() for name, tensor in own.items()}
    if way == "ignore_list":
        model._ddp_params_and_buffers_to_ignore = [f"expert.{name}" for name in own]
    exclude = {"name": "expert", "module": [model.expert], "tensors": own.values()}.get(way, ())
    optimizer = bf.GossipOptimizer(sgd(model, 1), model, algorithm=algorithm, exclude=exclude)
    assert all(map(is_alike, model.trunk.state_dict().values()))
    (model.expert.bias * (1 + bf.rank())).backward()
    optimizer.step()
    start["bias"] -= 1 + bf.rank()
    torch.testing.assert_close(model.expert.state_dict(), start, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*give a radius")
@pytest.mark.parametrize("way", ["load", "data"])
@pytest.mark.parametrize("name", [*ALGORITHMS, "int8", "sign", "top_k"])
def test_weights_that_all_load_are_kept(name, way):
    model = nn.Linear(70, 1, bias=False)
    nn.init.zeros_(model.weight)
    outer = {"diloco": DiLoCo(4), "noloco": NoLoCo(4)}
    options = {"algorithm": outer.get(name, name)} if name in ALGORITHMS else {"compression": name}
    optimizer = bf.GossipOptimizer(sgd(model), model, **options)
    loaded = torch.linspace(1, 2, 70)[None]
    for step in range(24):
        if step == 6:
            if way == "load":
                model.load_state_dict({"weight": loaded})
            else:
                model.weight.data.copy_(loaded)
            bf.barrier()
        # On windows the second rank waits for a step, so that the first finds its old value.
        if optimizer._stepper.algorithm.overrides("end") and step == 6 and bf.rank():
            bf.barrier()
        optimizer.step()
        if optimizer._stepper.algorithm.overrides("end") and step == 6 and not bf.rank():
            bf.barrier()
        bf.barrier()
        if step >= 6:
            torch.testing.assert_close(model.weight.detach(), loaded)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", [None, "bfloat16"])
@pytest.mark.parametrize("way", ["data", "in_place", "new_data"])
def test_a_write_during_an_overlapped_exchange_is_added_to_the_mix(compression, way):
    model = Probe()
    optimizer = model.wrapped(algorithm="adapt_with_combine", compression=compression)
    warmed_up(model, optimizer)
    model().backward()
    assert optimizer._stepper.combiner._early
    if way == "new_data":
        model.x.data = model.x.data + 4 * bf.rank()
    else:
        (model.x.data if way == "data" else model.x.detach()).add_(4 * bf.rank())
    optimizer.step()
    assert model.x.tolist() == [0.5 + 4 * bf.rank()] * 2


@pytest.mark.ranks(2)
def test_weights_that_are_swapped_in_for_a_while_reach_no_peer():
    model = Probe()
    optimizer = warmed_up(model, model.wrapped(algorithm="adapt_with_combine"))
    if bf.rank() == 0:
        model().backward()
        own = model.x.detach().clone()
        model.x.data.fill_(9)
    bf.barrier()
    if bf.rank() == 1:
        model().backward()
        optimizer.step()
    bf.barrier()
    if bf.rank() == 0:
        model.x.data.copy_(own)
        optimizer.step()
    assert model.x.tolist() == [0.5, 0.5]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["diloco", "noloco"])
def test_a_run_shorter_than_a_round_has_mixed_most_of_its_steps(algorithm):
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = bf.GossipOptimizer(sgd(model, 1), model, algorithm=algorithm)
    alike = []
    for step in range(1, 21):
        model[0].grad = torch.tensor([-2.0 * bf.rank()])
        optimizer.step()
        alike += [step] * is_alike(model[0])
    assert alike == [1, 2, 4, 8, 16]
    assert model[0].item() == 16 + 8 * bf.rank()


@pytest.mark.ranks(2)
def test_a_short_run_that_accumulates_has_mixed_most_of_its_steps():
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = bf.GossipOptimizer(
        sgd(model, 1), model, algorithm="diloco", num_steps_per_communication=3
    )
    alike = []
    for step in range(1, 8):
        for _ in range(3):
            (model[0] * bf.rank()).backward()
        optimizer.step()
        alike += [step] * is_alike(model[0])
    assert alike == [1, 2, 3, 6]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [bf.DistributedPushSumOptimizer, bf.GossipOptimizer])
def test_a_new_wrapper_frees_the_windows_that_all_ranks_have_dropped(wrap):
    def names_of_a_new_one():
        before, model = set(bf.get_current_created_window_names()), nn.Linear(2, 2)
        optimizer = bf.DistributedPushSumOptimizer(sgd(model), model)
        return optimizer, set(bf.get_current_created_window_names()) - before

    kept, its_names = names_of_a_new_one()
    dropped_names = names_of_a_new_one()[1]
    if bf.rank():
        del kept
        gc.collect()
    model = nn.Linear(2, 2)
    wrap(sgd(model), model)
    names = set(bf.get_current_created_window_names())
    assert (its_names <= names, names.isdisjoint(dropped_names)) == (True, True)
