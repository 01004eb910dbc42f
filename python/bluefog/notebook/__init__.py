"""Runs a notebook's cells on the ranks of a job. Each rank is an engine of ipyparallel."""

from bluefog.notebook._cluster import Cluster, interrupt
from bluefog.notebook._profile import ClusterError

__all__ = ["Cluster", "ClusterError", "interrupt"]
