"""Schedulers and other state across `join`, and checkpoints that are saved while a rank waits."""

import pytest
import torch
from torch.optim import lr_scheduler

import bluefog.torch as bf
from checkpoints.absences import among
from checkpoints.runs import filled, refused
from operands import TWO_PER_MACHINE
from training.recipes import RECIPES

each_algorithm = pytest.mark.parametrize("algorithm", ["adapt_then_combine", "gradient_allreduce"])


class Warmup(lr_scheduler.LRScheduler):
    """Its state holds a function and another scheduler."""

    def __init__(self, optimizer):
        self.factor, self.after = lambda n: (1 + n) / 4, lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return [0.1 * self.factor(self.last_epoch)]

    def step(self):
        self.after.step() if self.last_epoch >= 3 else super().step()


SCHEDULERS = {
    "holding_another": Warmup,
    "as_a_stage": lambda sgd: lr_scheduler.ChainedScheduler([Warmup(sgd)]),
    "cosine": lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 20),
    "before_its_first_drop": lambda sgd: lr_scheduler.StepLR(sgd, 6),
    "with_momentum": lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=20),
    "stages": lambda sgd: lr_scheduler.SequentialLR(
        sgd, [lr_scheduler.LinearLR(sgd), lr_scheduler.LinearLR(sgd, 1, 0.1, 9)], [3]
    ),
}


def new(algorithm="adapt_then_combine", lr=0.1, **options):
    model = filled(0)
    inner = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    return model, bf.GossipOptimizer(inner, model, algorithm=algorithm, **options)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, dtype=torch.float64)).backward()
    optimizer.step()


def settings(optimizer):
    return [optimizer.param_groups[0][name] for name in ("lr", "momentum")]


class Decay:
    """A scheduler that is not torch's."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.ranks(3)
@each_algorithm
@pytest.mark.parametrize(
    ("kind", "is_passed"), [*((it, False) for it in SCHEDULERS), ("cosine", True), ("own", True)]
)
def test_every_rank_follows_the_schedule_of_the_furthest(algorithm, kind, is_passed):
    make = SCHEDULERS.get(kind, Decay)
    model, optimizer = new(algorithm)
    alone = torch.optim.SGD(filled(0).parameters(), 0.1, momentum=0.5)
    scheduler, reference = make(optimizer), make(alone)
    for epoch in range(3):
        for batch in range(4):
            if batch < (bf.rank() + epoch) % 3 * 2:
                assert settings(optimizer) == settings(alone)
                step(model, optimizer)
                scheduler.step()
            alone.step()
            reference.step()
        bf.join(**{"scheduler": scheduler} if is_passed else {})
    assert settings(optimizer) == settings(alone)


@pytest.mark.ranks(3)
def test_objects_come_from_the_rank_with_the_most_steps_though_the_calls_are_equal():
    model, optimizer = new(num_steps_per_communication=100)
    average, plain = filled(bf.rank()), torch.optim.SGD(filled(0).parameters(), 1)
    scheduler = lr_scheduler.ExponentialLR(plain, 0.5)
    for _ in range([1, 3, 2][bf.rank()]):
        step(model, optimizer)
        plain.step()
        scheduler.step()
    bf.join(average=average, scheduler=scheduler)
    assert (average.bias.item(), scheduler.last_epoch, settings(plain)[0]) == (1, 3, 1 / 8)


@pytest.mark.ranks(3)
def test_a_copy_of_the_model_keeps_its_excluded_tensors():
    model, optimizer = new(exclude="bias")
    average = torch.optim.swa_utils.AveragedModel(model)
    average.module.load_state_dict(filled(bf.rank()).state_dict())
    for _ in range(bf.rank()):
        step(model, optimizer)
    bf.join(average=average)
    with bf.averaged(average):
        assert (average.module.weight[0, 0].item(), average.module.bias.item()) == (2, bf.rank())


@pytest.mark.ranks(3)
def test_without_an_optimizer_objects_come_from_the_last_rank():
    counter = Decay(None)
    for _ in range([1, 3, 2][bf.rank()]):
        bf.barrier()
        counter.count += 1
    assert (bf.join(counter=counter), counter.count) == (1, 3)
    with pytest.raises(bf.MismatchError, match=r"join on rank .*counter is a Decay"):
        bf.join(**{"counter": counter} if bf.rank() else {})


@pytest.mark.ranks(3)
def test_replicas_get_the_same_loss_scale():
    model, optimizer = new("gradient_allreduce")
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
    for steps in (bf.rank(), 1):
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, dtype=torch.float64))).backward()
            scaler.step(optimizer)
            scaler.update()
        bf.join()
    assert (scaler.get_scale(), bf.consensus_distance(model)) == (32, pytest.approx(0))


@pytest.mark.ranks(3)
@each_algorithm
@pytest.mark.parametrize("has_another", [False, True])
def test_a_schedule_that_join_cannot_reach_is_refused_at_the_next_step(algorithm, has_another):
    model, optimizer = new(algorithm)
    decay, _by_epoch = Decay(optimizer), has_another and lr_scheduler.StepLR(optimizer, 30)
    for _ in range(bf.rank()):
        step(model, optimizer)
        decay.step()
    bf.join()
    with pytest.raises(bf.MismatchError, match=r"learning rates differ after join: \{0: \(0.1,\)"):
        step(model, optimizer)


@pytest.mark.ranks(3)
def test_rates_that_follow_the_epoch_or_differ_on_purpose_are_left_alone():
    runs = new(), new(lr=0.1 + bf.rank())
    for epoch in range(3):
        for batch in range(1 + bf.rank()):
            runs[0][1].param_groups[0]["lr"] = 1 / (1 + epoch + batch / (1 + bf.rank()))
            for run in runs:
                step(*run)
        bf.join()
    assert settings(runs[1][1])[0] == 0.1 + bf.rank()


@pytest.mark.ranks(3)
def test_two_schedulers_of_one_class_must_be_named():
    model, optimizer = new()
    first, second = (lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.5, 0.25))
    for names in ({"first": first, "second": second}, {}):
        for _ in range(bf.rank()):
            step(model, optimizer)
            first.step()
            second.step()
        if names:
            bf.join(**names)
            assert (first.gamma, second.gamma, settings(optimizer)[0]) == (0.5, 0.25, 0.1 / 64)
    with pytest.raises(bf.MismatchError, match="several objects of type ExponentialLR"):
        bf.join()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("as_state", [False, True])
def test_a_checkpoint_saved_meanwhile_gives_each_rank_its_own_extra(tmp_path, as_state):
    model, optimizer = new()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for batch in range([1, 3, 3][bf.rank()]):
        step(model, optimizer)
        scheduler.step()
        if batch > 0:
            state = scheduler.state_dict()
            bf.save_checkpoint(tmp_path, model, optimizer, own=(bf.rank(), batch), scheduler=state)
    passed = scheduler.state_dict() if as_state else scheduler
    assert bf.join(scheduler=passed, own=(bf.rank(), batch), unused=lambda: 0) != 0
    extra = bf.load_checkpoint(tmp_path, model, optimizer)
    assert extra == {"own": (bf.rank(), batch), "scheduler": scheduler.state_dict()}
    assert settings(optimizer)[0] == 0.1 / 8
    step(model, optimizer)
    fewer = among([0, 2], lambda: bf.load_checkpoint(tmp_path, model, optimizer))
    assert bf.rank() == 1 or fewer["own"] == (1, 2)


@pytest.mark.ranks(3)
def test_a_save_is_refused_if_a_joined_rank_has_not_given_its_extra(tmp_path):
    model = filled(bf.rank())
    if bf.rank() > 0:
        bf.save_checkpoint(tmp_path, model, None)
        with refused(r"rank 0 waits in join, and has not given it 'seen'; call bf.join\(seen="):
            bf.save_checkpoint(tmp_path, filled(9), None, epoch=1, seen=5)
        assert bf.allgather_object(bf.rank()) == [1, 2]
    bf.join(epoch=1)
    assert (bf.load_checkpoint(tmp_path, model, None), model.bias.item()) == ({}, 1.5)


@pytest.mark.thorough
@pytest.mark.ranks(3, env=TWO_PER_MACHINE)
@pytest.mark.parametrize("algorithm", RECIPES)
def test_saving_meanwhile_does_not_disturb_the_ranks_that_work(tmp_path, algorithm):
    def trained(saves):
        model = filled(0)
        optimizer = RECIPES[algorithm].wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        for batch in range(6 * (bf.rank() > 0)):
            optimizer.zero_grad()
            model(torch.full((2,), bf.rank(), dtype=torch.float64)).backward()
            bf.save_checkpoint(tmp_path, model, optimizer, batch=batch) if saves else bf.barrier()
            optimizer.step()
            bf.barrier()  # On windows a rank that joins at once could drop out of the last mix.
        bf.join(batch=0)
        return model.weight[0, 0].item()

    assert trained(saves=True) == pytest.approx(trained(saves=False))
