"""The plugin of `make test-gpu`, whose time may run out.

It puts the most telling tests first, prints a failure at once, and says what was left out.
"""

from collections import Counter
from pathlib import Path

import gpus
import pytest

#: Words in the names of the tests that the others depend on, in order.
FIRST = ("nccl_that_we_find", "send_to_itself", "nccl_is_used", "rounds_as", "slow_stream")


def pytest_addoption(parser):
    parser.addoption("--left-out", type=Path, help="where to list the tests that did not run")


def _job_size(item):
    shape = item.callspec.params.get("job_shape") if hasattr(item, "callspec") else None
    return shape[0] if shape else 2


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """`FIRST`, then this folder's quick tests, then the rest. Among the last two, every test has
    one case before any has a second."""
    counts, keys = Counter(), {}
    # One rank exchanges nothing, and five take long on one GPU.
    for item in sorted(items, key=lambda item: _job_size(item) not in (2, 3)):
        place = next((at for at, words in enumerate(FIRST) if words in item.name), len(FIRST))
        is_here = item.path.parent == gpus.FOLDER
        is_late = not is_here or bool(item.get_closest_marker("thorough"))
        test = item.path, item.originalname, is_late
        counts[test] += 1
        keys[item] = (place if is_here else len(FIRST)), is_late, counts[test]
    items.sort(key=keys.get)


class _Progress:
    def __init__(self, config):
        self.terminal = config.pluginmanager.get_plugin("terminalreporter")
        self.path, self.left = config.getoption("left_out"), []

    def pytest_collection_finish(self, session):
        self.left = [item.nodeid for item in session.items]

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.terminal.write_line(report.longreprtext)
        if report.when == "teardown":
            self.left.remove(report.nodeid)

    def pytest_unconfigure(self):
        """This comes after pytest's own summary, which counts only the tests that ran."""
        self.path.write_text("".join(f"{test}\n" for test in self.left))
        if self.left:
            self.terminal.write_line(
                f"NOT RUN: {len(self.left)} tests were left out or interrupted. To run them: "
                f"make test-gpu TEST_GPUS={gpus.MODE} GPU_TESTS=@{self.path}"
            )


def pytest_sessionstart(session):
    session.config.pluginmanager.register(_Progress(session.config))
