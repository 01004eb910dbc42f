"""`GossipOptimizer(group=...)`, and what follows an optimizer into its group."""

import copy
import gc
import pickle

import pytest
import torch

import bluefog.torch as bf
from bluefog import topology


def build(index, algorithm="drift_corrected", **options):
    torch.manual_seed(index)
    model = torch.nn.Linear(3, 2)
    inner = torch.optim.SGD(model.parameters(), 0.05)
    return model, bf.GossipOptimizer(inner, model, algorithm=algorithm, **options)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(4, 3)) - 1).square().mean().backward()
        optimizer.step()


def trained(algorithm, group=None):
    model, optimizer = build(bf.rank(group), algorithm, group=group)
    train(model, optimizer, 6)
    with bf.averaged(model):
        mean = model.weight.tolist()
    return model.weight.tolist(), mean, bf.consensus_distance(model)


def parity():
    return bf.new_group(range(bf.rank() % 2, bf.size(), 2))


@pytest.mark.parametrize("algorithm", ["drift_corrected", "gradient_allreduce", "exact_diffusion"])
def test_a_group_trains_as_a_job_of_its_size_does(algorithm):
    in_groups = bf.simulate(6, lambda: trained(algorithm, parity()))
    assert in_groups[0::2] == in_groups[1::2] == bf.simulate(3, trained, algorithm)


@pytest.mark.ranks(4)
def test_push_sum_and_a_topology_in_a_group():
    group = parity()
    with pytest.raises(ValueError, match="4 nodes, but the group has 2 ranks"):
        build(0, topology=topology.ring(4), group=group)
    model, optimizer = build(bf.rank(), "push_sum", group=group)
    start = bf.allgather(model.weight.detach()[None])
    assert torch.equal(start[0], start[2])
    assert not torch.equal(start[0], start[1])
    train(model, optimizer, 5)
    assert bf.get_current_created_window_names(group=group)
    assert not bf.get_current_created_window_names()


@pytest.mark.ranks(4)
def test_join_brings_each_groups_optimizer_back_in_step():
    model, optimizer = build(0, group=parity())
    train(model, optimizer, [1, 2, 5, 3][bf.rank()])
    bf.join()
    assert optimizer.state_dict()["gossip"]["round"] == [5, 3][bf.rank() % 2]
    for _ in bf.steps(2, model, optimizer):
        train(model, optimizer, 1)
    weights = bf.allgather_object(model.weight.tolist())
    assert weights[0] == weights[2] != weights[1] == weights[3]


def test_a_checkpoint_never_mixes_the_models_of_different_groups(tmp_path):
    def save():
        bf.save_checkpoint(tmp_path, *build(bf.rank(), group=parity()))

    def load():
        model, optimizer = build(9, group=parity())
        bf.load_checkpoint(tmp_path, model, optimizer)
        return model.weight.tolist()

    bf.simulate(4, save)
    weights = bf.simulate(4, load)
    assert weights[0] == weights[2] != weights[1] == weights[3]
    with pytest.raises(bf.CheckpointError, match=r"has the whole model of the group \[0, 2\], but"):
        bf.simulate(2, load)


def filled(group, value):
    model, optimizer = build(0, group=group)
    torch.nn.init.constant_(model.weight, value)
    return model, optimizer


def value_of(model):
    return model.weight[0, 0].item()


def test_a_model_and_its_copies_keep_their_group_without_the_optimizer():
    def program():
        model, values = filled(parity(), bf.rank())[0], []
        gc.collect()
        assert b"bluefog." not in pickle.dumps(model)
        for it in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            with bf.averaged(it):
                values.append(value_of(it))
        bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model, broadcast=False)
        with bf.averaged(model):
            return [*values, value_of(model)]

    assert bf.simulate(4, program) == [[1, 1, 1.5, 1.5], [2, 2, 1.5, 1.5]] * 2


def test_a_group_that_has_saved_nothing_gets_no_other_groups_model(tmp_path):
    def save():
        model = filled(parity(), bf.rank())[0]
        bf.rank() % 2 or bf.save_checkpoint(tmp_path, model, None)
        bf.join()

    def load(find_group):
        model = filled(find_group(), -1)[0]
        bf.load_checkpoint(tmp_path, model, None)
        return value_of(model)

    bf.simulate(4, save)
    with pytest.raises(bf.CheckpointError, match=r"group \[1, 3\], which no rank has saved"):
        bf.simulate(4, load, parity)
    assert bf.simulate(1, load, lambda: None) == [1]


def test_join_copies_objects_within_each_group():
    def program():
        model, optimizer = build(0, group=parity())
        other = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(other.weight, bf.rank())
        train(model, optimizer, [1, 4, 5, 3][bf.rank()])
        bf.join(other=other)
        second = build(0)
        with pytest.raises(ValueError, match="trains in several groups"):
            bf.join(other=second[0])
        return value_of(other)

    assert bf.simulate(4, program) == [2, 1, 2, 1]


def test_a_loop_and_its_checkpoint_with_models_in_different_groups(tmp_path):
    def program(total):
        models, optimizers = zip(
            filled(parity(), bf.rank() ** 2), filled(None, bf.rank()), strict=True
        )
        for _ in bf.steps(total, models, optimizers, checkpoint=tmp_path):
            bf.simulate_work(1)
        return [value_of(it) for it in models]

    assert bf.simulate(4, program, 2, deaths={3: 1}) == [[2, 1], [1, 1], [2, 1], None]
    assert bf.simulate(4, program, 2) == [[2, 1], [1, 1]] * 2
    assert bf.simulate(4, lambda: list(bf.steps(2, *build_own_kind()))) == [[0, 1]] * 4


def build_own_kind():
    model = torch.nn.Linear(1, 1 + bf.rank() % 2)
    return model, bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model, group=parity())
