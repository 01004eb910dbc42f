"""`backward_and_step`: under `overlap=True`, parts of the model step while backward runs."""

import copy
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType

import gpus
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import bluefog.torch as bf
from bluefog.topology import one_peer_exponential
from bluefog.torch.algorithms import AdaptThenCombine, DriftCorrected

WIDTH, DEPTH = 128, 8


class Network(nn.ModuleList):
    """Each layer is a stage. `call` runs a layer, given its number."""

    def __init__(self, call):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.call = call or (lambda model, number, x: model[number](x))

    def forward(self, x):
        for number in range(DEPTH):
            x = x + self.call(self, number, x).tanh()
        return x.sin().sum()


def adamw(model):
    """The usual two groups, whose order is not that of the passes."""
    weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    return optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], 0.01)


def build(overlap=True, call=None, inner=adamw, kind=DriftCorrected, change=None, **options):
    torch.manual_seed(0)
    model = Network(call)
    change and change(model)
    torch.manual_seed(bf.rank())
    return model, bf.GossipOptimizer(
        inner(model), model, algorithm=kind(overlap=overlap), **options
    )


def batch(model):
    return torch.randn(2, WIDTH, device=model[0].weight.device)


def train(model, optimizer, steps=4, is_fused=True, passes=1):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes - 1):
            model(batch(model)).backward()
        if is_fused:
            optimizer.backward_and_step(model(batch(model)))
        else:
            model(batch(model)).backward()
            optimizer.step()
        scheduler.step()
    return model


def flat(tensors):
    return torch.cat([it.detach().flatten() for it in tensors])


def outcome(is_fused, passes=1, **options):
    model = train(*build(is_fused, **options), is_fused=is_fused, passes=passes)
    return flat([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)])


def without_layers(model, number, x):
    """No rank uses layer 2, and one uses layer 5."""
    return x if number == 2 or (number == 5 and bf.rank()) else model[number](x)


def tie(model):
    model[6].weight = model[1].weight


def in_two_dtypes(model):
    model[1].double(), model[2].bfloat16(), model[5].bfloat16()


class Halving(optim.SGD):
    """It looks at all gradients at once."""

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        super().step()


class Clipping(DriftCorrected):
    def after_backward(self, step):
        nn.utils.clip_grad_norm_(step.parameters(), 0.5)


class Ignoring(torch.autograd.Function):
    """It gives its weight None for a gradient."""

    forward = staticmethod(lambda _, x, weight: x.clone())
    backward = staticmethod(lambda _, gradient: (gradient, None))


def without_a_gradient(model, number, x):
    return Ignoring.apply(x, model[5].weight) + model[5].bias if number == 5 else model[number](x)


def fused(model):
    return optim.AdamW(model.parameters(), 0.01, fused=True)


CASES = {
    "default": {},
    "directed": {"topology": one_peer_exponential(3)},
    "bfloat16": {"compression": "bfloat16"},
    "plain": {"kind": AdaptThenCombine, "drift_correction": False},
    "momentum": {"inner": lambda model: optim.SGD(model.parameters(), 0.01, 0.9, foreach=True)},
    "accumulation": {"passes": 2},
    "unused layers": {"call": without_layers},
    "tied weights": {"change": tie},
    "frozen": {"change": lambda model: model[3].requires_grad_(False)},
    "excluded": {"exclude": ["0", "4.bias"]},
    "not all in the optimizer": {"inner": lambda model: optim.Adam(list(model.parameters())[3:])},
    "several dtypes": {
        "change": in_two_dtypes,
        "call": lambda model, number, x: model[number](x.to(model[number].bias.dtype)).float(),
    },
    "recomputed": {
        "call": lambda model, number, x: checkpoint(model[number], x, use_reentrant=number % 2 > 0)
    },
    "None for a gradient": {"call": without_a_gradient},
    "a hook of the algorithm's": {"kind": Clipping},
    "local steps": {"num_steps_per_communication": 2},
    "another's optimizer": {"inner": lambda model: Halving(model.parameters(), 0.01)},
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_the_two_calls(case):
    assert torch.equal(outcome(True, **CASES[case]), outcome(False, **CASES[case]))


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["default", "bfloat16", "plain", "unused layers"])
def test_on_a_gpu_too(case):
    options = CASES[case] | {"change": lambda model: model.to(gpus.device())}
    assert torch.equal(outcome(True, **options), outcome(False, **options))


@pytest.mark.ranks(2)
def test_any_algorithm_takes_it():
    options = {"kind": lambda overlap: "gradient_allreduce"}
    assert torch.equal(outcome(True, **options), outcome(False, **options))


@pytest.mark.ranks(2)
def test_a_saved_state_goes_on_under_either_call():
    def resumed(first, second):
        model, optimizer = build()
        train(model, optimizer, 2, first)
        states = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model, optimizer = build()
        model.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
        return flat(train(model, optimizer, 2, second).parameters())

    assert torch.equal(resumed(True, False), resumed(False, True))


def test_the_transfer_hides_behind_backward():
    """A model's transfer takes a second, and the passes two. Only a third of that is forward."""

    def working(model, number, x):
        bf.simulate_work(2 / 3 / DEPTH)
        (y := model[number](x)).register_hook(lambda _: bf.simulate_work(4 / 3 / DEPTH))
        return y

    def seconds(overlap, is_fused):
        link = {"step_time": 0, "bandwidth": DEPTH * WIDTH * (WIDTH + 1) * 32}
        program = lambda: train(*build(overlap, working, broadcast=False), 10, is_fused)  # noqa: E731
        return bf.simulate(2, program, **link).seconds / 10

    assert seconds(True, True) < 2.25 < 2.5 < seconds(True, False) < 3 < seconds(False, False)


def correction_sum(optimizer):
    corrections = optimizer._stepper.inner.drift._slabs[0].correction
    assert corrections.abs().max() > 1e-3
    return bf.allreduce(corrections).abs().max()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layer", [0, 3, DEPTH - 1])
def test_after_an_error_in_backward_the_ranks_stay_in_step(layer):
    fails = []

    def fail(_):
        raise MemoryError

    def call(model, number, x):
        y = model[number](x)
        if number == layer and fails:
            y.register_hook(fail)
        return y

    model, optimizer = build(call=call)
    train(model, optimizer, 1)
    fails += [True] * bf.rank()
    with pytest.raises(MemoryError) if fails else nullcontext():
        train(model, optimizer, 1)
    fails.clear()
    assert [len(group["params"]) for group in optimizer.param_groups] == [DEPTH] * 2
    assert bf.consensus_distance(train(model, optimizer, 4)) < 1e-6
    assert correction_sum(optimizer) < 1e-5


@pytest.mark.ranks(2)
def test_a_nan_stays_on_its_rank():
    model, optimizer = build()
    train(model, optimizer, 1)
    if bf.rank():
        model[4].weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match=r"'4\.weight'") if bf.rank() else nullcontext():
        train(model, optimizer, 1)
    assert flat(model.parameters()).isfinite().all() == (bf.rank() == 0)


@pytest.mark.ranks(2)
def test_ranks_with_unequal_data_join():
    model, optimizer = build()
    train(model, optimizer, 1 + 2 * bf.rank())
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 0.01
    bf.join()
    assert bf.consensus_distance(train(model, optimizer, 1)) < 1e-6


@pytest.mark.ranks(2)
def test_a_second_gradient_is_refused():
    def twice(model, number, x):
        layer = model[DEPTH - 1 if number == 1 else number]
        return checkpoint(layer, x, use_reentrant=True) if number else layer(x)

    model, optimizer = build(call=twice)
    with pytest.raises(RuntimeError, match=r"again after its step had begun.*use_reentrant=False"):
        train(model, optimizer, 1)


@pytest.mark.ranks(2)
def test_bad_uses_change_nothing():
    model, optimizer = build()
    before = flat(model.parameters())
    with pytest.raises(TypeError, match="loss must be a tensor, not float"):
        optimizer.backward_and_step(0.5)
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        optimizer.backward_and_step(model[0](batch(model)))
    hook = optimizer.register_step_post_hook(lambda *_: None)
    with hook, pytest.raises(ValueError, match="step hooks"):
        optimizer.backward_and_step(model(batch(model)))
    assert torch.equal(flat(model.parameters()), before)
    assert bf.consensus_distance(train(model, optimizer, 1)) < 1e-6


def test_the_others_go_on_when_a_rank_dies_during_backward():
    def working(model, number, x):
        (y := model[number](x)).register_hook(lambda _: bf.simulate_work(1 / DEPTH))
        return y

    def program():
        model, optimizer = build(call=working)
        return bf.consensus_distance(train(model, optimizer, 6)), float(correction_sum(optimizer))

    results = bf.simulate(3, program, step_time=0, deaths={1: 2.6})
    assert max(*results[0], *results[2]) < 1e-5


@pytest.mark.ranks(2)
def test_a_frozen_layer_that_keeps_its_gradient_waits_for_backward():
    def result(is_fused):
        model, optimizer = build(inner=fused, kind=AdaptThenCombine, drift_correction=False)
        train(model, optimizer, 1, is_fused)[4].requires_grad_(False)
        optimizer.zero_grad = partial(optimizer.zero_grad, set_to_none=False)
        return flat(train(model, optimizer, 2, is_fused).parameters())

    assert torch.equal(result(True), result(False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("is_scheduler_first", [False, True])
def test_a_step_that_the_program_has_replaced_sees_the_gradients(is_inner, is_scheduler_first):
    def result(is_fused):
        model, optimizer = build()
        owner = optimizer._inner if is_inner else optimizer
        if is_scheduler_first:
            optim.lr_scheduler.ExponentialLR(owner, 0.9)
        step = owner.step

        @wraps(step)
        def clipping(_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            step()

        owner.step = MethodType(clipping, owner)
        return flat(train(model, optimizer, 2, is_fused).parameters())

    assert torch.equal(result(True), result(False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_all_of_torchs_optimizers_step_before_backward_has_ended(name):
    def inner(model):
        # Muon takes only matrices.
        optimizer = getattr(optim, name)([layer.weight for layer in model], 0.01)
        optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    options = {"inner": inner, "kind": AdaptThenCombine, "drift_correction": False}
    model, optimizer = build(**options)
    stepped = []
    model[0].weight.register_hook(lambda _: stepped.append(len(optimizer.state)))
    train(model, optimizer, 1)
    assert stepped[0] > 0
    assert torch.equal(outcome(True, inner=inner), outcome(False, inner=inner))


@pytest.mark.ranks(2, fresh=True, env={"GLOO_SOCKET_IFNAME": "lo"})
def test_beside_a_process_group_nothing_steps_before_backward_has_ended(tmp_path):
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=bf.rank(), world_size=2)
    model, optimizer = build(kind=AdaptThenCombine, drift_correction=False)
    stepped = []
    model[0].weight.register_hook(lambda _: stepped.append(len(optimizer.state)))
    train(model, optimizer, 1)
    torch.distributed.destroy_process_group()
    assert stepped == [0]


@pytest.mark.ranks(2)
def test_a_detached_use_after_the_step_raises():
    def call(model, number, x):
        return x @ model[7].weight.detach() + model[1](x) if number == 1 else model[number](x)

    model, optimizer = build(call=call, inner=fused, kind=AdaptThenCombine, drift_correction=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(model, optimizer, 1)
