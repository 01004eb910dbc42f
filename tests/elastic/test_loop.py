"""`bf.steps` and `ElasticSampler` while the members stay, and the plan by itself."""

import itertools
import random
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import bluefog.torch as bf
from bluefog._process.settings import Settings, read_settings
from bluefog._process.start import _limits
from bluefog.torch._elastic.plan import Counts, Plan
from elastic.open_jobs import OpenJob, ending, training


def wrapped(algorithm="drift_corrected"):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    return model, bf.GossipOptimizer(inner, model, algorithm=algorithm)


def learn(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 2) + bf.rank())[0].sum().backward()
    optimizer.step()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "algorithm", ["drift_corrected", "push_sum", "overlap_gradient_push", "one_bit_gossip"]
)
def test_the_loop_ends_with_the_mean_on_every_rank(algorithm):
    model, optimizer = wrapped(algorithm)
    for _ in range(2):
        seen = []
        for step in bf.steps(5, model, optimizer):
            seen.append(step)
            learn(model, optimizer)
            bf.barrier()
            with bf.averaged(model):
                mean = model.state_dict()
        assert seen == [0, 1, 2, 3, 4]
        torch.testing.assert_close(model.state_dict(), mean)
        assert bf.consensus_distance(model) == 0


@pytest.mark.ranks(2)
def test_the_loop_resumes_and_its_checkpoint_is_an_ordinary_one(tmp_path):
    model, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def loop(total, **state):
        return bf.steps(total, model, optimizer, checkpoint=tmp_path, every=3, **state)

    for step in loop(10, scheduler=scheduler):
        learn(model, optimizer)
        scheduler.step()
        if step == 7:
            break
    assert bf.load_checkpoint(tmp_path, model, None)["step"] == 6
    with pytest.raises(bf.CheckpointError, match="has no 'other'"):
        next(loop(10, other=scheduler))
    assert [(step, scheduler.last_epoch) for step in loop(8, scheduler=scheduler)] == [
        (6, 6),
        (7, 6),
    ]
    with pytest.raises(ValueError, match="would resume there and take no step"):
        loop(8)
    assert list(loop(9)) == [8]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.ranks(2)
def test_a_save_that_fails_on_the_way_does_not_end_the_loop(tmp_path):
    model, state = torch.nn.Linear(1, 1), torch.optim.SGD([torch.ones(1)])

    def run():
        for step in bf.steps(4, model, None, checkpoint=tmp_path, every=1, state=state):
            state.param_groups[0]["odd"] = object() if (bf.rank(), step) == (1, 2) else None

    with pytest.warns(UserWarning, match="step 3 is not saved, .* on rank 1"):
        run()
    assert bf.load_checkpoint(tmp_path, model, None)["step"] == 4


@pytest.mark.ranks(2)
def test_a_loader_with_workers_that_starts_inside_the_loop_outlasts_a_short_epoch():
    sampler, own = bf.ElasticSampler(range(8)), []
    batches = itertools.chain(DataLoader(range(8), 4, sampler=sampler, num_workers=1))
    for _ in bf.steps(3, torch.nn.Linear(1, 1), None, sampler=sampler):
        own += next(batches).tolist()
    assert sorted(itertools.chain(*bf.allgather_object(own))) == sorted([*range(8)] * 3)


@pytest.mark.ranks(2)
def test_bad_arguments_of_the_loop(tmp_path):
    class Unsavable(torch.optim.SGD):
        def state_dict(self):
            return {"thing": object()}

    (model, optimizer), sampler = wrapped(), bf.ElasticSampler(range(4))
    unsavable = Unsavable(model.parameters())
    for error, message, total, options in [
        (TypeError, "total must be an integer", 1e4, {}),
        (ValueError, "needs checkpoint=folder", 1, {"every": 1}),
        (ValueError, "every must be at least 1", 1, {"every": 0, "checkpoint": tmp_path}),
        (TypeError, "epoch is a int, but bf.steps can keep only", 1, {"epoch": 3}),
        (ValueError, "one ElasticSampler, but a and b", 1, {"a": sampler, "b": sampler}),
        (ValueError, "use another keyword", 1, {"step": sampler, "checkpoint": tmp_path}),
        (bf.CheckpointError, "cannot save", 1, {"odd": unsavable, "checkpoint": tmp_path}),
        (bf.MismatchError, "on rank 0 the loop has 1 steps", 1 + bf.rank(), {}),
    ]:
        with pytest.raises(error, match=message):
            next(bf.steps(total, model, optimizer, **options))
    with pytest.raises(RuntimeError, match="inside another"):
        [list(bf.steps(1, model, optimizer)) for _ in bf.steps(2, model, optimizer)]
    with pytest.raises(RuntimeError, match="take one batch in each step"):
        [list(sampler) for _ in bf.steps(1, model, optimizer, sampler=sampler)]


def test_an_open_job_refuses_an_optimizer_that_the_loop_lacks(tmp_path):
    code = training().replace("total, model, optimizer,", "total, model, None,")
    with OpenJob(tmp_path, code) as job:
        status, errors = ending(job.bfrun("-np 1 --min-np 1 --max-np 2"))
    assert (status, "but was not passed to it" in errors) == (1, True), errors


@pytest.mark.ranks(1, 3)
def test_outside_the_loop_the_sampler_gives_one_epoch_at_a_time():
    sampler = bf.ElasticSampler(range(10), seed=3)
    next(iter(sampler))
    epochs = [list(sampler) for _ in range(2)]
    assert (sampler.epoch, epochs[0] != epochs[1]) == (2, True)
    for own in epochs:
        assert len(own) == len(sampler) == -(-10 // bf.size())
        assert set(itertools.chain(*bf.allgather_object(own))) == set(range(10))
    sampler.set_epoch(1)
    assert list(sampler) == epochs[1]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("workers", [0, 1])
def test_inside_the_loop_epochs_follow_one_another_without_a_gap(workers):
    """The dataset's end falls inside a batch, and the second loop has a new iterator."""
    sampler, model, own = bf.ElasticSampler(range(50)), torch.nn.Linear(1, 1), []
    loader = DataLoader(range(50), 2, sampler=sampler, num_workers=workers)
    for total in 10, 15:
        for step in bf.steps(total, model, None, sampler=sampler):
            batches = batches if step else iter(loader)  # noqa: F821
            own += next(batches).tolist()
    assert sorted(itertools.chain(*bf.allgather_object(own))) == sorted([*range(50)] * 3)


@pytest.mark.parametrize("seed", range(20))
def test_plans_give_out_every_position_once(seed):
    rng, plan, trained = random.Random(seed), Plan(ranks=[0]), []
    for _ in range(30):
        counts = {}
        for rank in plan.ranks:
            done = rng.randrange(6)
            counts[rank] = Counts(done, done + rng.randrange(4))
            trained += [plan.position(rank, count) for count in range(done)]
        plan = plan.successor(counts, sorted(rng.sample(range(6), rng.randint(1, 6))))
        held = itertools.chain(*plan.held.values())
        assert sorted([*trained, *held, *plan.backlog]) == list(range(plan.cursor))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MAX_NP": "4"}, "need BLUEFOG_MIN_NP"),
        ({"MIN_NP": "1", "MAX_NP": "4"}, "needs BLUEFOG_PORT"),
        ({"MIN_NP": "1", "PORT": "7000"}, "needs BLUEFOG_SECRET"),
        ({"MIN_NP": "3"}, "is 3, but the job starts with 2"),
        ({"MIN_NP": "1", "MAX_NP": "1", "PORT": "1", "SECRET": "s"}, "is 1, but the job starts"),
        ({"JOIN": "gpu1"}, "must be HOST:PORT"),
        ({"JOIN": "gpu1:70000"}, "must be HOST:PORT"),
        ({"EVICTION_TIMEOUT": "0"}, "a number of seconds from 2"),
    ],
)
def test_bad_variables(variables, message):
    with pytest.raises(ValueError, match=message):
        _limits(read_settings({f"BLUEFOG_{name}": it for name, it in variables.items()}), 2)


def test_the_addresses_to_join_and_the_eviction_timeout():
    assert read_settings({"BLUEFOG_JOIN": "a:1, [::1]:2"}).join == (("a", 1), ("::1", 2))
    assert [Settings(timeout=it).eviction() for it in (0.1, 4, 1800)] == [2, 4, 10]
