"""Optimizers under a hierarchical topology."""

import os
from unittest import mock

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from bluefog.topology import base_k, hierarchical, one_peer_exponential, ring
from bluefog.torch.algorithms import ALGORITHMS
from operands import TWO_PER_MACHINE, raises
from training.probes import Probe, mixed_once

MIXING = [name for name, new in ALGORITHMS.items() if new().only_mixes]


def simulate(size, per_machine, program, *arguments, **options):
    with mock.patch.dict(os.environ, BLUEFOG_NODES_PER_MACHINE=str(per_machine)):
        return bf.simulate(size, program, *arguments, **options)


def rows(between, rounds):
    bf.init()
    model = Probe()
    optimizer = model.wrapped(topology=hierarchical(between(bf.machine_size())))
    return [mixed_once(model, optimizer) for _ in range(rounds)]


@pytest.mark.parametrize("between", [base_k, one_peer_exponential, ring])
def test_a_round_mixes_the_means_of_the_machines(between):
    found = np.array(list(simulate(12, 3, rows, between, 3)))
    for t in range(3):
        np.testing.assert_allclose(
            found[:, t], np.kron(between(4).matrix(t), np.full((3, 3), 1 / 3))
        )


def test_machines_of_other_sizes_keep_the_mean_over_ranks():
    matrix = np.array(list(simulate(8, 3, rows, one_peer_exponential, 1)))[:, 0]
    np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)
    assert matrix.min() == 0 < matrix[0, 7]


def fit(algorithm, steps, stop_early=()):
    """Each rank pulls the weights to its own number, with a force that Adam alone would ignore."""
    bf.init()
    model = torch.nn.Linear(300, 1, bias=False)
    inner = torch.optim.Adam(model.parameters(), 0.2)
    topology = hierarchical(base_k(bf.machine_size()))
    optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm, topology=topology)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(10 + bf.rank() if bf.rank() in stop_early else steps):
        optimizer.zero_grad()
        (model.weight - bf.rank() ** 2 / 10).square().sum().backward()
        optimizer.step()
        scheduler.step()
    if stop_early:
        bf.join()
    return model.weight.detach()


def assert_at_the_optimum(results, ranks, tolerance):
    optimum = np.mean([rank**2 / 10 for rank in ranks])
    assert max((results[rank] - optimum).abs().max() for rank in ranks) < tolerance


@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(it, marks=[pytest.mark.thorough] * (it != MIXING[0])) for it in MIXING],
)
def test_adam_finds_the_joint_optimum(algorithm):
    # That one is as slow on any other topology.
    steps, tolerance = (500, 0.1) if algorithm == "quasi_global_momentum" else (150, 0.02)
    assert_at_the_optimum(simulate(7, 3, fit, algorithm, steps), range(7), tolerance)


#: A job's size, the ranks of a machine, and those that are absent.
ABSENCES = [
    (4, 2, [0, 3]),
    (4, 2, [0, 2]),
    (4, 3, [0]),
    (8, 4, [0, 1, 4, 5]),
    (9, 3, [4]),
    (9, 3, [6, 7, 8]),
]
each_absence = pytest.mark.parametrize(
    ("size", "per_machine", "absent"),
    [pytest.param(*it, marks=[pytest.mark.thorough] * (it != ABSENCES[0])) for it in ABSENCES],
    ids=str,
)


@each_absence
def test_it_goes_on_without_lost_ranks(size, per_machine, absent):
    network = {"deaths": {rank: 0.1 + 0.03 * rank for rank in absent}, "jitter": 0.002}
    results = simulate(size, per_machine, fit, "drift_corrected", 250, step_time=0.01, **network)
    assert results.dead == absent
    assert_at_the_optimum(results, sorted(set(range(size)) - set(absent)), 0.02)


@each_absence
def test_it_goes_on_beside_ranks_that_have_run_out_of_data(size, per_machine, absent):
    results = simulate(size, per_machine, fit, "drift_corrected", 250, absent, jitter=0.02)
    assert_at_the_optimum(results, sorted(set(range(size)) - set(absent)), 0.02)


@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
def test_what_cannot_be_hierarchical_is_refused():
    with raises(ValueError, "has 4 nodes, but the job has 2 machines"):
        Probe().wrapped(topology=hierarchical(base_k(4)))
    topology = hierarchical(base_k(2))
    with raises(ValueError, "ExactDiffusion needs edges between ranks"):
        Probe().wrapped(topology=topology, algorithm="exact_diffusion")
    with raises(ValueError, "BFloat16 needs edges between ranks"):
        Probe().wrapped(topology=topology, compression="bfloat16")
    with raises(TypeError, "a node for each machine"):
        hierarchical(2)
    with raises(TypeError, "pass it as an optimizer's topology="):
        bf.set_topology(hierarchical(ring(4)))
    with raises(bf.MismatchError, "between machines"):
        Probe().wrapped(topology=topology if bf.rank() else None)


@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
def test_assigned_weights_come_first():
    model = Probe()
    optimizer = model.wrapped(topology=hierarchical(base_k(2)))
    assert mixed_once(model, optimizer) == [0.25] * 4
    peer = bf.rank() ^ 2
    optimizer.self_weight, optimizer.src_weights, optimizer.dst_weights = 0.5, {peer: 0.5}, [peer]
    assert mixed_once(model, optimizer) == [0.5 * (rank % 2 == bf.rank() % 2) for rank in range(4)]
