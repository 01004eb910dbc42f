"""`simulate`: a job's ranks as threads, in simulated time."""

import contextlib
import copy
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog.torch.algorithms import ALGORITHMS
from operands import raises


def training(algorithm="drift_corrected", steps=8, kind=torch.optim.SGD, seeds=True):
    bf.init()
    if seeds:
        torch.manual_seed(bf.rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer = bf.GossipOptimizer(kind(model.parameters(), 0.02), model, algorithm=algorithm)
    for _ in range(steps):
        x = torch.randn(8, 4) + bf.rank() / bf.size()
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.ranks(5)
def test_it_gives_the_bits_and_the_bytes_of_a_real_job():
    for arguments in ("drift_corrected", 8, torch.optim.AdamW), ("gradient_allreduce",):
        sent = bf.bytes_sent()
        real = bf.allgather_object((training(*arguments), bf.bytes_sent() - sent))
        if bf.rank() == 0:
            results = bf.simulate(5, training, *arguments, jitter=0.01, loss=0.1)
            assert results == [weights for weights, _ in real]
            assert results.bytes_sent == pytest.approx([count for _, count in real], abs=50)


@pytest.mark.parametrize("algorithm", ["push_sum", "drift_corrected"])
def test_a_seed_decides_all(algorithm):
    def run(seed):
        options = {"jitter": 0.02, "loss": 0.05, "deaths": {1: 1.5}, "step_time": 0.1}
        results = bf.simulate(
            4, training, algorithm, 20, torch.optim.SGD, False, seed=seed, **options
        )
        assert results.dead == [1]
        return list(results), vars(results)

    assert run(1) == run(1) != run(2)


@pytest.mark.thorough
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_outlives_a_rank(algorithm):
    results = bf.simulate(6, training, algorithm, 30, deaths={2: 0.15})
    assert [it is None for it in results] == [rank == 2 for rank in range(6)]
    assert np.isfinite([it for it in results if it]).all()


def test_each_rank_has_its_own_generators_and_the_callers_are_kept():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def program(pauses):
        draws = [draw()]
        pauses and bf.barrier()
        return [*draws, draw()]

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    threads, expected = torch.get_num_threads(), [seed(), draw()][1]
    seed()
    results = bf.simulate(3, program, True)
    assert results == bf.simulate(3, program, False)
    assert len(np.unique(results)) == 18
    assert (draw(), torch.get_num_threads()) == (expected, threads)


def test_time_follows_the_latency_the_bandwidth_and_the_losses():
    def swap(elements, rounds):
        for _ in range(rounds):
            bf.pair_gossip(torch.zeros(elements), 1 - bf.rank())
        return bf.stats()

    assert bf.simulate(2, swap, 1, 10, latency=0.05).seconds == pytest.approx(0.5)
    results = bf.simulate(2, swap, 250_000, 1, latency=0, bandwidth=8e6)
    assert (results.seconds, results.bytes_sent) == (pytest.approx(1, abs=0.01), [10**6] * 2)
    assert results[0]["seconds/transferring"] == pytest.approx(1, abs=0.01)
    lossy = bf.simulate(2, swap, 1, 200, latency=0.05, loss=0.2)
    assert 150 < lossy.messages_lost < 250
    assert lossy.seconds > 12


def test_a_slow_rank_holds_up_all_but_an_asynchronous_algorithm():
    def seconds_of_rank_0(algorithm):
        def program():
            training(algorithm, 10)
            return sum(it for name, it in bf.stats().items() if name.startswith("seconds/"))

        return bf.simulate(4, program, step_time=lambda rank, _: 5 if rank == 3 else 1)[0]

    assert seconds_of_rank_0("push_sum") < 11 < 45 < seconds_of_rank_0("drift_corrected")


def test_loops_that_poll_let_time_pass():
    def program():
        x = torch.tensor([float(bf.rank())])
        handle = bf.allreduce_nonblocking(x)
        while not bf.poll(handle):
            pass
        bf.win_create(x, "x")
        bf.win_put(x, "x") if bf.rank() else None
        while not (bf.rank() or bf.get_win_version("x")[1]):
            pass
        return bf.wait(handle).item()

    assert bf.simulate(2, program) == [0.5, 0.5]


def test_a_dead_rank_stops_even_if_its_program_catches_everything():
    def program():
        while bf.rank():
            with contextlib.suppress(BaseException):
                bf.simulate_work(1)
        while len(bf.alive_ranks()) > 1:
            pass

    results = bf.simulate(2, program, deaths={1: 0.01})
    assert (results.dead, results.seconds) == ([1], pytest.approx(0.011, abs=1e-4))


def test_steps_and_checkpoints(tmp_path):
    def program(total):
        model, sampler = torch.nn.Linear(1, 1), bf.ElasticSampler(range(9))
        optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters()), model)
        indices = iter(sampler)
        loop = bf.steps(total, model, optimizer, sampler=sampler, checkpoint=tmp_path)
        return [next(indices) for _ in loop]

    draws = bf.simulate(3, program, 2) + bf.simulate(3, program, 3)
    assert sorted(index for own in draws for index in own) == [*range(9)]
    with raises(ValueError, "cannot share out a dead rank's samples"):
        bf.simulate(3, program, 4, deaths={0: 1})


def test_errors_stop_all_ranks_and_leave_no_thread():
    def failing():
        bf.barrier()
        return 1 / (bf.rank() - 1), bf.barrier()

    def interrupted():
        bf.rank() == 1 and os.kill(os.getpid(), signal.SIGINT)
        while True:
            bf.barrier()

    earlier, model = set(threading.enumerate()), torch.nn.Linear(1, 1)
    with pytest.raises(ZeroDivisionError) as caught:
        bf.simulate(3, failing)
    assert "rank 1 of a simulation" in caught.value.__notes__[0]
    with pytest.raises(KeyboardInterrupt):
        bf.simulate(3, interrupted)
    with raises(bf.StallError, "deadlock", 'rank 1, which waits in allreduce "1"'):
        bf.simulate(2, lambda: bf.allreduce(torch.ones(1), name=str(bf.rank())))
    with raises(bf.PeerLostError, "rank 0 has shut down or ended"):
        bf.simulate(2, lambda: bf.rank() and bf.barrier())

    def wrap(find):
        own = find(model)
        bf.GossipOptimizer(torch.optim.SGD(own.parameters()), own).step()

    with raises(ValueError, "two simulated ranks share a parameter"):
        bf.simulate(2, wrap, lambda it: it)
    assert bf.simulate(2, wrap, copy.deepcopy) == [None, None]
    for thread in set(threading.enumerate()) - earlier:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"n": 5000}, "n must be at most 4096"),
        ({"latency": -1}, "latency must be in"),
        ({"loss": 1}, "loss must be in"),
        ({"bandwidth": 0}, "bandwidth must be in"),
        ({"step_time": float("nan")}, "step_time must be in"),
        ({"deaths": {2: 1}}, "rank 2 is out of range"),
        ({"deaths": [1]}, "dict from rank to time"),
        ({"program": None}, "program must be a function"),
    ],
)
def test_bad_arguments(options, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        bf.simulate(**{"n": 2, "program": bf.rank} | options)
