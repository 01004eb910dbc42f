"""Loops that differ in the model."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from training.loops import STEPS, clip, loop, loss_of, network, train, trained, wrapped_sgd


@loop
def bare_linear(job):
    return trained(job, job.randomized(nn.Linear(4, 2)))


@loop
def layer_used_twice(job):
    layer = job.randomized(nn.Linear(4, 4))
    return trained(job, nn.Sequential(layer, nn.Tanh(), layer))


@loop
def attention(job):
    layer = nn.TransformerEncoderLayer(4, nhead=2, dim_feedforward=6, dropout=0)
    return trained(job, job.randomized(layer), shape=(3, 2, 4))


@loop
def recurrent(job):
    model = job.randomized(nn.LSTM(4, 3))
    return trained(job, model, lambda inputs: model(inputs)[0])


@loop
def batch_norm(job):
    """Each rank keeps its own running statistics."""
    return trained(job, job.randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))


@loop(one_parameter=False, one_memory=True)
def tied(job, by_memory):
    model = network(job)
    model[2].weight = nn.Parameter(model[0].weight.data.t()) if by_memory else model[0].weight
    return trained(job, model)


@loop
def frozen(job):
    model = network(job)
    model[0].requires_grad_(False)
    return trained(job, model)


@loop(set_to_none=True, set_to_zero=False)
def frozen_and_thawed_midway(job, set_to_none):
    model = network(job)
    model[0].requires_grad_(False)
    optimizer = wrapped_sgd(job, model)
    for first, second in (False, True), (True, False), (True, True):
        model[0].requires_grad_(first)
        model[2].requires_grad_(second)
        for _ in range(3):
            loss = loss_of(job, model.forward if job.is_last else model)
            optimizer.zero_grad(set_to_none)
            job.backward(loss)
            clip(model)
            job.step(optimizer)
    return model


@loop(on_all_ranks=False, on_some_ranks=True)
def unused(job, is_used_by_some):
    model = job.randomized(nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    optimizer = wrapped_sgd(job, model)
    for step in range(STEPS):
        depth = 1 + (step + job.rank) % 3 * is_used_by_some * (step != 4)
        train(job, optimizer, nn.Sequential(*model[:depth]), 1, lambda: clip(model))
    return model


@loop
def submodules_called_directly(job):
    model = network(job)
    return trained(job, model, model if job.is_last else lambda x: model[2](model[0](x).tanh()))


@loop
def mixed_dtypes(job):
    dtypes = torch.float64, torch.bfloat16, torch.float32, torch.float16, torch.complex128
    model = nn.ParameterList(job.random(4, 4, dtype=dtype) / 2 for dtype in dtypes * 2)
    return trained(job, model, lambda x: torch.cat([(x.to(w.dtype) @ w).abs() for w in model]))


@loop
def bfloat16(job):
    return trained(job, network(job, torch.bfloat16), dtype=torch.bfloat16)


@loop(before_wrapping=0, midway=3)
def channels_last(job, steps_before):
    model = job.randomized(nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Conv2d(4, 2, 2)))
    if not steps_before:
        model.to(memory_format=torch.channels_last)
    optimizer = wrapped_sgd(job, model)
    train(job, optimizer, model, steps_before, shape=(2, 3, 4, 4))
    train(job, optimizer, model.to(memory_format=torch.channels_last), shape=(2, 3, 4, 4))
    return model


@loop
def converted_after_wrapping(job):
    model = network(job, torch.float32)
    optimizer = wrapped_sgd(job, model)
    train(job, optimizer, model.double(), before_step=lambda: clip(model))
    return model


@loop
def odd_layouts(job):
    """A parameter with gaps, a transposed one, a scalar and an empty one."""
    model = network(job)
    model.register_buffer("whole", job.random(4, 8))
    model[0].weight = nn.Parameter(model.whole[:, ::2])
    model[2].weight = nn.Parameter(job.random(4, 4).t())
    model.gain, model.nothing = nn.Parameter(job.random()), nn.Parameter(job.random(0, 2))
    return trained(job, model, lambda x: model(x) * model.gain.tanh() + model.nothing.sum())


@loop
def transposed_in_place_midway(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    train(job, optimizer, model)
    model[0].weight.data = model[0].weight.data.t()
    train(job, optimizer, model)
    return model


class LazyLinear(nn.LazyLinear):
    def reset_parameters(self):
        """The simulated ranks would race for torch's one generator."""
        if not self.has_uninitialized_params() and self.in_features:
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)


@loop(no_dry_run=False, dry_run=True)
def lazy(job, has_dry_run):
    model = nn.Sequential(LazyLinear(3), nn.Tanh(), LazyLinear(2)).double()
    optimizer = wrapped_sgd(job, model)
    if has_dry_run:
        model(job.random(1, 4))
        job.randomized(model)
    train(job, optimizer, model, before_step=lambda: clip(model))
    return model


@loop
def forward_that_changes_parameters(job):
    model = job.randomized(nn.Sequential(nn.Embedding(5, 4, max_norm=0.5), nn.Linear(4, 4)))
    return trained(job, model, lambda _: model(torch.arange(5)))


@loop(plain=False, reentrant=True)
def checkpointing(job, reentrant):
    """Backward reaches the last layer in two separate segments, and nothing outside of one."""
    model = network(job)
    optimizer = wrapped_sgd(job, model, every=2)

    def forward(inputs):
        hidden = checkpoint(model, inputs.requires_grad_(), use_reentrant=reentrant)
        return checkpoint(model[2], hidden.tanh(), use_reentrant=reentrant)

    for _ in range(STEPS):
        optimizer.zero_grad()
        job.backward(loss_of(job, forward))
        job.backward(loss_of(job, forward))
        clip(model)
        job.step(optimizer)
    return model


@loop(before_wrapping=True, after_wrapping=False)
def compiled(job, is_first):
    model = network(job)
    forward = job.compile(model) if is_first else model
    optimizer = wrapped_sgd(job, forward)
    train(job, optimizer, forward if is_first else job.compile(model), STEPS, lambda: clip(model))
    return model


@loop
def compiled_with_backward_and_step(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)

    @job.compile
    def step(inputs):
        optimizer.zero_grad()
        job.backward(model(inputs).square().mean())
        job.step(optimizer)

    for _ in range(STEPS):
        step(job.random(5, 4))
    return model
