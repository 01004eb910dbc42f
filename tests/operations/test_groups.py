"""`new_group`, and `group=` on the operations."""

import inspect

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from operands import raises


def own():
    return torch.tensor([float(bf.rank())])


@pytest.mark.ranks(4, transports=("auto", "mpi"))
def test_each_operation_in_a_group():
    group = bf.new_group([3, 0, 2])
    assert group.ranks == [0, 2, 3]
    if bf.rank() not in group.ranks:
        with raises(ValueError, "rank 1 is not in the group of ranks [0, 2, 3]"):
            bf.allreduce(own(), group=group)
        return
    rank, ranks = bf.rank(group), group.ranks
    assert (rank, bf.size(group)) == (group.rank, group.size) == (ranks.index(bf.rank()), 3)
    assert bf.allreduce(own(), average=False, group=group).item() == 5
    assert bf.allgather(own(), group=group).tolist() == ranks
    assert bf.wait(bf.broadcast_nonblocking_(own(), 1, group=group)).item() == 2
    assert bf.allgather_object(bf.rank(), group=group) == ranks
    assert bf.broadcast_object(bf.rank(), 2, group=group) == 3
    bf.barrier(group=group)
    bf.set_topology(bf.RingGraph(3, connect_style=2), group=group)
    [source] = bf.in_neighbor_ranks(group=group)
    assert len(bf.in_neighbor_ranks()) == 2
    assert bf.neighbor_allreduce(own(), group=group).item() == (bf.rank() + ranks[source]) / 2
    assert bf.neighbor_allgather(own(), group=group).tolist() == [ranks[source]]
    if rank:
        assert bf.pair_gossip(own(), 3 - rank, group=group).item() == 2.5
    model = torch.nn.Linear(1, 1)
    model.bias.data = own()
    bf.broadcast_parameters(model.state_dict(), 1, group=group)
    assert model.bias.item() == 2
    with raises(ValueError, "root_rank 3 is out of range"):
        bf.broadcast(own(), 3, group=group)
    pair = group.new_group([1, 2])
    assert pair.ranks == [2, 3]
    assert not rank or pair.allreduce(own()).item() == 2.5


@pytest.mark.ranks(4)
def test_groups_that_overlap_run_at_once_in_any_order():
    row, column = [bf.rank() & 2, bf.rank() | 1], [bf.rank() & 1, bf.rank() | 2]
    everyone = [0, 1, 2, 3]
    calls = [(bf.new_group(it), sum(it), n) for n, it in enumerate([row, column, row, everyone])]
    calls.append((None, 6, 4))
    order = np.random.default_rng(bf.rank()).permutation(5)
    handles = [
        (bf.allreduce_nonblocking(own() * (n + 1), False, group=group), total * (n + 1))
        for group, total, n in (calls[index] for index in order)
    ]
    assert [bf.wait(it).item() for it, _ in handles] == [total for _, total in handles]


@pytest.mark.ranks(4)
def test_each_group_has_its_own_windows():
    group, x, y = bf.new_group([bf.rank() & 1, bf.rank() | 2]), own(), own()
    bf.win_create(x, "x", zero_init=True, group=group)
    bf.win_create(y, "x")
    with bf.win_mutex("x", group=group):
        bf.win_accumulate(x, "x", group=group)
    bf.barrier(group=group)
    assert bf.win_update_then_collect("x", group=group).item() == 2 + 2 * (bf.rank() & 1)
    assert bf.win_update("x").item() == pytest.approx(bf.rank())
    bf.win_free(group=group)
    assert bf.get_current_created_window_names() == ["x"]


@pytest.mark.ranks(4, env={"BLUEFOG_NODES_PER_MACHINE": "2"})
def test_a_groups_machines_are_those_of_its_ranks():
    group = bf.new_group([1, 2, 3])
    if bf.rank():
        assert (bf.machine_rank(group), bf.machine_size(group)) == (bf.rank() // 2, 2)
        bf.set_machine_topology(bf.RingGraph(2), group=group)
        assert bf.hierarchical_neighbor_allreduce(own(), group=group).item() == (1 + 2.5) / 2


@pytest.mark.ranks(2)
def test_bad_groups():
    for ranks, kind, phrase in (
        ([], ValueError, "at least one rank"),
        ([0, 0], ValueError, "each only once"),
        ([0, 2], ValueError, "rank 2 is out of range"),
        (1, TypeError, "list of ranks"),
    ):
        with raises(kind, phrase):
            bf.new_group(ranks)
    with raises(TypeError, "bf.new_group, not list"):
        bf.barrier(group=[0, 1])
    group = bf.new_group([0, 1])
    with raises(bf.MismatchError, "allreduce of group [0, 1]", "shape [2]"):
        bf.allreduce(torch.ones(1 + bf.rank()), group=group)
    with raises(ValueError, "with no group"):
        group.join()
    bf.shutdown()
    bf.init()
    with raises(ValueError, "has ended with bf.shutdown()"):
        bf.barrier(group=group)
    assert "group" in inspect.signature(bf.neighbor_allreduce).parameters


def test_a_group_goes_on_without_a_rank_that_dies():
    def program():
        groups, heard = [bf.new_group(it) for it in ([1, 2, 3], [0, 1])], []
        groups = [it for it in groups if bf.rank() in it.ranks]
        for group in groups:
            bf.on_rank_lost(heard.append, group=group)
        for _ in range(20):
            sums = [bf.allreduce(own(), False, group=it).item() for it in groups]
            bf.barrier()
        return sums, heard

    results = bf.simulate(4, program, deaths={2: 0.02})
    assert results == [([1], []), ([4, 1], [[0, 2]]), None, ([4], [[0, 2]])]
