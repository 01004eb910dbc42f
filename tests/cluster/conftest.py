"""`cluster` is three hosts for the whole run, and `start` and `run` put bfrun on the first."""

from functools import partial

import pytest

from cluster.cluster_harness import ClusterJob
from cluster.namespace_hosts import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), 3) as cluster:
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    """Makes a `ClusterJob` from its arguments, to be used in a `with` block."""
    return partial(ClusterJob, cluster, tmp_path)


@pytest.fixture
def run(start):
    """Returns a job's exit code, stdout and stderr."""

    def run(arguments, *, input=None, **options):
        with start(arguments, **options) as job:
            return job.finish(input)

    return run
