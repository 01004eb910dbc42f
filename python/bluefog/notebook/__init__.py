"""Ranks that stay up and run a notebook's cells, as engines of ipyparallel."""

from bluefog.notebook._cluster import Cluster, interrupt
from bluefog.notebook._profile import ClusterError

__all__ = ["Cluster", "ClusterError", "interrupt"]
