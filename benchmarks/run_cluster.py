"""Runs the benchmarks between hosts, on network namespaces with shaped links. Needs root."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.namespace_hosts import Cluster
from tables import HOSTS, RATES

HERE = Path(__file__).resolve().parent
#: After a colon stands the transport, unless it is the default.
SCRIPTS = ("line_rate", "line_rate:tcp", "steps", "overlap", "straggler", "time_to_accuracy")
TIMEOUT = 900


def shape(cluster: Cluster, rate: int) -> None:
    """Each host has one link, on which it can send at that rate."""
    for host in cluster.hosts:
        host.sh(f"""
            ip link set fast{host.number} down
            tc qdisc replace dev {host.port} root tbf rate {rate}mbit burst 256kb latency 20ms
        """)


def run(cluster: Cluster, script: str, rate: int) -> None:
    print(f"\n== {script} on {HOSTS} hosts at {rate} Mbit/s", flush=True)
    hosts = ["-np", str(HOSTS), "-H", ",".join(host.name for host in cluster.hosts)]
    path = os.pathsep.join(map(str, [HERE, HERE.parent / "examples"]))
    # Each host takes all the machine's cores for its own, so the libraries have to be told.
    settings = ["env", f"PYTHONPATH={path}", "OMP_NUM_THREADS=1", "OMPI_MCA_mpi_yield_when_idle=1"]
    script, _, transport = script.partition(":")
    settings.append(f"BLUEFOG_TRANSPORT={transport}")
    program = [*settings, sys.executable, str(HERE / f"hosts/{script}.py"), str(rate)]
    launcher = [*cluster[1].enter(cluster.folder), str(Path(sys.executable).with_name("bfrun"))]
    subprocess.run([*launcher, *hosts, *program], timeout=TIMEOUT, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SCRIPTS, nargs="+", default=SCRIPTS)
    parser.add_argument("--rates", type=int, nargs="+", default=RATES, help="in Mbit/s")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit(f"error: making {HOSTS} hosts needs root")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, HOSTS) as cluster:
        for rate in options.rates:
            shape(cluster, rate)
            for script in options.only:
                run(cluster, script, rate)
