"""One-off jobs whose ranks use `bluefog.numpy`."""

import re
import sys
import textwrap

import bfrun_harness
import pytest

from fork_server import forked

IMPORTS = "import numpy as np\nimport bluefog.numpy as bf\n"

each_transport = pytest.mark.parametrize(
    "env",
    [
        pytest.param({"BLUEFOG_TRANSPORT": "auto"}, id="auto"),
        pytest.param({"BLUEFOG_TRANSPORT": "mpi"}, id="mpi", marks=pytest.mark.thorough),
    ],
)


def program(ranks, code):
    """bfrun's arguments for a program that has `np`, `bf` and the harness's names."""
    return bfrun_harness.python(ranks, IMPORTS + textwrap.dedent(code))


def run(folder, ranks, code, env=None, fork=False, flags=""):
    """The exit code, the sorted lines of stdout, and stderr. The job must leave nothing behind.

    With `fork`, the ranks start with torch already imported; see fork_server.py.
    """
    arguments = forked(program(ranks, code)) if fork else program(ranks, code)
    status, output, errors = bfrun_harness.run(folder, [*flags.split(), *arguments], env=env)
    # Where a call was made is tested in faults/.
    return status, sorted(re.sub(r" \(at <string>:\d+\)", "", output).splitlines()), errors


def run_plain(folder, code):
    """As `run`, under plain `python` and with no imports made."""
    arguments = ["-c", textwrap.dedent(code)]
    status, output, errors = bfrun_harness.run(folder, arguments, launcher=[sys.executable])
    return status, output.splitlines(), errors
