"""Who averages with whom, and with what weights.

A `Schedule` gives the graph of each round. It is a pure value, so it needs no running job.
The functions that return networkx graphs under Bluefog's names are in `bluefog.topology.classic`.
"""

from bluefog.topology._schedule import Schedule, Weights
from bluefog.topology._schedules import exponential, one_peer_exponential, ring

__all__ = ["Schedule", "Weights", "exponential", "one_peer_exponential", "ring"]
