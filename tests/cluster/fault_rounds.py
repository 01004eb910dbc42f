"""Kills, freezes and cut links at random moments. As a script, it prints a tally of many rounds."""

import itertools
import re
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from bfrun_harness import TIMEOUT, Job

from cluster.cluster_harness import ClusterJob
from cluster.namespace_hosts import Cluster
from faults import random_faults

HOSTS = ["-H", "node1,node2:2,node3"]
VARIABLES = {"BLUEFOG_TIMEOUT": str(random_faults.TIMEOUT)}


def signal_round(start, seed, number, survives, hosts):
    with start([*hosts, *random_faults.arguments(seed, survives)], env=VARIABLES) as job:
        return (random_faults.check_survival if survives else random_faults.check_stop)(
            job, seed, number
        )


def cut_round(start, seed, restarts, waits=()):
    """Cuts node3 off. Returns how long the job took to end, or to run again, less the timeout.

    `waits` has variables that shorten bfrun's own waits.
    """
    env = VARIABLES | dict(waits)
    # The first of two hosts has the majority, so the others cannot go on without a restart.
    hosts = ["-H", "node3,node1:3"] if restarts else HOSTS
    flags = [*f"--check-timeout 3 --host-timeout 20 --max-restarts {restarts:d}".split(), *hosts]
    with start([*flags, *random_faults.arguments(seed, survives=restarts)], env=env) as job:
        job.wait_for(*(f"among{rank}_4" for rank in range(4)))
        time.sleep(seed % 7 / 20)
        with job.cluster.switch.changed(
            "ip link set main-3 nomaster", "ip link set main-3 master main"
        ):
            cut = time.monotonic()
            if restarts:
                job.wait_for(*(f"among{rank}_3" for rank in range(3)))
                job.mark("stop")
            else:
                job.process.wait(TIMEOUT)
            took = time.monotonic() - cut - random_faults.TIMEOUT
            job.process.wait(TIMEOUT)
        status, output, errors = job.finish()
    cause = "rank 0|lost contact with the job's voters" if restarts else "rank 3"
    assert re.search(f"^error: .*({cause})", errors, re.M), errors
    assert (status, len(output.splitlines())) == ((0, 3) if restarts else (1, 0)), errors
    assert ("notice: leaving out node3" in errors) == restarts, errors
    return took


def kinds(cluster):
    """For each kind of round, a function of a folder and a seed."""

    def signalling(number, survives, hosts, folder, seed):
        start = partial(ClusterJob, cluster, folder) if hosts else partial(Job, folder)
        return signal_round(start, seed, number, survives, hosts)

    def cutting(restarts, folder, seed):
        return cut_round(partial(ClusterJob, cluster, folder), seed, restarts)

    for number, hosts, survives in itertools.product(
        [signal.SIGKILL, signal.SIGSTOP], [[], HOSTS], [0, 1]
    ):
        name = f"{number.name} | {'3 hosts' if hosts else 'one host'} | {'`--min-np`' * survives}"
        yield name, partial(signalling, number, survives, hosts)
    yield "Cut link | 3 hosts | ", partial(cutting, False)
    yield "Cut link | 2 hosts | `--max-restarts`", partial(cutting, True)


def main(rounds):
    print("| Fault | Ranks on | Flags | As promised | Longest delay |\n|---|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as root, Cluster(root, 3) as cluster:
        plays, failures = list(kinds(cluster)), 0
        for index, (name, play) in enumerate(plays):
            seeds, delays = range(index, rounds, len(plays)), []
            for seed in seeds:
                try:
                    delays.append(play(Path(tempfile.mkdtemp(dir=root)), seed))
                except Exception:
                    print(f"seed {seed}: {traceback.format_exc()}", file=sys.stderr)
                    failures += 1
            longest = max(delays, default=float("nan"))
            print(f"| {name} | {len(delays)} of {len(seeds)} | {longest:.2f} s |", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
