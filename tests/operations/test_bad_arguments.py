"""One rank's bad arguments: it gets the cause, its peers hear of it, and the job goes on."""

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import NUMPY, TORCH, assert_the_next_calls_work, each_library, raises, samples

pytestmark = pytest.mark.ranks(1, 3)
NAN, INF = float("nan"), float("inf")
DYNAMIC = {"self_weight": 0.5, "src_weights": {}, "dst_weights": []}
GOSSIP = [
    ({"self_weight": 0.5}, ValueError, "self_weight and src_weights go together"),
    ({"src_weights": {}}, ValueError, "self_weight and src_weights go together"),
    ({"dst_weights": []}, ValueError, "dst_weights needs both"),
    ({"self_weight": 1, "src_weights": {0: 1}}, ValueError, "not among the in-neighbours"),
    (DYNAMIC | {"src_weights": {9: 1}}, ValueError, "in src_weights, rank 9 is out of range"),
    (DYNAMIC | {"dst_weights": [-1]}, ValueError, "in dst_weights, rank -1 is out of range"),
    (DYNAMIC | {"dst_weights": {2**70: 1}}, ValueError, f"rank {2**70} is out of range"),
    (DYNAMIC | {"dst_weights": [0, 0]}, ValueError, "rank 0 is listed twice"),
    (DYNAMIC | {"dst_weights": [0.0]}, TypeError, "rank must be an integer, not 0.0"),
    (DYNAMIC | {"dst_weights": 0}, TypeError, "dst_weights must be a dict or a list"),
    (DYNAMIC | {"src_weights": [0]}, TypeError, "src_weights must be a dict"),
    (DYNAMIC | {"self_weight": NAN}, ValueError, "self_weight is NaN"),
    (DYNAMIC | {"src_weights": {0: NAN}}, ValueError, "weight of source rank 0 is NaN"),
    (DYNAMIC | {"dst_weights": {0: -INF}}, ValueError, "weight of destination rank 0 is -inf"),
    (DYNAMIC | {"self_weight": "0.5"}, TypeError, "self_weight must be a real number"),
    (DYNAMIC | {"self_weight": np.complex64(1j)}, TypeError, "self_weight must be a real number"),
    (DYNAMIC | {"src_weights": {0: None}}, TypeError, "src_weights must be a real number"),
]
GATHER = [
    ({"src_ranks": []}, ValueError, "src_ranks and dst_ranks go together"),
    ({"dst_ranks": []}, ValueError, "src_ranks and dst_ranks go together"),
    ({"src_ranks": [9], "dst_ranks": []}, ValueError, "in src_ranks, rank 9 is out of range"),
    ({"src_ranks": [], "dst_ranks": [-1]}, ValueError, "in dst_ranks, rank -1 is out of range"),
    ({"src_ranks": [0, 0], "dst_ranks": [0]}, ValueError, "rank 0 is listed twice"),
    ({"src_ranks": 0, "dst_ranks": []}, TypeError, "src_ranks must be a list of ranks, not 0"),
]
BROADCAST = [
    ({"root_rank": 9}, ValueError, "root_rank 9 is out of range"),
    ({"root_rank": -1}, ValueError, "root_rank -1 is out of range"),
    ({"root_rank": None}, TypeError, "root_rank must be an integer, not None"),
    ({}, TypeError, "root_rank"),
]


def check_refusal(operation, good, bad, kind, phrase, name=None):
    """Rank 0 passes the keywords `bad`, and the others `good`."""
    if bf.rank() == 0:
        with raises(kind, phrase):
            operation(**bad, name=name)
    else:
        reporter = operation.__name__.replace("_nonblocking", "").rstrip("_")
        with raises(bf.MismatchError, reporter, f"on rank {bf.rank()}", "rank 0 rejected", phrase):
            bf.wait(operation(**good, name=name))
    assert_the_next_calls_work(name)


@each_library
@pytest.mark.parametrize(
    ("operation", "good", "cases"),
    [
        ("neighbor_allreduce", {}, GOSSIP),
        ("neighbor_allreduce_", {}, GOSSIP),
        ("neighbor_allreduce_nonblocking_", {}, GOSSIP),
        ("neighbor_allgather", {}, GATHER),
        ("neighbor_allgather_nonblocking", {}, GATHER),
        ("broadcast_", {"root_rank": 0}, BROADCAST),
        ("broadcast_nonblocking", {"root_rank": 0}, BROADCAST),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_ranks_and_weights(lib, operation, good, cases):
    x = samples(3)[bf.rank()]
    own = {"tensor": lib.tensor(x)}
    for bad, kind, phrase in cases:
        for name in (None, "named"):
            check_refusal(getattr(lib.bf, operation), own | good, own | bad, kind, phrase, name)
    lib.check(own["tensor"], x, exact=True)


@each_library
def test_dtypes_that_cannot_be_averaged_or_added(lib):
    for operation, dtype, keywords, phrase in [
        ("neighbor_allreduce", "int64", {}, "cannot average a tensor of int64"),
        ("neighbor_allreduce_nonblocking", "bool", {}, "cannot average a tensor of bool"),
        ("allreduce_", "uint8", {}, "cannot average a tensor of uint8; pass average=False"),
        ("allreduce", "bool", {"average": False}, "cannot add tensors of bool"),
    ]:
        good, bad = ({"tensor": lib.tensor([1], kind)} | keywords for kind in ("float32", dtype))
        check_refusal(getattr(lib.bf, operation), good, bad, ValueError, phrase)


def check_tensors(lib, cases):
    for operation in ("neighbor_allreduce", "allreduce_nonblocking", "allgather"):
        for tensor, kind, phrase in cases:
            good = {"tensor": lib.tensor([1])}
            check_refusal(getattr(lib.bf, operation), good, {"tensor": tensor}, kind, phrase)


def test_things_that_are_not_plain_arrays():
    cases = [
        ([1.0], TypeError, "not list"),
        (1.0, TypeError, "not float"),
        (None, TypeError, "not NoneType"),
        (np.array([None]), TypeError, "dtype object"),
        (np.zeros(1, "f4,O"), TypeError, "cannot send an array of dtype"),
        (np.ma.array([1.0], mask=True), TypeError, "masked array"),
    ]
    check_tensors(NUMPY, cases)


@pytest.mark.ranks(1)
def test_torch_tensors_without_plain_memory():
    import torch

    freed, cut, gappy = torch.ones(9)[1:], torch.ones(2**20), torch.ones(9)[::4]
    freed.untyped_storage().resize_(0)  # As sharded training does between uses.
    cut.untyped_storage().resize_(4)
    gappy.untyped_storage().resize_(32)
    cases = [
        (torch.eye(2).to_sparse(), TypeError, "sparse"),
        (torch.eye(2).to_sparse_csr(), TypeError, "sparse"),
        (torch.ones(2, device="meta"), TypeError, "on meta"),
        (torch.nested.nested_tensor([torch.ones(2)]), TypeError, "nested"),
        (torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), TypeError, "nested"),
        (torch.nn.UninitializedParameter(), ValueError, "uninitialized"),
        (freed, ValueError, "storage"),
        (cut, ValueError, "storage"),
        (gappy, ValueError, "storage"),
    ]
    check_tensors(TORCH, cases)


@each_library
def test_tensors_that_cannot_be_written_in_place(lib):
    one = lib.tensor([1])
    bad, phrase = (
        (one.expand(3), "expanded")
        if lib.name == "torch"
        else (np.broadcast_to(one, 3), "read-only")
    )
    for operation in (lib.bf.neighbor_allreduce_, lib.bf.allreduce_nonblocking_):
        check_refusal(
            operation, {"tensor": lib.tensor([1] * 3)}, {"tensor": bad}, ValueError, phrase
        )


def test_uncommon_dtypes_are_named():
    for dtype in ("U3", "longdouble"):
        tensor = np.zeros(2, dtype)
        with raises(ValueError, "cannot average", str(tensor.dtype)):
            bf.neighbor_allreduce(tensor)
    assert_the_next_calls_work()


def test_bad_pairs():
    x = np.ones(3)
    for arguments, kind, phrase in [
        ((bf.size(),), ValueError, f"target_rank {bf.size()} is out of range"),
        (("0",), TypeError, "target_rank must be an integer"),
        ((bf.rank(), 0.5), ValueError, "self_weight and pair_weight go together"),
        ((bf.rank(), None, 0.5), ValueError, "self_weight and pair_weight go together"),
        ((bf.rank(), 0.5, NAN), ValueError, "NaN"),
    ]:
        if bf.rank() == 0:
            with raises(kind, phrase):
                bf.pair_gossip(x, *arguments)
    assert_the_next_calls_work()


def test_bad_names():
    for operation in (bf.allreduce, bf.neighbor_allreduce_nonblocking, bf.allgather_object):
        with pytest.raises(TypeError, match="'name'"):
            operation(np.ones(3), name=7)
        with raises(ValueError, "the name has 5000 bytes"):
            operation(np.ones(3), name="x" * 5000)
    assert_the_next_calls_work()
