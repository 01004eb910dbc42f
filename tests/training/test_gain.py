"""Adam's steps are about as long as under allreduce, however noisy a rank's gradients are."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog import topology

ADAM = partial(optim.Adam, betas=(0.9, 0.95))
WITH_GAIN = ["drift_corrected", "one_bit_gossip"]


def travel(inner, noise, options):
    """How far the mean goes down an even slope, after the first steps."""
    x = nn.Parameter(torch.zeros(2000))
    optimizer = bf.GossipOptimizer(inner([x], 0.01), nn.ParameterList([x]), **options)
    places = []
    for steps in (80, 40):
        for _ in range(steps):
            x.grad = 1 + noise * torch.randn(2000)
            optimizer.step()
        places.append(float(bf.allreduce(x.detach()).mean()))
    assert optimizer.param_groups[0]["lr"] == 0.01
    return places[0] - places[1]


def against_allreduce(inner=ADAM, noise=4, **options):
    ours, theirs = (
        bf.simulate(8, travel, inner, noise, it)[0]
        for it in (options, {"algorithm": "gradient_allreduce"})
    )
    return ours / theirs


@pytest.mark.parametrize("noise", [pytest.param(0.3, marks=pytest.mark.thorough), 4])
@pytest.mark.parametrize("algorithm", WITH_GAIN)
def test_adam_goes_about_as_far_as_under_allreduce(algorithm, noise):
    assert 0.85 < against_allreduce(noise=noise, algorithm=algorithm) < 1.15


def test_without_it_adam_goes_half_as_far():
    assert against_allreduce(drift_correction=False) < 0.5


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [{"topology": topology.complete(8)}, {"inner": optim.RMSprop}, {"inner": optim.SGD}],
    ids=["complete", "RMSprop", "SGD"],
)
def test_other_graphs_and_optimizers_go_as_far_too(options):
    assert 0.75 < against_allreduce(**options) < 1.15


@pytest.mark.ranks(4)
@pytest.mark.parametrize("algorithm", WITH_GAIN)
def test_ranks_with_the_same_batches_step_as_one_process_does(algorithm):
    own, alone = (nn.Parameter(torch.ones(100)) for _ in range(2))
    optimizer = bf.GossipOptimizer(optim.AdamW([own]), nn.ParameterList([own]), algorithm=algorithm)
    plain, random = optim.AdamW([alone]), torch.Generator().manual_seed(0)
    for _ in range(20):
        own.grad = alone.grad = torch.randn(100, generator=random)
        optimizer.step()
        plain.step()
    assert torch.equal(own, alone)


@pytest.mark.ranks(4)
def test_the_weight_decay_stays():
    x = nn.Parameter(torch.ones(2, 640, dtype=torch.float64))
    inner, rates = optim.AdamW([x], 0.01, weight_decay=0.5), []
    inner.register_step_pre_hook(lambda *_: rates.append(inner.param_groups[0]["lr"]))
    optimizer = bf.GossipOptimizer(inner, nn.ParameterList([x]))
    for _ in range(40):
        x.grad = torch.randn_like(x) * torch.tensor([[1], [0]])
        optimizer.step()
    assert rates[-1] > 0.011
    assert x[1].tolist() == pytest.approx([0.995**40] * 640)


@pytest.mark.parametrize("algorithm", WITH_GAIN)
def test_a_lone_survivor_has_no_gain(algorithm):
    def program():
        x, rates = nn.Parameter(torch.zeros(1000)), []
        inner = optim.Adam([x], 0.01)
        inner.register_step_pre_hook(lambda *_: rates.append(inner.param_groups[0]["lr"]))
        optimizer = bf.GossipOptimizer(inner, nn.ParameterList([x]), algorithm=algorithm)
        for _ in range(50):
            x.grad = torch.randn(1000)
            optimizer.step()
        return rates

    rates = bf.simulate(4, program, step_time=1, deaths=dict.fromkeys([1, 2, 3], 40))[0]
    assert max(rates) > 0.012
    assert rates[-1] == 0.01


@pytest.mark.ranks(2)
def test_a_state_without_a_gain_loads():
    x = nn.Parameter(torch.zeros(3))
    optimizer = bf.GossipOptimizer(optim.Adam([x]), nn.ParameterList([x]))
    x.grad = torch.ones(3)
    optimizer.step()
    state = optimizer.state_dict()
    del state["gossip"]["drift"]["gain"]
    optimizer.load_state_dict(state)
    assert optimizer.state_dict()["gossip"]["drift"]["gain"]["correlation"] == 1
