"""Fewer bytes are sent, and nothing is lost by it."""

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog import topology
from bluefog.torch.compression import COMPRESSIONS, Int8, Sign, TopK
from training.fixture import Problem, everyones
from training.probes import Probe, mixed_once

CASTS = ["bfloat16", "float16"]


def waves(length=64):
    return np.sin(1 + (length * bf.rank() + np.arange(length)) ** 2.0)


def gossip(problem, rounds, until=lambda distance: False):
    """How far the ranks then are from their first mean, and how far their mean is.

    It stops early if `until` holds, which it checks every 20 rounds.
    """
    mean = problem.run().mean(axis=0)
    for _ in range(rounds // 20):
        for _ in range(20):
            problem.optimizer.step()
        x = problem.run()
        if until(distance := np.abs(x - mean).max()):
            break
    return distance, np.abs(x.mean(axis=0) - mean).max()


@pytest.mark.thorough
@pytest.mark.ranks(8)
@pytest.mark.parametrize("compression", [TopK(6 / 64, 0.2), Sign(0.2), Int8(15, 0.2)], ids=repr)
def test_choco_reaches_the_mean(compression):
    problem = Problem(start=waves(), compression=compression)
    assert max(gossip(problem, 2000, until=lambda distance: distance < 1e-12)) < 1e-12


@pytest.mark.thorough
@pytest.mark.ranks(8)
def test_too_long_a_step_diverges():
    problem = Problem(start=waves(), compression=TopK(6 / 64, 0.5))
    assert gossip(problem, 1000, until=lambda distance: distance > 10)[0] > 1


@pytest.mark.ranks(2, thorough=(4,))
@pytest.mark.parametrize("compression", ["int8", "sign", "top_k", Int8(3), TopK(0.02)], ids=repr)
def test_each_default_step_size_converges(compression):
    # Heavy tails, as in real models.
    problem = Problem(topology=None, start=waves(2500) ** 9, compression=compression)
    distance, drift = gossip(problem, 1000, until=lambda distance: distance < 1e-9)
    assert (distance < 1e-3, drift < 1e-12) == (True, True), (distance, drift)


@pytest.mark.thorough
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", ["int8", "sign", "top_k"])
def test_default_step_sizes_converge_on_short_tensors_of_every_length(compression):
    model = torch.nn.ParameterList(torch.tensor(waves(length)) for length in range(1, 41))
    optimizer = bf.GossipOptimizer(
        torch.optim.SGD(model), model, compression=compression, broadcast=False
    )
    for step in range(500):
        optimizer.step()
        if step % 20 == 0 and bf.consensus_distance(model) < 1e-9:
            break
    assert bf.consensus_distance(model) < 1e-6


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", ["int8", "sign", "top_k"])
def test_choco_does_not_disturb_a_layer_that_is_thawed(compression):
    torch.manual_seed(0)
    model = torch.nn.Linear(9, 9)
    weight = model.weight.requires_grad_(False).clone()
    inner = torch.optim.SGD(model.parameters())
    optimizer = bf.GossipOptimizer(inner, model, compression=compression)
    for step in range(6):
        model.weight.requires_grad_(step > 2)
        optimizer.step()
    assert torch.equal(model.weight, weight)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compression", [*CASTS, torch.bfloat16])
@pytest.mark.parametrize("schedule", [topology.base_k(3), topology.one_peer_exponential(3)])
def test_a_cast_keeps_the_mean(compression, schedule):
    distance, drift = gossip(Problem(topology=schedule, start=waves(), compression=compression), 60)
    assert distance < 2**-8
    assert drift < 1e-14


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_updates_below_the_precision_of_the_wire_add_up(compression):
    problem = Problem(
        topology=None, start=[1.0], lr=1, compression=compression, dtype=torch.float32
    )
    problem.x.grad = torch.tensor([-3 * 2.0**-14 * (bf.rank() == 0)])
    for _ in range(512):
        problem.optimizer.step()
    x = problem.run()
    assert x.mean() == pytest.approx(1 + 2**-5, abs=1e-5)
    assert np.abs(x - x.mean()).max() < 2**-7


@pytest.mark.ranks(2)
def test_float16_does_not_overflow():
    problem = Problem(topology=None, start=[1e6 * bf.rank()], compression="float16")
    problem.optimizer.step()
    assert problem.run().tolist() == [[65504 / 2], [1e6 - 65504 / 2]]


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize(
    ("compression", "dtype", "expected"),
    [
        (None, torch.float32, 409_600),
        ("bfloat16", torch.float32, 204_800),
        ("float16", torch.float64, 204_800),
        ("float16", torch.bfloat16, 204_800),
        ("int8", torch.float32, 102_800),
        ("sign", torch.float32, 19_200),
        ("sign", torch.bfloat16, 19_200),
        ("top_k", torch.float32, 81_920),
    ],
)
def test_the_counter_reports_each_message(compression, dtype, expected):
    problem = Problem(topology=None, start=waves(102_400), compression=compression, dtype=dtype)
    problem.advance()
    before = bf.bytes_sent()
    problem.advance(3)
    assert bf.bytes_sent() - before == 3 * expected


@pytest.mark.ranks(4)
def test_the_counter_covers_collectives():
    before = bf.bytes_sent()
    bf.allreduce(torch.zeros(2**20))
    assert bf.bytes_sent() - before == pytest.approx(1.5 * 2**22, abs=100)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "algorithm",
    ["exact_diffusion", "gradient_tracking", "overlap_gradient_push", "clipped_gossip"],
)
def test_other_algorithms_send_half_in_bfloat16_and_end_near_the_same(algorithm):
    results = []
    for compression in None, "bfloat16":
        options = {"start": waves(10_000), "compression": compression, "dtype": torch.float32}
        problem, before = Problem(algorithm, None, **options), bf.bytes_sent()
        problem.advance(100).optimizer.state_dict()
        bf.barrier()
        results.append((bf.bytes_sent() - before, problem.run()))
    (full, exact), (half, rounded) = results
    assert half / full == pytest.approx(0.5, abs=0.01)
    np.testing.assert_allclose(rounded, exact, rtol=0, atol=0.02)


@pytest.mark.ranks(3)
def test_a_cast_follows_assigned_weights_that_sum_to_one():
    model = Probe()
    optimizer, source = model.wrapped(compression="bfloat16"), (bf.rank() - 1) % 3
    # The other in-neighbour of the static graph is declined.
    optimizer.self_weight, optimizer.src_weights = 0.75, {source: 0.25}
    assert mixed_once(model, optimizer)[source] == 0.25
    optimizer.self_weight = 0.5
    with pytest.raises(ValueError, match=r"compression needs weights that sum to 1.* 0\.75"):
        mixed_once(model, optimizer)
    optimizer.communication_type = bf.CommunicationType.allreduce
    with pytest.raises(ValueError, match="needs communication_type neighbor_allreduce or empty"):
        mixed_once(model, optimizer)
    optimizer.communication_type = bf.CommunicationType.empty
    mixed_once(model, optimizer)
    assert model.is_unmixed()
    assert everyones(model.x).sum() == 3


@pytest.mark.thorough
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", ["int8", "sign", "top_k"])
@pytest.mark.parametrize("kept", [0.5, 0.3, 0.1])
def test_default_step_sizes_suit_lopsided_tensors_and_weights(compression, kept):
    graph = topology.Schedule.from_matrix([[kept, 1 - kept], [1 - kept, kept]])
    problem = Problem(topology=graph, start=np.zeros(256), compression=compression, lr=1)
    generator = torch.Generator().manual_seed(bf.rank())
    sizes = torch.where(torch.arange(256) % 64 == 0, 1, 1e-4).double()
    for _ in range(300):
        problem.x.grad = sizes * torch.randn(256, generator=generator)
        problem.optimizer.step()
    assert np.ptp(problem.run(), axis=0).max() < 100


@pytest.mark.ranks(4)
def test_a_step_size_for_signs_that_can_diverge_is_refused():
    with pytest.raises(ValueError, match=r"can diverge on this graph; .* below 0\.75"):
        Problem(topology=topology.ring(4), compression=Sign(0.9))
