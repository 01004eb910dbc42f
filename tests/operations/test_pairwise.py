"""Calls that only the ranks on an edge make: `pair_gossip`, and gossip without negotiation."""

from itertools import combinations

import numpy as np
import pytest

from operands import assert_the_next_calls_work, each_library, each_link, each_size, samples

pytestmark = each_library


@each_size
def test_pair_gossip_is_the_mean_by_default(lib):
    bf, x = lib.bf, samples(3, 2)
    peer = bf.size() - 1 - bf.rank()  # The middle rank is its own.
    for dtype in lib.floats:
        own = lib.tensor(x[bf.rank()], dtype)
        lib.check(bf.pair_gossip(own, peer), (x[bf.rank()] + x[peer]) / 2, dtype, exact=True)
        lib.check(own, x[bf.rank()], dtype, exact=True)


@each_size
def test_each_end_of_a_pair_has_its_own_weights(lib):
    bf, x = lib.bf, samples(20_000)
    rank, peer = bf.rank(), bf.size() - 1 - bf.rank()
    handle = bf.pair_gossip_nonblocking(lib.tensor(x[rank]), peer, rank, 0.1, "pair")
    lib.check(bf.wait(handle), rank * x[rank] + 0.1 * x[peer])


@pytest.mark.ranks(2, 3, 5)
def test_other_ranks_take_no_part_in_a_pair(lib):
    bf = lib.bf
    for turn, (a, b) in enumerate(combinations(range(bf.size()), 2)):
        x = samples(turn + 1, salt=turn)
        if bf.rank() in (a, b):
            result = bf.pair_gossip(lib.tensor(x[bf.rank()]), a + b - bf.rank())
            lib.check(result, (x[a] + x[b]) / 2)
    assert_the_next_calls_work()


@each_size
def test_the_switch_for_negotiation(lib):
    bf = lib.bf
    assert bf.get_skip_negotiate_stage() is False
    bf.set_skip_negotiate_stage(1)
    assert bf.get_skip_negotiate_stage() is True
    assert_the_next_calls_work()
    bf.set_skip_negotiate_stage(False)
    assert bf.get_skip_negotiate_stage() is False
    assert_the_next_calls_work()


@each_link
@pytest.mark.parametrize("length", [4, 30_000])
def test_without_negotiation_only_the_ends_of_an_edge_call(lib, length):
    bf, rank = lib.bf, lib.bf.rank()
    bf.set_skip_negotiate_stage(True)
    for turn in range(7):
        x, sender, receiver = samples(length, salt=turn), turn % bf.size(), (turn + 1) % bf.size()
        if rank in (sender, receiver):
            own = lib.tensor(x[rank])
            sources, targets = ([], [receiver]) if rank == sender else ([sender], [])
            result = bf.neighbor_allreduce(
                own, self_weight=1, src_weights=dict.fromkeys(sources, 2), dst_weights=targets
            )
            lib.check(result, x[rank] + 2 * x[sources].sum(0))
            result = bf.neighbor_allgather(own, src_ranks=sources, dst_ranks=targets)
            lib.check(result, x[sources].ravel())
    bf.set_skip_negotiate_stage(False)
    assert_the_next_calls_work()


@pytest.mark.ranks(2, 3, 5)
def test_without_negotiation_calls_match_by_their_order_on_each_edge(lib):
    bf, x = lib.bf, [samples(4, salt=salt) for salt in range(2)]
    rank, workers = bf.rank(), range(1, bf.size())
    bf.set_skip_negotiate_stage(True)
    for values in x:
        own = lib.tensor(values[rank])
        if rank == 0:  # One call for each worker, and then one for all.
            for worker in workers:
                result = bf.neighbor_allreduce(
                    own, self_weight=0, src_weights={worker: 1}, dst_weights=[]
                )
                lib.check(result, values[worker])
            bf.neighbor_allreduce(own, self_weight=1, src_weights={}, dst_weights=workers)
        else:
            result = bf.neighbor_allreduce(own, self_weight=0, src_weights={0: 1}, dst_weights=[0])
            lib.check(result, values[0])


@pytest.mark.ranks(2)
def test_a_misspelt_call_on_edges_does_not_count_as_a_collective(lib):
    bf, x = lib.bf, lib.tensor(np.ones(1))
    bf.set_skip_negotiate_stage(True)
    if bf.rank() == 0:
        for call in (
            lambda: bf.pair_gossip(x, target=1),
            lambda: bf.pair_gossip(x),
            lambda: bf.neighbor_allreduce(x, self_weight=1, src_weights={}, dst_weight=[]),
        ):
            with pytest.raises(TypeError):
                call()
    assert [bf.allreduce(x * turn)[0] for turn in range(3)] == [0, 1, 2]
