"""Runs every benchmark of docs/performance.md, each as a job of its own."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

#: The script, its ranks (0 if it starts its own), its transport, and its arguments.
JOBS: list[tuple[str, int, str, list[str]]] = [
    ("exchange", 2, "auto", []),
    ("exchange", 4, "auto", ["4096"]),
    ("many_tensors", 2, "auto", []),
    ("training", 2, "auto", []),
    ("wrapper_time", 2, "auto", []),
    ("wrapper_memory", 8, "auto", []),
    ("scale", 0, "auto", []),
    ("allreduce", 2, "auto", []),
    ("allreduce", 4, "auto", []),
    ("windows", 2, "auto", []),
    ("survival", 0, "auto", []),
    ("footprint", 4, "auto", []),
    ("footprint", 32, "auto", []),
    ("footprint", 4, "tcp", []),
    ("footprint", 4, "mpi", []),
    ("engines", 0, "auto", []),
    ("timeline_cost", 2, "auto", []),
    ("report_time", 0, "auto", []),
]
TIMEOUT = 600

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sorted({job[0] for job in JOBS}))
    only = parser.parse_args().only
    for script, ranks, transport, arguments in JOBS:
        if only in (None, script):
            path = Path(__file__).with_name(f"{script}.py")
            # For mpi4py, which times the turns and is a contender.
            launcher = ["bfrun", "--mpi", "-np", str(ranks)] if ranks else []
            print(f"\n== BLUEFOG_TRANSPORT={transport}", *launcher, path.name, flush=True)
            subprocess.run(
                [*launcher, sys.executable, path, *arguments],
                env=os.environ | {"BLUEFOG_TRANSPORT": transport},
                timeout=TIMEOUT,
                check=True,
            )
