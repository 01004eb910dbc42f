"""Optimizers, and the helpers for models, on CUDA parameters."""

from contextlib import nullcontext, suppress

import gpus
import pytest
import stand_in
import torch
from arrays import counting
from torch import nn

import bluefog.torch as bf
from bluefog.topology import base_k, hierarchical
from bluefog.torch.algorithms import PeriodicGlobalAveraging
from operands import CUDA, TWO_PER_MACHINE, raises
from training.jobs import RealJob, simulate
from training.probes import Probe, mixed_once
from training.recipes import RECIPES


def network(job, device):
    """It has buffers, tied weights, a layout that is not contiguous, and two dtypes."""
    layers = [
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3),
        nn.Flatten(),
        *(nn.Linear(12, 12) for _ in "ab"),
    ]
    model = job.randomized(nn.Sequential(*layers)).to(device, memory_format=torch.channels_last)
    model[4].weight = model[3].weight
    model.gain = nn.Parameter(job.random(3, dtype=torch.float32).to(device))
    return model


def train(job):
    device = gpus.device() if job.is_real else "cpu"
    model = network(job, device)
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), model)
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(job.random(4, 2, 3, 3).to(device)).square().mean() + model.gain.square().sum()
        if job.is_real:
            gpus.delay()
        job.backward(loss)
        job.step(optimizer)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.cuda
@pytest.mark.ranks(3, thorough=(2,), env=TWO_PER_MACHINE | {"BLUEFOG_FUSION_THRESHOLD": 1200})
@pytest.mark.parametrize("algorithm", RECIPES)
def test_every_algorithm_gives_what_its_equations_give(algorithm):
    result = train(RealJob(RECIPES[algorithm], bf.rank(), bf.size()))
    bf.barrier()
    torch.testing.assert_close(result, simulate(train, RECIPES[algorithm], bf.size())[bf.rank()])


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_the_helpers_for_models_keep_everything_on_its_own_gpu():
    model = network(RealJob(None, bf.rank(), bf.size()), gpus.device())
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01), foreach=False)
    for _ in range(bf.rank() + 1):
        model(CUDA.tensor(torch.rand(4, 2, 3, 3).numpy())).sum().backward()
        optimizer.step()
    assert bf.consensus_distance(model) > 1
    with bf.averaged(model):
        assert bf.consensus_distance(model) < 1e-6
        assert model[1].num_batches_tracked.item() == 2
    bf.broadcast_parameters(model.state_dict(), 1)
    bf.broadcast_optimizer_state(optimizer, 1)
    assert bf.consensus_distance(model) < 1e-6
    state = optimizer.state[model[0].weight]
    assert (state["step"].item(), state["exp_avg"].device) == (2, gpus.device())
    torch.testing.assert_close(bf.allreduce(state["exp_avg"]), state["exp_avg"])


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "adapt_with_combine"])
def test_a_failure_on_the_gpu_leaves_the_own_parameters_and_the_ranks_in_step(algorithm):
    model = Probe()
    optimizer = model.wrapped(algorithm=algorithm)
    for _ in range(3):
        assert mixed_once(model, optimizer) == [0.5, 0.5]
    optimizer.synchronize()
    bf.barrier()
    if bf.rank() == 0:
        stand_in.inject("async", 6)
    # Which of the two raises depends on how soon the failure is noticed.
    with raises(bf.DeviceError, "optimizer", "bucket0", "the GPU work of rank 0 failed"):
        mixed_once(model, optimizer)
        optimizer.synchronize()
    assert model.is_unmixed()
    bf.barrier()
    assert mixed_once(model, optimizer) == [0.5, 0.5]


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2, 4, env=TWO_PER_MACHINE)
def test_after_a_failure_on_the_gpu_the_corrections_add_up_to_zero_again():
    model = torch.nn.Linear(70, 1, bias=False)
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    errors = 0
    for step in range(10):
        model.weight.grad = torch.linspace(0, 1 + bf.rank(), 70)[None]
        if (step, bf.rank()) == (3, 0):
            stand_in.inject("async", 6)
        for action in optimizer.step, optimizer.synchronize:
            try:
                action()
            except bf.DeviceError:
                errors += 1
        bf.barrier()
        assert model.weight.isfinite().all()
    # Another rank hears of it only if it has a transfer under way.
    assert (bf.rank() == 0) <= errors <= 2
    correction = optimizer._stepper.inner.drift._slabs[0].correction
    assert correction.abs().max() > 0.1
    assert bf.allreduce(correction).abs().max() < 1e-6


@pytest.mark.cuda
@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
def test_the_default_is_hierarchical_where_machines_have_several_gpus():
    def row(**options):
        model = Probe().to(gpus.device())
        return mixed_once(model, model.wrapped(**options))

    pair = [0.5 * (rank // 2 == bf.rank() // 2) for rank in range(4)]
    assert row() == row(algorithm="adapt_with_combine") == [0.25] * 4
    assert row(topology=base_k(4)) == row(compression="bfloat16") == pair
    with gpus.not_posing():
        model = Probe()
        assert mixed_once(model, model.wrapped()) == pair
    with nullcontext() if bf.rank() else gpus.not_posing():
        model = Probe().to(gpus.device() if bf.rank() else "cpu")
        assert mixed_once(model, model.wrapped()) == pair
    bf.set_topology(bf.RingGraph(4))
    assert sorted(row()) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
@pytest.mark.parametrize("group", range(3))
def test_a_failure_in_any_part_of_hierarchical_gossip_leaves_averages(group):
    model = torch.nn.ParameterList(torch.full([100], float(bf.rank())) for _ in range(3))
    inner = torch.optim.SGD(model.parameters(), 0)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="adapt_then_combine", broadcast=False)
    bf.allreduce(torch.ones(1))
    bf.barrier()
    if bf.rank() == 0:
        stand_in.inject("async", 6, skip=group)
    with suppress(bf.DeviceError):
        optimizer.step()
        optimizer.synchronize()
        assert bf.rank() > 1
    assert all(0 <= p.min() <= p.max() <= 3 for p in model)
    bf.barrier()
    optimizer.step()
    optimizer.synchronize()
    torch.testing.assert_close(model[1], bf.allreduce(model[1].detach()))


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "algorithm", ["adapt_then_combine", PeriodicGlobalAveraging], ids=["gossip", "mean"]
)
def test_a_bucket_that_could_not_be_packed_is_not_sent(algorithm):
    model = torch.nn.ParameterList(torch.full([100], 1000.0) for _ in range(3))
    algorithm = algorithm if isinstance(algorithm, str) else algorithm(period=1)
    inner = torch.optim.SGD(model.parameters(), 0)
    optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm)
    optimizer.step()
    optimizer.synchronize()
    bf.barrier()
    torch.nn.utils.vector_to_parameters(torch.full([300], float(bf.rank())), model.parameters())
    if bf.rank() == 1:
        stand_in.inject("cuLaunchKernel", 719)
    with raises(bf.DeviceError, "cuLaunchKernel returned 719"):
        optimizer.step()
        optimizer.synchronize()
    assert all((p == bf.rank()).all() for p in model)


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(3, env=TWO_PER_MACHINE)
def test_a_machine_of_one_rank_stays_on_nccl():
    model = Probe()
    optimizer = model.wrapped(topology=hierarchical(base_k(2)))
    with counting() as counts:
        rows = [mixed_once(model, optimizer) for _ in range(3)]
    assert rows[-1] == [[0.375, 0.375, 0.25], [0.25, 0.25, 0.5]][bf.rank() // 2]
    assert counts["nccl_bytes_sent"] > counts["bytes_down"] == 0
