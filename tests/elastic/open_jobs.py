"""Jobs that take newcomers, and a program for them that notes what each process does."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack

from bfrun_harness import BFRUN, Job, wait_until

import fork_server

SECRET = "a secret for tests"
#: A newcomer's own weights have this value, so that any trace of them shows.
FRESH = 1e6
PRELUDE = f"""\
import json, os, signal, sys, time
from pathlib import Path
import torch
import bluefog.torch as bf

def note(kind, **values):
    values |= dict(host=os.uname().nodename, time=time.time())
    with open(f"notes-{{os.getpid()}}-{{values['host']}}", "a") as file:
        print(json.dumps(dict(kind=kind, rank=bf.rank(), pid=os.getpid(), **values)), file=file)

def pace():
    os.path.exists("hurry") or time.sleep(0.1)

def new_model():
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.float64)
    torch.nn.init.constant_(model.weight, {FRESH} if bf.is_newcomer() else bf.rank())
    return model

bf.init()
note("start", is_newcomer=bf.is_newcomer(), size=bf.size())
"""
#: Fits a model to 64 numbers. It is slow until the test says `hurry`.
SETUP = """
model = new_model()
optimizer = bf.GossipOptimizer(torch.optim.Adam(model.parameters(), 0.1), model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
sampler = bf.ElasticSampler(range(64))
loader = torch.utils.data.DataLoader(range(64), 2, sampler=sampler)
options = dict(scheduler=scheduler, sampler=sampler)
total = 300
"""
LOOP = """
batches = iter(loader)
for step in bf.steps(total, model, optimizer, **options):
    batch = next(batches)
    optimizer.zero_grad()
    (model.weight - batch / 64).square().sum().backward()
    optimizer.step()
    lr, weight = optimizer.param_groups[0]["lr"], model.weight[0, 0].item()
    note("step", step=step, lr=lr, weight=weight, batch=batch.tolist(), alive=bf.alive_ranks())
    scheduler.step()
    {body}
    pace()
note("end", weight=model.weight.tolist(), size=bf.size())
print("the end")
"""


def training(setup="", body=""):
    """The usual program. `setup` runs before the loop, and `body` at the end of each step."""
    body = textwrap.indent(textwrap.dedent(body), "    ").strip()
    return SETUP + textwrap.dedent(setup) + LOOP.format(body=body)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class OpenJob(ExitStack):
    """All the launchers of one job. A rank that must start its program again cannot be `forked`."""

    def __init__(self, folder, code, env=None, forked=True):
        super().__init__()
        self.folder, self.code, self.port = folder, code, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.python = fork_server.python() if forked else [sys.executable]
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        self.env = {"BLUEFOG_SECRET": SECRET, **cache, **(env or {})}

    def start(self, launcher, code=None, env=None, folder=None):
        program = [*self.python, "-c", PRELUDE + textwrap.dedent(code or self.code)]
        return self.enter_context(self._new(folder or self.folder, launcher, program, env or {}))

    def _new(self, folder, launcher, program, env):
        return Job(folder, program, env=self.env | env, launcher=launcher)

    def bfrun(self, flags, **options):
        return self.start([BFRUN, *flags.split()], **options)

    def open(self, flags, **options):
        job = self.bfrun(f"{flags} --port {self.port}", **options)
        self.wait_for("step")
        return job

    def join(self, ranks=1, **options):
        return self.bfrun(f"--join {self.address} -np {ranks}", **options)

    def notes(self, kind, **values):
        lines = (line for path in self.folder.glob("notes-*") for line in path.open())
        notes = (json.loads(line) for line in lines if line.endswith("\n"))
        return [it for it in notes if it.items() >= (values | {"kind": kind}).items()]

    def wait_for(self, kind, count=1, **values):
        wait_until(lambda: len(self.notes(kind, **values)) >= count)
        return self.notes(kind, **values)

    def wait_for_members(self, *ranks):
        """Until each of these ranks has taken a further step, with only the others beside it."""
        wanted = [{"rank": rank, "alive": list(ranks)} for rank in ranks]
        counts = [len(self.notes("step", **values)) for values in wanted]
        for count, values in zip(counts, wanted, strict=True):
            self.wait_for("step", count + 1, **values)

    def status(self):
        return subprocess.check_output([BFRUN, "status", self.address], env=self.env, text=True)

    def pid_of(self, rank):
        return max(self.notes("step", rank=rank), key=lambda it: it["step"])["pid"]

    def signal(self, number, *ranks):
        for pid in list(map(self.pid_of, ranks)):
            os.kill(pid, number)

    def finish(self, *launchers):
        """Lets the job run to its end. Gives each launcher's exit code and stderr."""
        (self.folder / "hurry").touch()
        return [ending(launcher) for launcher in launchers]

    def assert_trained_together(self, *ranks):
        """These ranks have ended with one model, and no process has strayed from the others."""
        ends, steps = self.notes("end"), self.notes("step")
        assert sorted(it["rank"] for it in ends) == list(ranks)
        assert all(it["weight"] == ends[0]["weight"] for it in ends)
        assert abs(ends[0]["weight"][0][0] - 0.5) < 0.1
        assert max(abs(it["weight"]) for it in steps) < 10
        assert all(abs(it["lr"] / (0.1 * 0.99 ** it["step"]) - 1) < 1e-9 for it in steps)

    def sample_counts(self):
        """How often the rarest and the commonest sample have been trained on."""
        samples = [sample for it in self.notes("step") for sample in it["batch"]]
        counts = list(map(samples.count, range(64)))
        return min(counts), max(counts)


def ending(launcher):
    _, errors = launcher.process.communicate(timeout=120)
    return launcher.process.returncode, errors.decode()
