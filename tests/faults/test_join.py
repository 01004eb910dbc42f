"""Ranks that run out of data at different times."""

import signal
import threading

import gpus
import numpy as np
import pytest
import torch
from arrays import restart
from bfrun_harness import wait_until
from torch import nn

import bluefog.torch as bf
from bluefog._default_group import default_group
from operands import NUMPY, TWO_PER_MACHINE, default_matrix, each_library, mixed, raises, samples
from training.probes import Probe, mixed_once
from training.recipes import RECIPES


def working_at(step):
    """Rank r has r steps, so rank 0 has none."""
    return list(range(step + 1, bf.size()))


@pytest.mark.ranks(1, 2, 3, 5)
@each_library
@pytest.mark.parametrize("length", [5, 30_000])
def test_edges_drop_out_and_means_are_over_those_who_work_epoch_after_epoch(lib, length):
    for epoch in range(3):
        x = samples(length, salt=epoch)
        for step in range(bf.rank()):
            working, matrix = working_at(step), default_matrix()
            matrix += np.diag(matrix[:, : step + 1].sum(1))
            matrix[:, : step + 1] = 0
            own = lib.tensor(x[bf.rank()])
            lib.check(lib.bf.neighbor_allreduce(own), mixed(matrix, x))
            lib.check(lib.bf.allgather(own), x[working].ravel())
            sources = [rank for rank in bf.in_neighbor_ranks() if rank in working]
            lib.check(lib.bf.neighbor_allgather(own), x[sources].ravel())
            lib.check(lib.bf.broadcast(own, bf.size() - 1), x[-1])
            lib.check(lib.bf.allreduce_(own), x[working].mean(0))
            assert bf.allgather_object(bf.rank()) == working
            bf.barrier()
        assert bf.join() == bf.size() - 1
        assert bf.alive_ranks() == list(range(bf.size()))
        lib.check(lib.bf.allreduce(lib.tensor(x[bf.rank()])), x.mean(0))


@pytest.mark.ranks(3, transports=("auto", "mpi"))
def test_a_rank_with_no_data_joins_at_once_again_and_again():
    for epoch in range(100):
        if bf.rank() != epoch % 3:
            total = bf.allreduce(np.full(epoch * 300 + 1, bf.rank()), average=False)
            assert (total == 3 - epoch % 3).all()
        assert bf.join() != epoch % 3


@pytest.mark.ranks(3)
def test_among_equals_the_last_is_the_latest():
    for late in range(3):
        bf.barrier()
        if bf.rank() == late:
            wait_until(lambda: len(default_group().job.draining()) == 2)
        assert bf.join() == late


@pytest.mark.ranks(2)
def test_calls_in_flight_end_first():
    handle = bf.allreduce_nonblocking(np.array([1.0 + bf.rank()]), name=f"only {bf.rank()}")
    shared = bf.allreduce_nonblocking(np.array([1.0 + bf.rank()]), name="both")
    bf.join()
    assert bf.poll(handle)
    assert (bf.wait(handle), bf.wait(shared)) == (1 + bf.rank(), 1.5)


@pytest.mark.ranks(2)
def test_weights_on_the_senders_side_still_make_an_average():
    if bf.rank() == 1:
        weights = {"self_weight": 0.5, "src_weights": {0: 1.0}, "dst_weights": {0: 0.5}}
        assert bf.neighbor_allreduce(np.array([4.0]), **weights) == 4
        assert bf.pair_gossip(np.array([4.0]), 0) == 4
    bf.join()


@pytest.mark.ranks(3)
def test_calls_that_need_a_joined_rank_say_so():
    if bf.rank() > 0:
        with raises(bf.PeerLostError, "needs rank 0, which has joined", "(at "):
            bf.broadcast(np.ones(3), 0)
        with raises(bf.PeerLostError, "win_create", "needs rank 0"):
            bf.win_create(np.ones(3), "w")
    bf.join()
    assert bf.win_create(np.ones(3), "w")


@pytest.mark.ranks(3)
def test_the_mean_of_integers_is_over_those_who_work():
    top = np.iinfo(np.int64).max
    if bf.rank() > 0:
        counts = np.array([7, -7, top - 1, -top]) + (bf.rank() - 1)
        bf.allreduce_parameters([counts])
        assert counts.tolist() == [7, -7, top - 1, -top]
    bf.join()


@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
def test_a_machine_gossips_on_under_its_next_rank():
    bf.set_machine_topology(bf.RingGraph(2))
    x = samples(5)
    if bf.rank() > 0:
        # After this all have heard that rank 0 has joined.
        bf.barrier()
        result = bf.hierarchical_neighbor_allreduce(x[bf.rank()])
        NUMPY.check(result, (x[1] + x[2:].mean(0)) / 2)
    bf.join()


@pytest.mark.ranks(3)
def test_a_window_neither_mixes_with_a_joined_rank_nor_gives_it_a_share():
    x = np.array([float(bf.rank())])
    bf.turn_on_win_ops_with_associated_p()
    bf.win_create(x, "w", zero_init=True)
    if bf.rank() > 0:
        bf.barrier()
        bf.win_accumulate(x, "w", 1 / 3, dict.fromkeys(bf.out_neighbor_ranks(), 1 / 3))
        bf.barrier()
        bf.win_update_then_collect("w")
        NUMPY.check(bf.allreduce(np.array([x[0], bf.win_associated_p("w")]), False), [3, 2])
        bf.win_put(np.array([6.0]), "w")
        bf.barrier()
        NUMPY.check(bf.win_update("w", clone=True), x * 2 / 3 + 2)
        # Or the first to join would drop out of the other's update.
        bf.barrier()
    bf.join()


@pytest.mark.ranks(3, env=TWO_PER_MACHINE)
@pytest.mark.parametrize("algorithm", RECIPES)
@pytest.mark.parametrize(
    ("every", "on_gpu"),
    [(2, False), pytest.param(1, True, marks=[pytest.mark.cuda, pytest.mark.thorough])],
    ids=["local_steps", "gpu"],
)
def test_every_optimizer_learns_from_uneven_data(algorithm, every, on_gpu):
    device = gpus.device() if on_gpu else "cpu"
    torch.manual_seed(0)
    model = nn.Linear(2, 1).to(device)
    # On top of DiLoCo's own momentum, another would ring for hundreds of steps.
    inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0 if algorithm == "diloco" else 0.5)
    optimizer = RECIPES[algorithm].wrap(inner, model, num_steps_per_communication=every)
    torch.manual_seed(bf.rank())
    for epoch in range(6):
        for inputs in torch.randn((bf.rank() + epoch) % 3 * 7, 16, 2).to(device):
            optimizer.zero_grad()
            (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
        last = bf.join()
        assert last == (2 - epoch) % 3
        assert len(set(map(str, bf.allgather_object(place_of(optimizer))))) == 1
        if algorithm == "gradient_allreduce":
            assert bf.consensus_distance(model) < 1e-6
    assert (model.weight - 1).abs().max() < 0.02


def place_of(optimizer):
    state = optimizer.state_dict()["gossip"]
    return state["round"], state["passes"]


@pytest.mark.ranks(2)
def test_an_exchange_that_only_a_forward_pass_began_does_not_outlive_the_join():
    model = Probe()
    optimizer = model.wrapped(algorithm="adapt_with_combine")
    for _ in range(3):
        mixed_once(model, optimizer)
    if bf.rank() == 0:
        model()
    bf.join()
    assert mixed_once(model, optimizer) == [0.5, 0.5]


@pytest.mark.ranks(2)
def test_replicas_are_restored_though_a_layer_was_frozen_and_a_scheduler_ran_meanwhile():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="gradient_allreduce")
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    for step in range(3 * bf.rank()):
        model[0].requires_grad_(step == 0)
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    bf.join()
    assert scheduler.last_epoch == 3
    assert bf.consensus_distance(model) < 1e-7


@pytest.mark.ranks(2, fresh=True)
def test_a_join_that_one_rank_repeats_after_ctrl_c_raises_at_the_other(tmp_path):
    if bf.rank() == 0:
        threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            bf.join()
        (tmp_path / "again").touch()
        with raises(bf.PeerLostError):
            bf.join()
    else:
        wait_until((tmp_path / "again").exists)
        with raises(bf.PeerLostError, "rank 0 was interrupted"):
            bf.join()
        restart()
