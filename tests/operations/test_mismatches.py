"""Ranks that disagree: each end raises, nothing is changed, and the job goes on."""

import contextlib

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import (
    NUMPY,
    assert_the_next_calls_work,
    each_library,
    each_link,
    raises,
    ring_weights,
    samples,
    wait_by_polling,
)

#: On up to three ranks, every rank is a neighbour of every other.
OPERATIONS = {
    "neighbor_allreduce": (),
    "neighbor_allreduce_": (),
    "allreduce": (),
    "allreduce_": (),
    "broadcast": (0,),
    "broadcast_": (0,),
    "allgather": (),
    "neighbor_allgather": (),
}
#: Rank 1's tensor, and the others'.
DIFFERENCES = [
    (((2, 4), "float32"), ((2, 3), "float32")),
    (((3, 2), "float32"), ((2, 3), "float32")),
    (((2, 3), "float64"), ((2, 3), "float32")),
    (((2, 6), "float16"), ((2, 3), "float32")),
    (((2, 3, 1), "float32"), ((2, 3), "float32")),
    (((2, 0), "float32"), ((2, 3), "float32")),
    (((2, 99_000), "float32"), ((2, 3), "float32")),
    (((2, 99_000), "float32"), ((2, 99_001), "float32")),
]


@each_link
@each_library
@pytest.mark.parametrize("operation", OPERATIONS)
def test_shapes_and_dtypes_that_differ(lib, operation):
    call = operation.rstrip("_")
    for odd, usual in DIFFERENCES:
        shape, dtype = odd if bf.rank() == 1 else usual
        x = samples(*shape)[bf.rank()]
        own = lib.tensor(x, dtype)
        facts = [f"{dtype} of shape {list(shape)}" for shape, dtype in (odd, usual)]
        with raises(bf.MismatchError, f"{call} on rank {bf.rank()}", "rank 1 called", *facts):
            getattr(lib.bf, operation)(own, *OPERATIONS[operation])
        lib.check(own, x, dtype, exact=True)
        assert_the_next_calls_work()


@each_link
def test_a_nonblocking_call_raises_at_wait_with_its_name():
    own = np.ones(3 + (bf.rank() == 1))
    handle = bf.neighbor_allreduce_nonblocking_(own, name="layer.weight")
    with raises(bf.MismatchError, 'neighbor_allreduce "layer.weight"', "[3]", "[4]"):
        wait_by_polling(handle)
    with raises(ValueError, "waited for already"):
        bf.wait(handle)
    assert_the_next_calls_work("layer.weight")


@pytest.mark.ranks(2, 3, 5, transports=("auto", "mpi"))
@pytest.mark.parametrize("length", [3, 50_000])
def test_a_collective_raises_on_all_ranks_if_one_makes_another_call(length):
    x, odd_rank = np.full(length, float(bf.rank())), bf.size() - 1
    calls = {
        "allreduce (mean)": lambda: bf.allreduce_(x),
        "allreduce (sum)": lambda: bf.allreduce_(x, average=False),
        "allreduce (mean over the machine)": lambda: bf.allreduce_(x, is_hierarchical_local=True),
        "broadcast from rank 0": lambda: bf.broadcast_(x, 0),
        "broadcast from rank 1": lambda: bf.broadcast_(x, 1),
        "allgather": lambda: bf.allgather(x),
        "barrier": bf.barrier,
    }
    for odd, usual in ((odd, usual) for odd in calls for usual in calls if odd != usual):
        with raises(bf.MismatchError, f"rank {odd_rank} called {odd}", f"called {usual}"):
            calls[odd if bf.rank() == odd_rank else usual]()
    NUMPY.check(x, np.full(length, bf.rank()))
    assert_the_next_calls_work()


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize("other", ["allreduce", "neighbor_allgather", "allgather"])
def test_gossip_against_another_operation(other):
    with raises(bf.MismatchError, "rank 0 called neighbor_allreduce", f"rank 1 called {other}"):
        getattr(bf, other if bf.rank() else "neighbor_allreduce")(np.ones(3))
    assert_the_next_calls_work()


@pytest.mark.ranks(5, transports=("auto", "mpi"))
@pytest.mark.parametrize("length", [3, 50_000])
def test_ranks_away_from_a_bad_edge_get_their_results(length):
    x, rank = samples(length), bf.rank()
    own = x[rank, 1:] if rank == 1 else x[rank]
    if rank in (0, 1, 2):
        with raises(bf.MismatchError, "rank 1 called", f"[{length}]", f"[{length - 1}]"):
            bf.neighbor_allreduce(own, **ring_weights())
    else:
        NUMPY.check(bf.neighbor_allreduce(own, **ring_weights()), (own + x[rank - 1]) / 2)
    assert_the_next_calls_work()


def dynamic(operation, own, sources, destinations, check):
    if operation == "neighbor_allgather":
        sides = {"src_ranks": sources, "dst_ranks": destinations}
        return bf.neighbor_allgather(own, **sides, enable_topo_check=check)
    sides = {"src_weights": dict.fromkeys(sources, 0.5), "dst_weights": destinations}
    return bf.neighbor_allreduce_(own, self_weight=0.5, **sides, enable_topo_check=check)


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize("operation", ["neighbor_allreduce", "neighbor_allgather"])
@pytest.mark.parametrize("check", [True, False])
def test_edges_that_differ_raise_at_both_ends(operation, check):
    for length in (3, 50_000):
        x = samples(length)[bf.rank()]
        own = x.copy()
        for sides, phrase in [
            (([], [0]), "rank 0 sends to rank 1, but rank 1 does not receive"),
            (([0], []), "rank 0 receives from rank 1, but rank 1 does not send"),
        ]:
            with raises(bf.MismatchError, operation, phrase):
                dynamic(operation, own, *(sides if bf.rank() else ([1], [1])), check)
            NUMPY.check(own, x, exact=True)
            assert_the_next_calls_work()


@each_link
@pytest.mark.parametrize("operation", ["neighbor_allreduce", "neighbor_allgather"])
def test_an_edge_to_a_rank_that_has_left_the_call_raises(operation):
    for sides, phrase in [(([], [1]), "rank 0 sends to rank 1"), (([1], []), "rank 0 receives")]:
        if bf.rank() == 0:
            bf.allreduce(np.ones(1), name="gate")
            with raises(bf.MismatchError, operation, phrase):
                dynamic(operation, np.ones(3), *sides, True)
        else:
            dynamic(operation, np.ones(3), [], [], True)
            bf.allreduce(np.ones(1), name="gate")
        assert_the_next_calls_work()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("operation", ["neighbor_allreduce", "neighbor_allgather"])
def test_a_rank_must_list_itself_on_both_sides_or_neither(operation):
    for sides in (([bf.rank()], []), ([], [bf.rank()])):
        with raises(bf.MismatchError, operation, f"rank {bf.rank()} does not"):
            dynamic(operation, np.ones(3), *sides, True)
    assert_the_next_calls_work()


@pytest.mark.ranks(3)
def test_static_graphs_that_differ():
    bf.set_topology(bf.RingGraph(3, connect_style=1 if bf.rank() == 0 else 2))
    expectation = raises if bf.rank() == 0 else lambda kind, *_: contextlib.suppress(kind)
    with expectation(bf.MismatchError, "rank 0", "does not"):
        bf.neighbor_allreduce(np.ones(3))
    assert_the_next_calls_work()


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize("operation", ["pair_gossip", "neighbor_allreduce"])
@pytest.mark.parametrize(
    ("odd", "kind", "phrase"),
    [
        (np.ones(4), bf.MismatchError, "float64 of shape [4]"),
        (np.ones(3, "int64"), ValueError, "int64"),
        ([1.0] * 3, TypeError, "not list"),
    ],
    ids=["shape", "integers", "list"],
)
def test_calls_counted_per_edge_fail_at_both_ends(operation, odd, kind, phrase):
    bf.set_skip_negotiate_stage(True)

    def call(own):
        if operation == "pair_gossip":
            return wait_by_polling(bf.pair_gossip_nonblocking(own, 1 - bf.rank()))
        return wait_by_polling(bf.neighbor_allreduce_nonblocking(own, **ring_weights()))

    with raises(kind if bf.rank() else bf.MismatchError, phrase):
        call(odd if bf.rank() else np.ones(3))
    NUMPY.check(call(np.full(3, float(bf.rank()))), [0.5] * 3)
