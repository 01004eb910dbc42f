"""Times bfrun's start against mpirun's, and its clean-up. The simulated hosts need root."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from cluster.namespace_hosts import Cluster

BFRUN, MPIRUN = (str(Path(sys.executable).with_name(name)) for name in ("bfrun", "mpirun"))
#: What bfrun would choose, so that only the launchers differ.
FLAGS = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm"
SETTINGS = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
INIT = [sys.executable, "-c", "import bluefog.numpy as bf; bf.init()"]
STUBBORN = ["sh", "-c", "trap '' INT TERM HUP; echo ready; sleep 60"]
HOSTS = 8
TIMEOUT = 60


def report(title: str, rounds: int, contenders: Mapping[str, Callable[[], float]]) -> None:
    """Each contender returns its seconds. They take turns, after one round to warm up."""
    samples = [[measure() for measure in contenders.values()] for _ in range(rounds + 1)][1:]
    print(f"\n{title}, in milliseconds over {rounds} rounds\n")
    print("| | Median | Least | Most |\n|---|--:|--:|--:|")
    for name, times in zip(contenders, zip(*samples, strict=True), strict=True):
        cells = (f"{1e3 * summary(times):,.0f}" for summary in (statistics.median, min, max))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def to_exit(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdin=DEVNULL, capture_output=True, timeout=TIMEOUT, check=True)
    return time.perf_counter() - start


def to_end_of_checks(*command: str) -> float:
    """With `--verbose`, bfrun names each host's network once all checks have passed."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=DEVNULL, stderr=PIPE) as job:
        times = [time.perf_counter() for line in job.stderr or () if line.startswith(b"network:")]
    assert (job.returncode, len(times)) == (0, HOSTS)
    return times[0] - start


def to_clean_hosts(cluster: Cluster, number: int, *command: str) -> float:
    """From a signal to bfrun until no host has a process or a file of the job."""
    with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as job:
        assert job.stdout
        assert all(job.stdout.readline() == b"ready\n" for _ in range(HOSTS))
        (bfrun,) = psutil.Process(job.pid).children()
        start = time.perf_counter()
        bfrun.send_signal(number)
        while cluster.leftovers():
            assert time.perf_counter() < start + TIMEOUT, cluster.leftovers()
            time.sleep(0.05)
        return time.perf_counter() - start


def one_host() -> None:
    launchers = {"mpirun": [MPIRUN, *FLAGS.split()], "bfrun --mpi": [BFRUN, "--mpi"]}
    launchers["bfrun"] = [BFRUN]
    contenders = {
        f"{name}, {label}": partial(to_exit, *launcher, "-np", "4", *command)
        for label, command in {"`true`": ["true"], "`bf.init()`": INIT}.items()
        for name, launcher in launchers.items()
    }
    report("4 ranks on one host, from start to exit", 21, contenders)


def many_hosts(cluster: Cluster) -> None:
    names = [host.name for host in cluster.hosts]
    hosts = ["-np", str(2 * HOSTS), "-H", ",".join(f"{name}:2" for name in names)]
    enter = ["timeout", str(TIMEOUT), *cluster[1].enter()]
    bfrun = [*enter, BFRUN, *hosts]
    mpirun = [*enter, MPIRUN, *FLAGS.split(), "--prtemca", "prte_if_include", "10.77.0.0/24"]
    starts = {
        "bfrun's checks, with its logins": partial(to_end_of_checks, *bfrun, "--verbose", "true"),
        # Across hosts, plain mpirun can hang if its ranks exit at once.
        "mpirun, `sleep 1`": partial(to_exit, *mpirun, *hosts, "sleep", "1"),
        "bfrun, `sleep 1`": partial(to_exit, *bfrun, "sleep", "1"),
    }
    report(f"{2 * HOSTS} ranks on {HOSTS} hosts", 11, starts)
    job = [*cluster[1].enter(), BFRUN, "-np", str(HOSTS), "-H", ",".join(names)]
    job += ["--grace-period", "3", *STUBBORN]
    signals = {"Ctrl-C": signal.SIGINT, "SIGKILL to bfrun": signal.SIGKILL}
    ends = {name: partial(to_clean_hosts, cluster, it, *job) for name, it in signals.items()}
    report(f"Until {HOSTS} hosts are clean, with ranks that ignore signals", 3, ends)


if __name__ == "__main__":
    os.environ.update(SETTINGS)
    one_host()
    if os.geteuid() != 0:
        sys.exit(f"error: making {HOSTS} hosts needs root")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, HOSTS) as cluster:
        many_hosts(cluster)
