"""Loops that do other things between their steps, or in the middle of one."""

import contextlib

import torch
from torch.utils.data import DataLoader

import bluefog.torch as bf
from training.loops import STEPS, clip, loop, loss_of, network, train, wrapped_sgd


@contextlib.contextmanager
def eval_mode(model):
    model.eval()
    yield
    model.train()


@loop(
    eval_mode=eval_mode,
    no_grad=lambda _: torch.no_grad(),
    inference_mode=lambda _: torch.inference_mode(),
    careless=contextlib.nullcontext,
)
def evaluation_on_one_rank(job, mode):
    model = network(job)
    optimizer = wrapped_sgd(job, model)

    def evaluate():
        if job.is_last:
            with mode(model):
                loss_of(job, model)

    for _ in range(STEPS):
        train(job, optimizer, model, steps=1, before_step=evaluate)
        evaluate()
    return model


@loop
def broadcasting_after_wrapping(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    for is_first in True, False:
        job.broadcast(model)
        if job.is_real and is_first:
            bf.broadcast_optimizer_state(optimizer, root_rank=0)
        train(job, optimizer, model, steps=4)
    return model


@loop
def other_operations_before_step(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)

    def communicate():
        if job.is_real:
            handle = bf.neighbor_allreduce_nonblocking(torch.ones(3))
            assert bf.allreduce(torch.ones(1), average=False) == job.size
            bf.barrier()
            bf.consensus_distance(model)
            with bf.averaged(model):
                model(torch.ones(4, dtype=torch.float64))
            assert torch.allclose(bf.wait(handle), torch.ones(3))

    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(job, model)
        communicate()
        job.backward(loss)
        communicate()
        job.step(optimizer)
    return model


@loop
def synchronizing_before_step(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        job.backward(loss_of(job, model))
        if job.is_real:
            optimizer.synchronize()
        clip(model)
        with optimizer.skip_synchronize() if job.is_real else contextlib.nullcontext():
            job.step(optimizer)
    return model


@loop
def writing_through_data_before_step(job):
    """Autograd's version counters do not see such a write."""
    model = network(job)
    train(job, wrapped_sgd(job, model), model, before_step=lambda: model[0].bias.data.mul_(0.5))
    return model


@loop
def gradient_penalty(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(job, model)
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        job.backward(loss + 0.1 * sum(slope.square().sum() for slope in slopes))
        job.step(optimizer)
    return model


@loop
def data_loader_workers(job):
    """The second epoch forks its worker while an exchange may be in flight."""
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    loader = DataLoader(job.random(12, 4), batch_size=3, num_workers=int(job.is_real))
    for _ in range(2):
        loss_of(job, model)
        for inputs in loader:
            optimizer.zero_grad()
            job.backward(model(inputs).square().mean())
            job.step(optimizer)
    return model
