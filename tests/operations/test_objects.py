"""Collectives on Python objects, and the Infer functions."""

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import assert_the_next_calls_work, each_host_library, each_size, raises


def belongings(rank):
    return {"rank": rank, "none": None, "text": "é" * rank, "large": bytes([rank]) * 99_000 * rank}


@each_size
def test_broadcast_object_ignores_what_other_ranks_pass():
    assert bf.broadcast_object(bf.rank()) == 0
    for root in range(bf.size()):
        own = belongings(root) if bf.rank() == root else lambda: "cannot be pickled"
        assert bf.broadcast_object(own, root_rank=np.int8(root), name="x") == belongings(root)


@each_size
def test_allgather_object_is_in_order_of_rank():
    assert bf.allgather_object(belongings(bf.rank())) == list(map(belongings, range(bf.size())))
    assert bf.allgather_object(None) == [None] * bf.size()


@each_size
@each_host_library
def test_tensors_inside_objects_arrive_writable(lib):
    for rank, tensor in enumerate(lib.bf.allgather_object(lib.tensor([bf.rank()] * 3))):
        tensor += 1
        lib.check(tensor, [rank + 1] * 3)


class Unpicklable:
    def __reduce__(self):
        raise LookupError("not today")


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("operation", ["broadcast_object", "allgather_object"])
@pytest.mark.parametrize("name", [None, "named"])
def test_the_peers_hear_why_an_object_cannot_be_pickled(operation, name):
    ours, theirs = (
        (LookupError, "not today"),
        (bf.MismatchError, "rank 0", "LookupError: not today"),
    )
    with raises(*(ours if bf.rank() == 0 else theirs)):
        getattr(bf, operation)(Unpicklable() if bf.rank() == 0 else 1, name=name)
    assert_the_next_calls_work(name)


@pytest.mark.ranks(2, 3)
def test_bad_roots_of_an_object():
    with raises(ValueError, f"root_rank {bf.size()} is out of range"):
        bf.broadcast_object(1, bf.size())
    with raises(bf.MismatchError, "from rank 0", "from rank 1"):
        bf.broadcast_object(1, min(bf.rank(), 1))
    assert_the_next_calls_work()


@each_size
def test_infer_functions_give_the_other_side_and_the_matrix():
    rank, size = bf.rank(), bf.size()
    for salt in range(6):
        rng = np.random.default_rng(salt)
        sends = (rng.random((size, size)) < salt / 5) & ~np.eye(size, dtype=bool)
        targets, sources = np.flatnonzero(sends[rank]), np.flatnonzero(sends[:, rank])
        expected = sends + np.eye(size)
        for infer, given, other in [
            (bf.InferSourceFromDestinationRanks, targets, sources),
            (bf.InferDestinationFromSourceRanks, sources, targets),
        ]:
            assert infer(given[::-1]) == other.tolist()
            ranks, matrix = infer(given.tolist(), construct_adjacency_matrix=True)
            assert ranks == other.tolist()
            assert all(type(entry) is int for entry in ranks)
            np.testing.assert_allclose(matrix, expected / expected.sum(axis=0), rtol=1e-15)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("bad", "kind", "phrase"),
    [
        ([7], ValueError, "in dst_ranks, rank 7 is out of range"),
        ([1, 1], ValueError, "listed twice"),
        ([0.5], TypeError, "must be an integer"),
        (1, TypeError, "dst_ranks must be a list of ranks, not 1"),
    ],
)
def test_a_bad_list_fails_inference_on_all_ranks(bad, kind, phrase):
    with raises(kind if bf.rank() == 0 else bf.MismatchError, phrase):
        bf.InferSourceFromDestinationRanks(bad if bf.rank() == 0 else [0])
    assert_the_next_calls_work()


@pytest.mark.ranks(2, 3)
def test_the_two_infer_functions_do_not_match_each_other():
    names = "InferSourceFromDestinationRanks", "InferDestinationFromSourceRanks"
    with raises(bf.MismatchError, *names, "rank 0", "rank 1"):
        getattr(bf, names[bf.rank() == 1])([])
    assert_the_next_calls_work()
