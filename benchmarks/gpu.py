"""Runs the benchmarks for GPUs within a time limit, the most telling first.

Each is a job of its own, so that one that fails or hangs costs only its own rows and time.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

#: By name: the script and its arguments, and the seconds that it may take while there are as many.
JOBS = {
    "kernel": (["gpu_kernel.py"], 50),
    "gpt2": (["gpu_training.py", "GPT-2"], 110),
    "resnet": (["gpu_training.py", "ResNet-50"], 75),
    "calls": (["gpu_calls.py", "neighbor_allreduce"], 60),
    "compression": (["gpu_compression.py"], 90),
    "allreduce": (["gpu_calls.py", "allreduce"], 55),
    "optimizer": (["gpu_calls.py", "optimizer"], 60),
}
#: Seconds for a job's last round and its exit, and then for a job that has to be stopped.
TO_END, TO_STOP = 10, 10
#: What a job exits with if it has left rows out.
INCOMPLETE = 3


def run(name: str, ranks: int, seconds: float, flags: list[str]) -> str:
    """Returns how the job has ended."""
    script, *arguments = JOBS[name][0]
    # MPI is for mpi4py, which times the turns.
    command = [str(Path(sys.executable).with_name("bfrun")), "--mpi", "--grace-period", "3"]
    command += ["-np", str(1 if name == "kernel" else ranks)]
    command += [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    command += [f"--until={time.time() + seconds - TO_END}", *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as job:
        try:
            status = job.wait(seconds)
        except subprocess.TimeoutExpired:
            job.terminate()
            try:
                job.wait(TO_STOP)
            except subprocess.TimeoutExpired:
                job.kill()
            return f"STOPPED after {seconds:.0f} s"
    return {0: "complete", INCOMPLETE: "INCOMPLETE"}.get(status, f"FAILED with code {status}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=540, help="the limit for all together")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--cpu", action="store_true", help="rehearse with Gloo and small models")
    parser.add_argument("--ordered", action="store_true", help="as beside torch's process group")
    options = parser.parse_args()
    flags = ["--cpu"] * options.cpu + ["--ordered"] * options.ordered
    if options.ranks < 2:
        parser.error(f"gossip needs at least 2 ranks, not {options.ranks}; they may share a GPU")
    end, endings = time.monotonic() + options.seconds - TO_STOP, {}
    for at, name in enumerate(options.only):
        left, own = end - time.monotonic(), JOBS[name][1]
        # What the earlier jobs have not used goes to the later ones.
        share = left * own / sum(JOBS[later][1] for later in options.only[at:])
        if left < 2 * TO_END:
            endings[name] = "NOT RUN, for lack of time"
        else:
            print(f"\n== {name}, with {left:.0f} s left", flush=True)
            endings[name] = run(name, options.ranks, min(left, max(own, share)), flags)
    print("", *(f"{name}: {ending}" for name, ending in endings.items()), sep="\n")
    sys.exit(set(endings.values()) != {"complete"})
