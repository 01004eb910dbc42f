"""`overlap=True`: the mix goes on after `step()`, and the first use of a parameter waits for it."""

import copy
import gc
import io
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog.torch.algorithms import AdaptThenCombine, DriftCorrected


def build(overlap, model=None, kind=DriftCorrected, **options):
    torch.manual_seed(0)
    model = model() if model else nn.TransformerEncoderLayer(128, 2, 256, 0, batch_first=True)
    inner = optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(bf.rank())
    return model, bf.GossipOptimizer(inner, model, algorithm=kind(overlap=overlap), **options)


def train(model, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.randn(2, 3, 128))
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def flat(parameters):
    return torch.cat([p.detach().flatten() for p in parameters])


def is_waiting(model):
    return all(type(p) is not nn.Parameter for p in model.parameters())


def strided():
    model = nn.Linear(128, 8)
    model.weight = nn.Parameter(torch.randn(8, 256)[:, ::2])
    return model


@pytest.mark.ranks(3, transports=("auto", "tcp"))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "bfloat16"},
        {"kind": AdaptThenCombine, "drift_correction": False},
        {"num_steps_per_communication": 2},
        {"model": lambda: nn.LSTM(128, 128)},
        {"model": strided},
    ],
    ids=["default", "bfloat16", "plain", "local steps", "LSTM", "strided"],
)
def test_the_bits_are_those_without_it(options):
    ours, usual = (flat(train(*build(it, **options)).parameters()) for it in (True, False))
    assert torch.equal(ours, usual)


def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).values()


def averaged(model):
    with bf.averaged(model):
        return [flat(model.parameters())]


def halved(model):
    for p in model.parameters():
        p.data.mul_(0.5)
    return model.parameters()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "read",
    [
        saved,
        averaged,
        halved,
        lambda model: copy.deepcopy(model).parameters(),
        lambda model: pickle.loads(pickle.dumps(list(model.parameters()))),
        lambda model: model.double().parameters(),
        lambda model: torch._foreach_mul(list(model.parameters()), 2),
        lambda model: [torch.add(torch.zeros(()), other=p) for p in model.parameters()],
        lambda model: map(bf.allreduce, model.parameters()),
    ],
)
def test_whatever_comes_next_sees_the_mixed_values(read):
    expected = flat(read(train(*build(False), 1)))
    model = train(*build(True), 1)
    assert is_waiting(model)
    found = list(read(model))
    assert {type(it) for it in [*found, *model.parameters()]} <= {torch.Tensor, nn.Parameter}
    assert torch.equal(flat(found), expected)


@pytest.mark.ranks(2)
def test_synchronize_serves_views_that_were_made_earlier():
    expected = flat(train(*build(False), 1).parameters())
    model, optimizer = build(True)
    views = [p.detach() for p in model.parameters()]
    train(model, optimizer, 1)
    optimizer.zero_grad()
    assert is_waiting(model)
    optimizer.synchronize()
    assert torch.equal(flat(views), expected)


@pytest.mark.thorough
@pytest.mark.ranks(2)
def test_a_compiled_model_stays_compiled():
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    def result(overlap):
        model, optimizer = build(overlap, lambda: nn.Sequential(nn.Linear(128, 64), nn.Tanh()))
        return flat(
            train(torch.compile(model, backend=backend, fullgraph=True), optimizer).parameters()
        )

    with pytest.warns(UserWarning, match="under torch.compile, overlap=True cannot hide"):
        ours = result(True)
    assert len(calls) == 4
    assert torch.equal(ours, result(False))


@pytest.mark.ranks(2)
def test_a_gradient_that_has_not_waited_is_reported():
    model, optimizer = build(True, lambda: nn.Linear(128, 1, bias=False))
    train(model, optimizer, 1)
    model.weight.grad = torch.func.grad(lambda weight: weight.square().sum())(model.weight)
    with pytest.warns(UserWarning, match=r"call optimizer.synchronize\(\) before"):
        optimizer.step()


def test_a_simulated_rank_can_return_its_model():
    first, second = bf.simulate(2, lambda: train(*build(True), 1))
    assert torch.equal(flat(first.parameters()), flat(second.parameters()))


@pytest.mark.ranks(2)
def test_a_model_that_is_dropped_in_mid_mix_is_freed():
    parameter = weakref.ref(next(train(*build(True), 1).parameters()))
    bf.barrier()
    build(False)
    gc.collect()
    assert parameter() is None


@pytest.mark.ranks(2)
def test_subclasses_keep_their_own_arguments():
    @dataclass
    class Scaled(DriftCorrected):
        factor: float

    model = nn.Linear(1, 1)
    bf.GossipOptimizer(optim.SGD(model.parameters()), model, algorithm=Scaled(0.5)).step()
    assert not is_waiting(model)


class Working(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        bf.simulate_work(1 / 16)
        return x


def test_the_transfer_hides_behind_the_forward_pass():
    """Both take about a second."""

    def program(overlap):
        def model():
            return nn.Sequential(*(Working(128, 128) for _ in range(16)))

        options = {"drift_correction": False, "broadcast": False}
        train(*build(overlap, model, **options), 10)

    link = {"step_time": 0, "bandwidth": 16 * 128 * 129 * 32}
    ours, usual = (bf.simulate(2, program, it, **link).seconds for it in (True, False))
    assert ours < 12.5 < 19 < usual


@pytest.mark.ranks(2)
def test_ranks_with_unequal_data_join():
    model, optimizer = build(True)
    train(model, optimizer, 1 + 2 * bf.rank())
    bf.join()
    assert not is_waiting(model)
    assert bf.consensus_distance(train(model, optimizer, 1)) < 1e-6


@pytest.mark.ranks(2)
def test_bad_settings():
    with pytest.raises(ValueError, match=r"overlap=True\) does not work with Int8"):
        build(True, compression="int8")
    with pytest.raises(bf.MismatchError, match="overlap=True"):
        build(bool(bf.rank()))
    with pytest.raises(TypeError, match="overlap must be True or False"):
        DriftCorrected(overlap="never")
