"""`max_wait`: both ends of an edge skip a round that one of them comes too late for."""

import random
import time

import pytest
import torch
from torch import nn, optim

import bluefog.torch as bf
from bluefog import _turns, topology
from bluefog.torch.algorithms import AdaptThenCombine, DriftCorrected


def build(algorithm, lr=0.0, **options):
    x = nn.Parameter(torch.full((300,), float(bf.rank()), dtype=torch.float64))
    model, inner = nn.ParameterList([x]), optim.SGD([x], lr)
    return x, bf.GossipOptimizer(inner, model, algorithm=algorithm, broadcast=False, **options)


def train(x, optimizer, seconds):
    """Each rank wants x to be its own number. Returns how many steps this one has taken."""
    steps, end = 0, _turns.now() + seconds
    while _turns.now() < end:
        x.grad = x.detach() - bf.rank()
        optimizer.step()
        steps += 1
    return steps


def last_is_slow(size):
    return lambda rank, _: 5 if rank == size - 1 else 1


def now_and_then(rank, step):
    return 5 if random.Random(f"{rank} {step}").random() < 0.1 else 1


def run(kind, seconds, max_wait, lr=0.0, **options):
    x, optimizer = build(kind(max_wait=max_wait), lr, **options)
    steps = train(x, optimizer, seconds)
    bf.join()
    return steps, x[0].item()


@pytest.mark.parametrize(
    ("size", "max_wait"),
    [
        (4, 1),
        *(
            pytest.param(*it, marks=pytest.mark.thorough)
            for it in [(2, 1), (4, 0.2), (4, 2), (5, 1), (8, 1)]
        ),
    ],
)
def test_the_others_keep_their_pace_and_all_agree_on_the_mean(size, max_wait):
    results = bf.simulate(size, run, AdaptThenCombine, 150, max_wait, step_time=last_is_slow(size))
    steps, values = zip(*results, strict=True)
    assert min(steps[:-1]) >= 135
    assert sum(values) / size == pytest.approx((size - 1) / 2, abs=1e-12)
    assert max(values) - min(values) < 1e-3


def test_without_it_all_have_the_pace_of_the_slowest():
    results = bf.simulate(4, run, AdaptThenCombine, 100, None, step_time=last_is_slow(4))
    assert max(steps for steps, _ in results) < 25


@pytest.mark.parametrize("options", [{}, {"compression": "bfloat16"}], ids=["plain", "bfloat16"])
@pytest.mark.parametrize("seed", range(3))
def test_the_mean_is_kept_when_messages_race_with_the_deadline(seed, options):
    network = {"latency": 0.05, "jitter": 0.1, "loss": 0.05, "seed": seed}
    results = bf.simulate(
        6, lambda: run(DriftCorrected, 60, 0.2, **options), step_time=now_and_then, **network
    )
    assert sum(value for _, value in results) == pytest.approx(15, abs=1e-9)


@pytest.mark.thorough
def test_the_slow_rank_s_data_count_in_full_under_drift_correction():
    results = bf.simulate(4, run, DriftCorrected, 400, 1, 0.2, step_time=last_is_slow(4))
    assert [value for _, value in results] == pytest.approx([1.5] * 4, abs=0.02)


@pytest.mark.parametrize(
    "slowness",
    [
        [1, 1, 3, 3],
        *(
            pytest.param(it, marks=pytest.mark.thorough)
            for it in ([1, 1, 2, 9], [1] * 6 + [5] * 2, [1] * 4 + [3] * 4, [1, 3, 3, 3, 3, 3, 3, 3])
        ),
    ],
    ids=str,
)
def test_slow_ranks_do_not_keep_to_themselves(slowness):
    size = len(slowness)
    results = bf.simulate(size, run, AdaptThenCombine, 120, 1, step_time=lambda r, _: slowness[r])
    assert [value for _, value in results] == pytest.approx([(size - 1) / 2] * size, abs=0.1)


def test_one_long_pause_is_not_waited_out_twice():
    def program():
        _, optimizer = build(AdaptThenCombine(max_wait=1))
        for step in range(12):
            bf.simulate_work(1000 * (step == 5 and bf.rank() == 0))
            optimizer.step()
        bf.barrier()

    assert bf.simulate(4, program, step_time=1).seconds < 1030


@pytest.mark.ranks(2)
def test_a_loop_in_which_all_take_the_same_steps_refuses_it():
    x, optimizer = build(DriftCorrected(max_wait=1))
    with pytest.raises(ValueError, match="all ranks take the same steps"):
        next(iter(bf.steps(3, nn.ParameterList([x]), optimizer)))


@pytest.mark.thorough
def test_a_rank_that_recovers_is_waited_for_again():
    def program():
        x, optimizer = build(AdaptThenCombine(max_wait=0.5))
        train(x, optimizer, 170)
        sent = bf.bytes_sent()
        steps = train(x, optimizer, 50)
        bf.join()
        return steps, (bf.bytes_sent() - sent) // x.nbytes

    def step_time(rank, step):
        return 1 if rank < 3 else 5 if step < 6 else 1.05

    for steps, exchanges in bf.simulate(4, program, step_time=step_time):
        assert steps >= 46
        assert exchanges >= steps - 2


@pytest.mark.thorough
def test_the_others_go_on_after_a_death():
    results = bf.simulate(
        6, run, DriftCorrected, 300, 1, 0.2, step_time=last_is_slow(6), deaths={2: 20.5}
    )
    steps, values = zip(*filter(None, results), strict=True)
    assert min(steps[:-1]) > 240
    assert values == pytest.approx([13 / 5] * 5, abs=0.2)


def test_ranks_that_are_in_time_get_the_usual_bits():
    def program(max_wait):
        x, optimizer = build(DriftCorrected(max_wait=max_wait), 0.1)
        for _ in range(9):
            x.grad = torch.randn_like(x)
            optimizer.step()
        return x.tolist()

    assert bf.simulate(5, program, 1) == bf.simulate(5, program, None)


def test_ranks_resume_from_different_rounds():
    def program():
        x, optimizer = build(DriftCorrected(max_wait=0.5))
        train(x, optimizer, 12)
        state = optimizer.state_dict()
        rounds = bf.allgather_object(state["gossip"]["round"])
        optimizer.load_state_dict(state)
        train(x, optimizer, 150)
        bf.join()
        return len(set(rounds)), x[0].item()

    for rounds, value in bf.simulate(4, program, step_time=last_is_slow(4)):
        assert rounds > 1
        assert value == pytest.approx(1.5, abs=1e-3)


@pytest.mark.thorough
@pytest.mark.ranks(2, 4, transports=("auto", "tcp"))
def test_ranks_step_on_while_one_takes_no_step(tmp_path):
    x, optimizer = build(DriftCorrected(max_wait=0.02))
    x.grad = torch.zeros_like(x)
    optimizer.step()
    # So many that their messages do not all fit the link.
    for _ in range(600 * (bf.rank() != 0)):
        optimizer.step()
    bf.barrier()
    for _ in range(40):
        time.sleep(0.002)
        optimizer.step()
    mean = bf.allreduce(x.detach())[0].item()
    assert mean == pytest.approx((bf.size() - 1) / 2, abs=1e-12)
    assert optimizer.state_dict()["gossip"]["round"] > 600
    bf.save_checkpoint(
        bf.broadcast_object(tmp_path), model=nn.ParameterList([x]), optimizer=optimizer
    )


def test_a_rank_whose_peer_has_ended_is_told_to_join():
    def program():
        x, optimizer = build(DriftCorrected(max_wait=1))
        for _ in range(10):
            x.grad = x.detach()
            optimizer.step()

    with pytest.raises(bf.PeerLostError, match=r"under max_wait .* call bf\.join\(\)"):
        bf.simulate(2, program, step_time=last_is_slow(2))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": topology.ring(4)}, "one peer a round"),
        ({"topology": topology.one_peer_exponential(4)}, "symmetric weights"),
        ({"compression": "sign"}, r"max_wait=1.0\) does not work with Sign"),
    ],
)
def test_what_would_not_keep_the_mean_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(DriftCorrected(max_wait=1), **options)


@pytest.mark.ranks(2)
def test_other_edges_cannot_be_assigned_later():
    _, optimizer = build(DriftCorrected(max_wait=1))
    optimizer.communication_type = bf.CommunicationType.allreduce
    with pytest.raises(ValueError, match="a bounded wait needs"):
        optimizer.step()


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_the_wait_is_positive_and_finite(seconds):
    with pytest.raises(ValueError, match="max_wait"):
        DriftCorrected(max_wait=seconds)
