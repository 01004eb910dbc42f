"""Times `ibfrun start -np 4`, until all engines have answered a client's first request."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import closing

import ipyparallel

RUNS = 5


def seconds_until_ready() -> float:
    start = time.perf_counter()
    with subprocess.Popen(["ibfrun", "start", "-np", "4"], stdout=subprocess.PIPE) as cluster:
        try:
            assert cluster.stdout
            assert b"ready" in cluster.stdout.readline()
            with closing(ipyparallel.Client(profile="bluefog")) as client:
                assert client[:].apply_async(abs, -1).get(60) == [1] * 4
                return time.perf_counter() - start
        finally:
            cluster.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["IPYTHONDIR"]:
        times = [seconds_until_ready() for _ in range(RUNS)]
    print(f"4 engines are ready in {statistics.median(times):.1f} s; at worst {max(times):.1f} s")
