"""Who averages with whom, and with what weights.

A `Schedule` gives the graph of each round. It is a pure value, so it needs no running job.
The functions that return networkx graphs under Bluefog's names are in `bluefog.topology.classic`.
"""

from bluefog.topology._hierarchical import hierarchical
from bluefog.topology._schedule import Schedule, Weights
from bluefog.topology._schedules import (
    base_k,
    complete,
    d_equi_static,
    exponential,
    hyper_cuboid,
    hypercube,
    od_equi_dyn,
    one_peer_exponential,
    one_peer_hypercube,
    ou_equi_dyn,
    random_matching,
    ring,
    symmetric_exponential,
    torus,
    u_equi_static,
)
from bluefog.topology._simulate import simulate

__all__ = [
    "Schedule",
    "Weights",
    "base_k",
    "complete",
    "d_equi_static",
    "exponential",
    "hierarchical",
    "hyper_cuboid",
    "hypercube",
    "od_equi_dyn",
    "one_peer_exponential",
    "one_peer_hypercube",
    "ou_equi_dyn",
    "random_matching",
    "ring",
    "simulate",
    "symmetric_exponential",
    "torus",
    "u_equi_static",
]
