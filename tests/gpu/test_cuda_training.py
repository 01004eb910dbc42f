"""Optimizers, and the helpers for models, on CUDA parameters."""

import gpus
import pytest
import stand_in
import torch
from torch import nn

import bluefog.torch as bf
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
