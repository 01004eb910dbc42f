"""The algorithms of the table: for each, how a user asks for it, and its equations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import networkx as nx
import numpy as np
import torch

import bluefog.torch as bf
from bluefog.topology import one_peer_exponential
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


def adapt_then_combine(simulated):
    simulated.adapt()
    simulated.combine()


def adapt_with_combine(simulated):
    simulated.evaluate()
    simulated.combine()
    simulated.adapt()


def adapt_to_mean_loss(simulated):
    if closure := simulated.closure:

        def mean_loss():
            loss = closure().detach()
            return torch.stack(simulated.job.gather(loss)).mean() if simulated.is_due else loss

        simulated.closure = mean_loss
    simulated.adapt()


def one_peer(size, round):
    return one_peer_exponential(size).matrix(round)


def everyone(size, round):
    return np.full((size, size), 1 / size)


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


def named(algorithm):
    return partial(bf.GossipOptimizer, algorithm=algorithm)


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


def push_sum(simulated):
    """Gossip with weights that follow p, which starts again with other parameters or layouts."""
    simulated.evaluate()
    if simulated.is_due:
        edges = uneven_graph(simulated.job.size)
        held = [(id(p), p.stride()) for p in simulated.parameters()]
        if getattr(simulated, "mixed", held) != held:
            simulated.first_round = simulated.round
        simulated.mixed, shares = held, edges / edges.sum(axis=0)
        rounds = simulated.round - getattr(simulated, "first_round", 0)
        p = np.linalg.matrix_power(shares, rounds).sum(axis=1)
        simulated.combine(shares * p / (shares @ p)[:, None])
        simulated.p = dict.fromkeys(simulated.parameters(), (shares @ p)[simulated.job.rank])
    starts = {x: x.detach().clone() for x in getattr(simulated, "p", ())}
    simulated.adapt()
    for x, start in starts.items():
        x.detach().copy_(start.double() + (x.double() - start.double()) / simulated.p[x])


RECIPES = {
    "win_put": Recipe(in_step(bf.DistributedWinPutOptimizer), adapt_with_combine, plain_means),
    "pull_get": Recipe(in_step(bf.DistributedPullGetOptimizer), adapt_with_combine, plain_means),
    "push_sum": Recipe(in_step(bf.DistributedPushSumOptimizer), push_sum),
    "adapt_then_combine": Recipe(named("adapt_then_combine"), adapt_then_combine, one_peer),
    "adapt_with_combine": Recipe(named("adapt_with_combine"), adapt_with_combine, one_peer),
    "gradient_allreduce": Recipe(
        named("gradient_allreduce"),
        adapt_to_mean_loss,
        after_backward=SimulatedOptimizer.average_gradients,
    ),
    "hierarchical": Recipe(wrap_hierarchically, adapt_then_combine, between_machines),
    "allreduce": Recipe(bf.DistributedAllreduceOptimizer, adapt_with_combine, everyone),
}
