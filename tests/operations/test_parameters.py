"""`broadcast_parameters` and `allreduce_parameters`."""

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import NUMPY, assert_the_next_calls_work, each_library, each_size, raises, samples

CONTAINERS = {
    "dict": lambda named: named,
    "pairs": lambda named: list(named.items()),
    "generator of pairs": lambda named: (pair for pair in named.items()),
    "tensors": lambda named: list(named.values()),
    "generator of tensors": lambda named: (tensor for tensor in named.values()),
    "dict in each rank's order": lambda named: dict(rotated(named)),
    "pairs in each rank's order": lambda named: rotated(named),
}
each_operation = pytest.mark.parametrize(
    ("name", "arguments"), [("broadcast_parameters", (0,)), ("allreduce_parameters", ())]
)


def rotated(named):
    pairs, turn = list(named.items()), bf.rank() % len(named)
    return pairs[turn:] + pairs[:turn]


@each_size
@each_library
@pytest.mark.parametrize("container", CONTAINERS)
def test_parameters_come_in_any_container(lib, container):
    x = {"w": samples(3, 2), "b": samples(3, 2, salt=1), "scalar": samples(), "none": samples(0)}
    root, wrap = bf.size() - 1, CONTAINERS[container]
    copies, means = ({key: lib.tensor(x[key][bf.rank()]) for key in x} for _ in range(2))
    lib.bf.broadcast_parameters(wrap(copies), root_rank=root)
    lib.bf.allreduce_parameters(wrap(means))
    for key, values in x.items():
        lib.check(copies[key], values[root], exact=True)
        lib.check(means[key], values.mean(0))


@each_size
@each_library
def test_the_mean_of_integers_is_rounded_down_and_never_overflows(lib):
    size = bf.size()
    for dtype in ("int8", "uint8", "int32", "int64", "uint64"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = [[rank, high - rank, low + rank, low, high, (low, high)[rank % 2]] for rank in range(5)]
        own = lib.tensor(np.array(x[bf.rank()], dtype), dtype)
        lib.bf.allreduce_parameters([own])
        means = [sum(column) // size for column in zip(*x[:size], strict=True)]
        lib.check(own, np.array(means, dtype), dtype)
    mask, count = lib.tensor([True, False], "bool"), lib.tensor(bf.rank() * 2, "int64")
    lib.bf.allreduce_parameters({"mask": mask, "count": count})
    lib.check(mask, [True, False], "bool")
    lib.check(count, size - 1, "int64")


def trained_model(seed):
    import torch
    from torch import nn

    class WithExtraState(nn.Linear):
        def get_extra_state(self):
            return {"seed": seed}

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), WithExtraState(2, 2), nn.Linear(2, 2)
    ).double()
    model[3].weight = model[2].weight
    model[3].bias.requires_grad_(False)
    for _ in range(2 * seed):
        model(torch.randn(4, 2, 3, 3).double())
    return model.to(memory_format=torch.channels_last)


@each_size
@pytest.mark.parametrize("source", ["state_dict", "named_parameters", "parameters"])
def test_a_torch_model_is_changed_in_place(source):
    import torch

    import bluefog.torch

    states = [trained_model(rank).state_dict() for rank in range(bf.size())]
    copy, mean, root = trained_model(bf.rank()), trained_model(bf.rank()), bf.size() - 1
    weight, address = copy[0].weight, copy[0].weight.data_ptr()
    bluefog.torch.broadcast_parameters(getattr(copy, source)(), root)
    bluefog.torch.allreduce_parameters(getattr(mean, source)())
    assert (weight.data_ptr(), weight.requires_grad, weight.grad_fn) == (address, True, None)
    assert weight.is_contiguous(memory_format=torch.channels_last)
    for key, own in states[bf.rank()].items():
        if torch.is_tensor(own):
            is_left_out = source != "state_dict" and not key.endswith(("weight", "bias"))
            average = (sum(state[key] for state in states) / bf.size()).to(own.dtype)
            assert torch.equal(copy.state_dict()[key], own if is_left_out else states[root][key])
            torch.testing.assert_close(mean.state_dict()[key], own if is_left_out else average)


@pytest.mark.ranks(2, 3)
@each_operation
@pytest.mark.parametrize(
    ("odd", "phrases"),
    [
        ({"b": np.ones(4)}, ("b is float64 of shape [3]", "b is float64 of shape [4]")),
        ({"b": np.ones(3, "float32")}, ("b is float64", "b is float32")),
        ({}, ("b is float64", "missing")),
        ({"c": np.ones(3)}, ("b is float64", "c is float64")),
    ],
    ids=["shape", "dtype", "number", "name"],
)
def test_models_that_differ_raise_and_change_nothing(name, arguments, odd, phrases):
    named = {"a": np.full(2, float(bf.rank())), **(odd if bf.rank() == 1 else {"b": np.ones(3)})}
    with raises(bf.MismatchError, name, "on rank 0", "on rank 1", *phrases):
        getattr(bf, name)(named, *arguments)
    NUMPY.check(named["a"], [bf.rank()] * 2)
    assert_the_next_calls_work()


@pytest.mark.ranks(2, 3)
@each_operation
@pytest.mark.parametrize(
    ("odd", "kind", "phrase"),
    [(None, TypeError, "not NoneType"), ("frozen", ValueError, "read-only")],
)
def test_a_bad_entry_raises_and_changes_nothing(name, arguments, odd, kind, phrase):
    named = {"a": np.full(2, float(bf.rank())), "b": np.ones(3, "int64")}
    if bf.rank() == 1:
        named["b"] = odd and np.broadcast_to(named["b"], 3)
    with raises(kind if bf.rank() == 1 else bf.MismatchError, phrase):
        getattr(bf, name)(named, *arguments)
    NUMPY.check(named["a"], [bf.rank()] * 2)
    assert_the_next_calls_work()


@pytest.mark.ranks(2, 3)
def test_ranks_must_agree_on_the_call_and_the_root():
    own = [np.full(2, float(bf.rank()))]
    odd_call = bf.allreduce_parameters if bf.rank() else lambda x: bf.broadcast_parameters(x, 0)
    with raises(bf.MismatchError, "broadcast_parameters", "allreduce_parameters"):
        odd_call(own)
    with raises(bf.MismatchError, "from rank 0", "from rank 1"):
        bf.broadcast_parameters(own, min(bf.rank(), 1))
    with raises(ValueError, "root_rank -1 is out of range"):
        bf.broadcast_parameters(own, -1)
    NUMPY.check(own[0], [bf.rank()] * 2)
    assert_the_next_calls_work()
