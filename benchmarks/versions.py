"""Times this build against another in one process, so that a few percent can be told from noise.

bfrun --mpi -np 2 python benchmarks/versions.py OTHER_CHECKOUT/python
"""

import argparse
import importlib
import sys
from types import ModuleType

import bluefog.torch as bf
from bluefog.common.util import env
from peers import checked, sample
from timing import SIZES, WORLD, medians, report, size_name


def load_other(folder: str) -> ModuleType:
    """Its `bluefog.torch`, initialised. It stays out of touch with bfrun, whose version differs."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("bluefog")}
    sys.path.insert(0, folder)
    other = importlib.import_module("bluefog.torch")
    with env(BLUEFOG_CONTROL=""):
        other.init()
    sys.path.pop(0)
    sys.modules.update(ours)
    return other


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="holds the other build's package")
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="in bytes")
    options = parser.parse_args()
    if WORLD.size != 2:
        parser.error("this needs 2 ranks")
    bf.init()
    other = load_other(options.folder)
    for call in ("neighbor_allreduce", "allreduce_"):
        methods = {"this": getattr(bf, call), "other": getattr(other, call)}
        rows = []
        for size in options.sizes:
            start = sample(WORLD.rank, size)
            mean = (start + sample(WORLD.rank + 1, size)) / 2
            rows.append((size_name(size), medians(checked(methods, start, mean))))
        report(call, rows, [("this", "other")])
