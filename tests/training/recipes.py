"""The algorithms of the table: for each, how a user asks for it, and its equations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import networkx as nx
import numpy as np

import bluefog.torch as bf
from bluefog.topology import base_k, random_matching, symmetric_exponential
from bluefog.torch import algorithms, compression
from training import equations
from training.equations import adapt_then_combine, adapt_with_combine, everyone
from training.equations_of_signs import one_bit_gossip
from training.jobs import SimulatedOptimizer

RANKS_PER_MACHINE = 2


class Recipe(NamedTuple):
    #: Takes an optimizer, a model and `num_steps_per_communication`, in the real job.
    wrap: Callable
    #: One rank's step, in terms of a `SimulatedOptimizer`.
    step: Callable
    #: The W of `combine`, from the number of ranks and the round. The row is the receiver.
    matrix: Callable | None = None
    #: What follows a backward run that leads to an exchange.
    after_backward: Callable = lambda simulated: None


def rounds_of(schedule):
    return lambda size, round: schedule(size).matrix(round)


def base_2_with_means(size, round):
    return everyone(size) if round % 3 == 2 else base_k(size).matrix(round)


def lopsided_ring(size):
    return 0.75 * np.eye(size) + 0.25 * np.roll(np.eye(size), 1, axis=0)


def between_machines(size, round):
    machine = np.arange(size) // RANKS_PER_MACHINE
    counts = np.bincount(machine)
    return lopsided_ring(len(counts))[np.ix_(machine, machine)] / counts[machine]


def wrap_hierarchically(optimizer, model, **options):
    graph = nx.DiGraph(lopsided_ring(bf.machine_size()).T)
    bf.set_machine_topology(graph, is_weighted=True)
    kind = bf.CommunicationType.hierarchical_neighbor_allreduce
    return bf.DistributedAdaptThenCombineOptimizer(optimizer, model, kind, **options)


def named(algorithm, **options):
    """The equations are the published ones, around any optimizer."""
    options.setdefault("drift_correction", False)
    return partial(bf.GossipOptimizer, algorithm=algorithm, broadcast=False, **options)


def made(kind, **settings):
    return lambda *given, **options: named(kind(**settings))(*given, **options)


def on_uneven_graph(algorithm):
    def wrap(optimizer, model, **options):
        graph = nx.DiGraph(np.argwhere(uneven_graph(bf.size()).T).tolist())
        return named(algorithm)(optimizer, model, topology=graph, **options)

    return wrap


def on_base_k(algorithm):
    """On a complete graph an unused row's tracker is zero or a rounding error, which SparseAdam
    tells apart. Few ranks make a denser default graph complete."""
    return lambda *given, **options: named(algorithm)(*given, topology=base_k(bf.size()), **options)


def in_step(wrapper):
    """An asynchronous optimizer, made deterministic."""

    def wrap(optimizer, model, **options):
        bf.set_topology(nx.DiGraph(uneven_graph(bf.size()).T))
        optimizer = wrapper(optimizer, model, **options)
        optimizer.force_barrier = True
        return optimizer

    return wrap


def uneven_graph(size):
    """A directed ring with one more edge, so that degrees differ. The row is the receiver."""
    edges = np.eye(size) + np.roll(np.eye(size), 1, axis=0)
    edges[-1, 0] = 1
    return (edges > 0) * 1.0


def plain_means(size, round):
    edges = uneven_graph(size)
    return edges / edges.sum(axis=1, keepdims=True)


def even_shares(size, round):
    edges = uneven_graph(size)
    return edges / edges.sum(axis=0)


DEFAULT, STATIC = rounds_of(base_k), rounds_of(symmetric_exponential)

RECIPES = {
    "drift_corrected": Recipe(
        named("drift_corrected", drift_correction=None), equations.drift_corrected, DEFAULT
    ),
    "win_put": Recipe(in_step(bf.DistributedWinPutOptimizer), adapt_with_combine, plain_means),
    "pull_get": Recipe(in_step(bf.DistributedPullGetOptimizer), adapt_with_combine, plain_means),
    "push_sum": Recipe(in_step(bf.DistributedPushSumOptimizer), equations.push_sum, even_shares),
    "adapt_then_combine": Recipe(named("adapt_then_combine"), adapt_then_combine, DEFAULT),
    "adapt_with_combine": Recipe(named("adapt_with_combine"), adapt_with_combine, DEFAULT),
    "gradient_allreduce": Recipe(
        named("gradient_allreduce"),
        equations.adapt_to_mean_loss,
        after_backward=SimulatedOptimizer.average_gradients,
    ),
    "hierarchical": Recipe(wrap_hierarchically, adapt_then_combine, between_machines),
    "allreduce": Recipe(bf.DistributedAllreduceOptimizer, adapt_with_combine, everyone),
    "exact_diffusion": Recipe(named("exact_diffusion"), equations.exact_diffusion, STATIC),
    "gradient_tracking": Recipe(
        on_base_k("gradient_tracking"), equations.gradient_tracking, DEFAULT
    ),
    "stochastic_gradient_push": Recipe(
        on_uneven_graph("stochastic_gradient_push"),
        partial(equations.gradient_push, delay=0),
        even_shares,
    ),
    "overlap_gradient_push": Recipe(
        named("overlap_gradient_push"), partial(equations.gradient_push, delay=1), DEFAULT
    ),
    "quasi_global_momentum": Recipe(
        named("quasi_global_momentum"), equations.quasi_global_momentum, DEFAULT
    ),
    "periodic_global_averaging": Recipe(
        made(algorithms.PeriodicGlobalAveraging, period=3), adapt_then_combine, base_2_with_means
    ),
    # The loops that exchange less often give these two their inner steps.
    "diloco": Recipe(made(algorithms.DiLoCo, inner_steps=1), equations.diloco, everyone),
    "noloco": Recipe(
        made(algorithms.NoLoCo, inner_steps=1), equations.noloco, rounds_of(random_matching)
    ),
    "one_bit_gossip": Recipe(named("one_bit_gossip"), one_bit_gossip, DEFAULT),
    "clipped_gossip": Recipe(
        made(algorithms.ClippedGossip, radius=2),
        partial(equations.clipped_gossip, radius=2),
        rounds_of(partial(symmetric_exponential, base=2)),
    ),
    "bfloat16": Recipe(
        named("adapt_with_combine", compression="bfloat16"),
        equations.combine_in_bfloat16_and_adapt,
        DEFAULT,
    ),
    "choco": Recipe(
        named("adapt_then_combine", compression=compression.TopK(0.5, step_size=0.8)),
        partial(equations.choco_with_top_half, step_size=0.8),
        STATIC,
    ),
}
