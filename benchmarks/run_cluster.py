"""Runs the benchmarks between hosts, on network namespaces with shaped links. Needs root."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.namespace_hosts import Cluster
from tables import HOSTS, RATES

HERE = Path(__file__).resolve().parent
SCRIPTS = ("line_rate", "steps", "straggler", "time_to_accuracy")
MIB = 1 << 20
#: For link.py: each path, its number of turns, and its sizes.
PATHS = {
    "unshaped": (15, 4, MIB, 16 * MIB),
    "at 1 Gbit/s": (15, 4, MIB, 4 * MIB, 16 * MIB),
    "at 1 Gbit/s with a round trip of 50 ms": (5, 4, 4 * MIB, 64 * MIB),
}
TIMEOUT = 900


def shape(cluster: Cluster, rate: int) -> None:
    """Each host has one link, on which it can send at that rate."""
    for host in cluster.hosts:
        host.sh(f"""
            ip link set fast{host.number} down
            tc qdisc replace dev {host.port} root tbf rate {rate}mbit burst 256kb latency 20ms
        """)


def delay(cluster: Cluster, each_way: int) -> None:
    """In milliseconds, on node2's link, until the cluster ends."""
    program = shlex.join(
        [sys.executable, str(HERE / "delay_line.py"), "tap0", "tap1", str(each_way)]
    )
    cluster.switch.sh(f"""
        setsid --fork {program} 2>/dev/null | head -1
        ip link add near up type bridge
        ip link set main-2 master near
        ip link set tap0 up master near txqueuelen 10000
        ip link set tap1 up master main txqueuelen 10000
    """)


def launch(cluster: Cluster, *arguments: str) -> None:
    """Run bfrun on the first host, with a rank on each."""
    hosts = ["-np", str(cluster.size), "-H", ",".join(host.name for host in cluster.hosts)]
    launcher = [*cluster[1].enter(cluster.folder), str(Path(sys.executable).with_name("bfrun"))]
    subprocess.run([*launcher, *hosts, *arguments], timeout=TIMEOUT, check=True)


def run(cluster: Cluster, script: str, transport: str, *arguments: object) -> None:
    print(f"\n== {script} on {cluster.size} hosts:", transport, *arguments, flush=True)
    path = os.pathsep.join(map(str, [HERE, HERE.parent / "examples"]))
    # Each host takes all the machine's cores for its own, so the libraries have to be told.
    settings = ["env", f"PYTHONPATH={path}", "OMP_NUM_THREADS=1", "OMPI_MCA_mpi_yield_when_idle=1"]
    settings.append(f"BLUEFOG_TRANSPORT={transport}")
    program = [*settings, sys.executable, str(HERE / f"hosts/{script}.py"), *map(str, arguments)]
    # For mpi4py, which times the turns and is a contender.
    launch(cluster, "--mpi", *program)


def compare_links(path: str, transports: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, 2) as cluster:
        if "Gbit/s" in path:
            shape(cluster, 1000)
        if "round trip" in path:
            delay(cluster, 25)
        for transport in transports:
            run(cluster, "link", transport, path, *PATHS[path])


def measure_overlap(rate: int) -> None:
    """On two hosts, so that each has a core for its link."""
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, 2) as cluster:
        shape(cluster, rate)
        run(cluster, "overlap", "tcp", rate)


def train_language_model() -> None:
    """The example on two hosts that are far apart. Its text is the manual."""
    program = [sys.executable, str(HERE.parent / "examples/train_language_model.py")]
    program += ["--steps", "200", *map(str, sorted(HERE.parent.glob("docs/*.md")))]
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, 2) as cluster:
        shape(cluster, 100)
        delay(cluster, 25)
        for algorithm in ("gradient_allreduce", "drift_corrected", "one_bit_gossip"):
            print(f"\n== {algorithm} at 100 Mbit/s with a round trip of 50 ms", flush=True)
            launch(cluster, *program, "--algorithm", algorithm)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = "link", "language_model", "overlap", *SCRIPTS
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--rates", type=int, nargs="+", default=RATES, help="in Mbit/s")
    parser.add_argument("--paths", choices=PATHS, nargs="+", default=PATHS, help="for `link`")
    parser.add_argument("--links", choices=("tcp", "mpi"), nargs="+", default=["tcp", "mpi"])
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("error: making hosts needs root")
    for path in options.paths if "link" in options.only else ():
        compare_links(path, options.links)
    if "language_model" in options.only:
        train_language_model()
    for rate in options.rates if "overlap" in options.only else ():
        measure_overlap(rate)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, HOSTS) as cluster:
        for rate in options.rates:
            shape(cluster, rate)
            for script in filter(SCRIPTS.__contains__, options.only):
                run(cluster, script, "tcp", rate)
