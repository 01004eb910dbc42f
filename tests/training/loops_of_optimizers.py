"""Loops that differ in the optimizer, and in how they drive it."""

import io
from functools import partial

import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from bluefog.torch import AccumAdam
from training.loops import STEPS, clip, loop, loss_of, network, sgd, train, wrapped_sgd

#: LBFGS and SparseAdam have loops of their own.
KINDS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


@loop(
    **KINDS,
    AccumAdam=partial(AccumAdam, window=2),
    fused_AdamW=partial(optim.AdamW, fused=True),
    fused_SGD=partial(optim.SGD, momentum=0.9, fused=True),
    foreach_Adam=partial(optim.Adam, amsgrad=True, foreach=True),
    foreach_SGD=partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
)
def optimizer(job, kind):
    # Muon takes only matrices.
    model = job.randomized(nn.Sequential(nn.Linear(4, 3, False), nn.Tanh(), nn.Linear(3, 4, False)))
    train(job, job.wrap(kind(model.parameters(), lr=0.05), model), model)
    return model


@loop(plain=None, line_search="strong_wolfe")
def lbfgs(job, search):
    """The ranks' own losses would have them call the closure unequally often."""
    model = job.randomized(nn.Linear(4, 4))
    job.broadcast(model)
    inner = optim.LBFGS(model.parameters(), lr=0.5, max_iter=4, line_search_fn=search)
    optimizer = job.wrap(inner, model)
    inputs, targets = job.random(9, 4) * (1 + job.rank), job.random(9, 4)

    def closure():
        optimizer.zero_grad()
        job.backward(loss := (model(inputs) - targets).square().mean())
        return loss

    for _ in range(3):
        job.step(optimizer, closure)
    return model


@loop(one_pass=(1, 1), local_steps=(1, 2), accumulating=(2, 2))
def closure(job, counts):
    passes, every = counts
    model = network(job)
    optimizer = wrapped_sgd(job, model, every)

    def evaluate():
        optimizer.zero_grad()
        for _ in range(passes):
            job.backward(loss := loss_of(job, model))
        return loss

    for _ in range(STEPS):
        job.step(optimizer, evaluate)
    return model


@loop(plain=False, scaled=True)
def sparse_adam(job, is_scaled):
    model = job.randomized(nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(2)))
    optimizer = job.wrap(optim.SparseAdam(model.parameters(), lr=0.1, eps=0.1), model)
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    for step in range(STEPS):
        optimizer.zero_grad()
        rows = torch.tensor([step, job.rank, job.rank])
        loss = sum(table(rows).square().sum() for table in model[: 1 + job.is_last])
        job.backward(scaler.scale(loss))
        job.step(optimizer, scaler=scaler)
        scaler.update()
    return model


@loop(before_wrapping=(True, False), after_wrapping=(False, True), both=(True, True))
def scheduler(job, when):
    model = network(job)
    inner = sgd(model.parameters())
    schedulers = [lr_scheduler.OneCycleLR(inner, 0.2, total_steps=9)] if when[0] else []
    optimizer = job.wrap(inner, model)
    schedulers += [lr_scheduler.ExponentialLR(optimizer, 0.7)] if when[1] else []
    for _ in range(STEPS):
        train(job, optimizer, model, steps=1)
        # This replaces the groups, which the schedulers must still reach.
        optimizer.load_state_dict(optimizer.state_dict())
        for each in schedulers:
            each.step()
    return model


@loop
def clipping(job):
    model = network(job)
    train(job, wrapped_sgd(job, model), model, before_step=lambda: clip(model))
    return model


@loop(undeclared=(3, 1), declared=(3, 3), local_steps=(1, 3), both=(2, 4), uneven=(2, 3))
def accumulation(job, counts):
    passes, every = counts
    model = network(job)
    optimizer = wrapped_sgd(job, model, every)
    for _ in range(2 * STEPS):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(passes):
            job.backward(loss_of(job, model))
        clip(model)
        job.step(optimizer)
    return model


@loop
def forward_after_backward(job):
    """It looks like the start of the second pass, and so of an exchange."""
    model = network(job)
    optimizer = wrapped_sgd(job, model, every=2)
    train(job, optimizer, model, steps=2 * STEPS, before_step=lambda: loss_of(job, model))
    return model


@loop
def rank_without_a_batch(job):
    model = network(job)
    optimizer = wrapped_sgd(job, model)
    for step in range(STEPS):
        optimizer.zero_grad()
        job.backward(None if job.is_last and step % 2 else loss_of(job, model))
        job.step(optimizer)
    return model


def train_scaled(job, model, inner, forward, unscale, dtype):
    """The last rank overflows in the third step. Returns the model with the final scale."""
    optimizer = job.wrap(inner, model)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(job, forward, dtype=dtype)
        job.backward(scaler.scale(loss * (torch.inf if job.is_last and step == 2 else 1)))
        if unscale:
            scaler.unscale_(optimizer)
            clip(model)
        job.step(optimizer, scaler=scaler)
        scaler.update()
    model.register_buffer("scale", torch.tensor(scaler.get_scale()))
    return model


@loop(plain=(False, False), unscale=(True, False), fused=(False, True), fused_unscale=(True, True))
def grad_scaler(job, options):
    unscale, fused = options
    model = network(job)
    inner = optim.Adam(model.parameters(), lr=0.05, eps=0.1, fused=fused)
    return train_scaled(job, model, inner, model, unscale, torch.float64)


@loop(plain=False, unscale=True)
def autocast(job, unscale):
    model = network(job, torch.float32)
    forward = torch.autocast("cpu", torch.float16)(model.__call__)
    return train_scaled(job, model, sgd(model.parameters()), forward, unscale, torch.float32)


@loop(own_halves=False, whole_model=True)
def two_optimizers(job, share_model):
    model = network(job)
    first = job.wrap(sgd(model[0].parameters()), model if share_model else model[0])
    second = job.wrap(optim.Adam(model[2].parameters()), model if share_model else model[2])
    for _ in range(STEPS):
        model.zero_grad()
        job.backward(loss_of(job, model))
        clip(model)
        job.step(first)
        job.step(second)
    return model


@loop
def optimizer_per_head(job):
    """Backward reaches the optimizers in another order on each rank, or misses the first."""
    model = job.randomized(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]))
    optimizers = [wrapped_sgd(job, head) for head in model]
    forward = nn.Sequential(*(model[i] for i in [(0, 1), (1, 0), (1,)][job.rank % 3]))
    for _ in range(STEPS):
        model.zero_grad()
        job.backward(loss_of(job, forward))
        for optimizer in optimizers:
            job.step(optimizer)
    return model


@loop
def plain_optimizer_for_a_part(job):
    model = network(job)
    plain = optim.SGD(model[0].parameters(), lr=0.1, fused=True)

    def step_plain():
        plain.step()
        plain.zero_grad()

    train(job, job.wrap(sgd(model[2].parameters()), model), model, before_step=step_plain)
    return model


@loop(plain=False, freezing_and_clamping=True)
def gan(job, is_wasserstein):
    generator, critic = network(job), network(job)
    generating, judging = wrapped_sgd(job, generator), wrapped_sgd(job, critic)
    for _ in range(STEPS):
        critic.requires_grad_(True)
        for _ in range(3 if is_wasserstein else 1):
            for parameter in critic.parameters() if is_wasserstein else ():
                parameter.data.clamp_(-0.4, 0.4)
            judging.zero_grad()
            fake = generator(job.random(5, 4))
            job.backward(loss_of(job, critic))
            job.backward(critic(fake.detach()).square().mean())
            job.step(judging)
        critic.requires_grad_(not is_wasserstein)
        generating.zero_grad()
        job.backward((critic(fake) - 1).square().mean())
        job.step(generating)
    return nn.ModuleList([generator, critic])


@loop(every_step=1, between_exchanges=2)
def resuming(job, every):
    """The simulation never stops."""

    def build(model):
        optimizer = job.wrap(optim.Adam(model.parameters(), lr=0.05), model, every)
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8)

    parts = build(network(job))
    for step in range(2 * STEPS):
        if job.is_real and step == 3:
            torch.save([part.state_dict() for part in parts], file := io.BytesIO())
            parts = build(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double())
            for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(state)
        model, optimizer, scheduler = parts
        train(job, optimizer, model, steps=1)
        scheduler.step()
    return model


@loop
def add_param_group(job):
    model, head = network(job), network(job)
    optimizer = wrapped_sgd(job, model)
    train(job, optimizer, model, steps=3)
    optimizer.add_param_group({"params": head.parameters(), "lr": 0.03})
    whole = nn.Sequential(model, head)
    train(job, optimizer, whole, before_step=lambda: clip(whole))
    return whole
