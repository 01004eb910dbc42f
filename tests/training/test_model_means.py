"""The mean of models: in `averaged`, `allreduce_parameters` and a checkpoint of other ranks."""

import gc
import math
from unittest import mock

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog._gossip import buckets
from bluefog._gossip import mean as _mean
from bluefog.torch.algorithms import ClippedGossip
from checkpoints.absences import among
from checkpoints.runs import assert_same, filled
from training.subclasses import holding

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def awkward():
    """The same on every rank: values that a sum would overflow, round or flush."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for dtype in FLOATS:
        info = torch.finfo(dtype)
        edges = [info.min, info.max, info.tiny * info.eps, -0.0, math.inf, -math.inf, math.nan]
        noise = torch.randn(200, generator=generator, dtype=torch.float64)
        values = torch.cat([torch.tensor(edges, dtype=torch.float64), noise, noise * info.tiny])
        tensors[f"of_{str(dtype)[6:]}"] = values.to(dtype)
    for name in ("of_float32", "of_float64"):
        tensors[f"two_{name}"] = torch.complex(tensors[name], tensors[name].flip(0))
    return holding(
        **tensors,
        flags=torch.tensor([True, False]),
        hashes=torch.tensor([2**63 - 1, -(2**63), 6364136223846793005]),
        unsigned=torch.tensor([2**63 - 1, -1, 3]).view(torch.uint64),
        bytes=torch.tensor([255, 200], dtype=torch.uint8),
        eighths=torch.tensor([0.3, 448]).to(torch.float8_e4m3fn),
    )


def mean_by(way, model, folder, optimizer=None):
    """The state of the mean. For a checkpoint the last rank stays away, and gets None."""
    if way == "averaged":
        with bf.averaged(model):
            return model.state_dict()
    if way == "allreduce_parameters":
        bf.allreduce_parameters(model.state_dict())
        return model.state_dict()
    bf.save_checkpoint(folder, model, optimizer)
    among(range(bf.size() - 1), lambda: bf.load_checkpoint(folder, model, None))
    return model.state_dict() if bf.rank() < bf.size() - 1 else None


each_way = pytest.mark.parametrize("way", ["averaged", "allreduce_parameters", "checkpoint"])
each_way_with_an_optimizer = pytest.mark.parametrize("way", ["averaged", "checkpoint"])


@pytest.mark.ranks(2, 3, 5, thorough=(7,))
@each_way
def test_equal_elements_keep_their_bits_beside_others_that_differ(tmp_path, way):
    def with_last(value):
        model = awkward()
        for buffer in (it for it in model.buffers() if it.dtype in FLOATS):
            buffer[-1] = value
        return model

    if state := mean_by(way, with_last(2 * bf.rank()), tmp_path):
        for name, expected in with_last(bf.size() - 1).state_dict().items():
            if name == "of_float64":
                assert state[name][-1].item() == pytest.approx(expected[-1].item(), rel=1e-15)
                state[name][-1] = expected[-1]
            assert_same(state[name], expected, name)


@pytest.mark.ranks(3)
@each_way
def test_the_mean_of_large_values_does_not_overflow(tmp_path, way):
    lows = {
        f"of_{str(dtype)[6:]}": torch.tensor([torch.finfo(dtype).min], dtype=dtype)
        for dtype in FLOATS
    }
    model = holding(**{name: low * (bf.rank() > 0) for name, low in lows.items()})
    for name, mean in (mean_by(way, model, tmp_path) or {}).items():
        assert mean.item() == pytest.approx(lows[name].item() / 3 * 2, rel=0.01)


@pytest.mark.ranks(3)
def test_equal_arrays_keep_their_bits():
    arrays = [it.numpy() for it in awkward().buffers() if it.itemsize > 2 or it.dtype == torch.half]
    means = [array.copy() for array in arrays]
    with np.errstate(all="raise"):
        bf.allreduce_parameters(means)
    assert_same(means, arrays)


@pytest.mark.ranks(3)
def test_tensors_are_batched_and_chunked_in_any_mixture():
    def tensors(rank):
        return [torch.arange(length * 2.0).view(2, length).T + rank for length in (1, 9, 2, 3, 40)]

    copies, means = tensors(bf.rank()), tensors(bf.rank())
    with mock.patch.object(buckets, "PACKED_BYTES", 100), mock.patch.object(_mean, "CHUNK", 7):
        bf.broadcast_parameters(copies, 2)
        bf.allreduce_parameters(means)
    assert_same([copies, means], [tensors(2), tensors(1)])


def wrapped(model, algorithm, **options):
    inner = torch.optim.SGD(model.parameters(), 0)
    return bf.GossipOptimizer(inner, model, algorithm=algorithm, broadcast=False, **options)


@pytest.mark.ranks(5)
@each_way_with_an_optimizer
@pytest.mark.parametrize("faults", [{0: 1e5}, {4: math.nan}, {1: -math.inf, 2: -1e30}])
def test_a_robust_algorithm_gets_a_trimmed_mean(tmp_path, way, faults):
    model = nn.Sequential(filled(faults.get(bf.rank(), 1 + bf.rank() / 10)), awkward())
    model.register_buffer("count", torch.tensor(2**62 if bf.rank() in faults else 7))
    optimizer = wrapped(model, ClippedGossip(attackers=len(faults)))
    if state := mean_by(way, model, tmp_path, optimizer):
        expected = {0: 1.3, 4: 1.2, 1: 1.0}[min(faults)]
        assert (state["0.bias"].item(), state["count"]) == (pytest.approx(expected), 7)
        for name, buffer in awkward().state_dict().items():
            assert_same(state[f"1.{name}"], buffer, name)


@pytest.mark.ranks(3)
def test_the_mean_stays_robust_once_the_optimizer_is_gone():
    model = filled([1, 1e5, 2][bf.rank()])
    wrapped(model, ClippedGossip())
    gc.collect()
    with bf.averaged(model):
        assert model.bias.item() == 2


@pytest.mark.ranks(3)
@each_way_with_an_optimizer
@pytest.mark.parametrize(
    "algorithm", ["push_sum", "stochastic_gradient_push", "overlap_gradient_push"]
)
def test_push_sums_mean_counts_weights_and_shares_on_their_way(tmp_path, way, algorithm):
    model = filled([9, 0, 3][bf.rank()])
    bf.set_topology(nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)]))
    optimizer = wrapped(model, algorithm)
    for _ in range(2 * (algorithm != "push_sum" or bf.rank() == 0)):
        optimizer.step()
    own = model.bias.item()
    assert abs(sum(bf.allgather_object(own)) / 3 - 4) > 0.01 or algorithm == "push_sum"
    for _ in range(1 + (way == "averaged")):
        if state := mean_by(way, model, tmp_path, optimizer):
            assert state["bias"].item() == pytest.approx(4)
    assert way != "averaged" or model.bias.item() == own


@pytest.mark.ranks(2)
def test_the_errors_of_averaged_name_it():
    def enter(model):
        with bf.averaged(model):
            pass

    with pytest.raises(TypeError if bf.rank() else bf.MismatchError, match=r"^averaged: .*not int"):
        enter(3 if bf.rank() else filled(0))
    with pytest.raises(bf.MismatchError, match=r"^averaged on rank .*weight is"):
        enter(filled(0, inputs=1 + bf.rank()))
    with pytest.raises(bf.MismatchError, match=r"^averaged: " if bf.rank() else "barrier"):
        enter(filled(0)) if bf.rank() else bf.barrier()
