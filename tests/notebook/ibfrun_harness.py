"""Runs ibfrun with a private IPython folder, and cells on its engines."""

import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager

import ipyparallel
import psutil
from bfrun_harness import BFRUN, TIMEOUT, Job

from bluefog.notebook._cluster import await_output

IBFRUN = BFRUN.with_name("ibfrun")
EXCHANGE = """
    import numpy as np, bluefog.numpy as bf
    bf.init()
    print(bf.rank(), bf.allreduce(np.ones(1), average=False)[0])
"""
NO_CLUSTER = "profile bluefog has no cluster\n"


def private(folder):
    return {"IPYTHONDIR": str(folder / "ipython"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "torch")}


def security(folder, profile="bluefog"):
    return folder / "ipython" / f"profile_{profile}" / "security"


def configure(folder, program, code, profile="bluefog"):
    """Has `ipcontroller` or `ipengine` run the code as it starts."""
    settings = security(folder, profile).parent / f"{program}_config.py"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(textwrap.dedent(code))


def hurried(condition):
    """An ibfrun whose clock stands still until `condition` holds, and then races ahead."""
    program = f"""
        import itertools, os, sys
        from bluefog.notebook import _command
        class Hurried(_command.Supervisor):
            def __init__(self, *arguments):
                leaps = itertools.count(1000, 1000)
                super().__init__(*arguments, clock=lambda: next(leaps) if {condition} else 0)
        _command.Supervisor = Hurried
        sys.exit(_command.main())
    """
    return [sys.executable, "-c", textwrap.dedent(program)]


def ibfrun(folder, *arguments):
    """The exit code, stdout and stderr of a command that ends by itself."""
    done = subprocess.run(
        ["env", f"IPYTHONDIR={folder / 'ipython'}", IBFRUN, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    return done.returncode, done.stdout, done.stderr


@contextmanager
def started(folder, size, *options, env=None, profile="bluefog", launcher=(IBFRUN,)):
    """A running `ibfrun start`, and a client of it."""
    arguments = ["start", "-np", str(size), "--ipython-profile", profile, *options]
    with Job(folder, arguments, launcher=launcher, env=private(folder) | (env or {})) as job:
        assert b"ready" in job.process.stdout.readline(), job.finish()
        client = ipyparallel.Client(profile=profile, ipython_dir=str(folder / "ipython"))
        with closing(client):
            await_output(client)
            yield job, client


def controller_of(job):
    children = psutil.Process(job.process.pid).children()
    (controller,) = (it for it in children if "bluefog.notebook._controller" in it.cmdline())
    return controller


def submit(view, code):
    return view.execute(textwrap.dedent(code), silent=False, block=False)


def keep_busy(job, client):
    """Returns a cell that never ends, once an engine is in it."""
    (job.folder / "busy").unlink(missing_ok=True)
    result = submit(client[:], "import time; open('busy', 'w').close(); time.sleep(600)")
    job.wait_for("busy")
    return result


def assert_engines_died(result):
    errors = result.get(TIMEOUT, return_exceptions=True)
    assert all("died" in str(error) for error in errors), errors


def outcomes(result):
    """For each engine, what the cell printed or else its exception."""
    return [
        f"{it.ename}: {it.evalue}" if isinstance(it, ipyparallel.RemoteError) else printed.strip()
        for it, printed in zip(
            result.get(TIMEOUT, return_exceptions=True),
            result.wait_for_output(TIMEOUT) and result.stdout,
            strict=True,
        )
    ]


def cell(client, code):
    return outcomes(submit(client[:], code))
