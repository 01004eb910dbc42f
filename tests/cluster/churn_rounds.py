"""Hosts of an open job that die, are cut off or are replaced. As a script, it trains on the digits
through each kind of round with the default settings, and prints a table."""

import re
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
from bfrun_harness import BFRUN, wait_until

from cluster.cluster_harness import SHARED_CORES, ClusterJob
from cluster.namespace_hosts import Cluster
from elastic.open_jobs import OpenJob

OPEN = "--min-np 2 --max-np 6 --port 7000"
DIGITS = f"""
sys.path.insert(0, {str(Path(__file__).parents[2] / "examples")!r})
from train_digits import *
torch.manual_seed(0)
data, test = load_data()
dataset = torch.utils.data.TensorDataset(*data)
sampler = bf.ElasticSampler(dataset)
batches = iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=sampler))
model = make_model()
optimizer = bf.GossipOptimizer(make_optimizer(model), model)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
options = dict(scheduler=scheduler, sampler=sampler, checkpoint="saved", every=20)
for step in bf.steps(600, model, optimizer, **options):
    learn(model, optimizer, Digits(*next(batches)))
    scheduler.step()
    note("step", step=step, alive=bf.alive_ranks())
    pace()
note("end", accuracy=accuracy(model, test))
print("the end")
"""


class JobOnHosts(OpenJob):
    def __init__(self, cluster, folder, code, env=None):
        super().__init__(folder, code, env, forked=False)
        self.cluster = cluster

    def _new(self, folder, launcher, program, env):
        on, command, *flags = launcher
        env = SHARED_CORES | self.env | env
        return ClusterJob(self.cluster, folder, [*flags, *program], on=on, program=command, env=env)

    def on(self, host, flags):
        return self.start([host, BFRUN, *flags.split()])

    def from_one_bfrun(self):
        launcher = self.on(1, f"-np 3 -H node1,node2,node3 {OPEN}")
        self.wait_for_members(0, 1, 2)
        return launcher

    def with_a_bfrun_each(self):
        """Rank r is on host r + 1."""
        launchers = [self.on(1, OPEN.replace("--min-np 2", "-np 1 --min-np 1"))]
        for host in 2, 3:
            self.wait_for_members(*range(host - 1))
            launchers.append(self.on(host, f"--join node{host - 1}:7000 -np 1"))
        self.wait_for_members(0, 1, 2)
        # The voters follow the hosts a moment later.
        while self.cluster[1].sh(self._status_command()).count("votes") < 3:
            time.sleep(0.05)
        return launchers

    def _status_command(self):
        return f"BLUEFOG_SECRET='{self.env['BLUEFOG_SECRET']}' {BFRUN} status localhost:7000"

    def cut_off(self, host):
        link = f"ip link set main-{host}"
        return self.cluster.switch.changed(f"{link} nomaster", f"{link} master main")

    def kill_all_on(self, host):
        for process in self.cluster[host].processes() - self.cluster[host].services:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def assert_success(self, *launchers):
        results = self.finish(*launchers)
        assert [status for status, _ in results] == [0] * len(launchers), results
        return [errors for _, errors in results]

    def longest_pause(self):
        """Of the job as a whole: the longest time in which no rank took a step."""
        times = sorted(it["time"] for it in self.notes("step"))
        return max(later - earlier for earlier, later in pairwise(times))


def undisturbed(job):
    job.assert_success(job.from_one_bfrun())
    return 0, 1, 2


def host_vanishes(job, host):
    """It says nothing, as when its power is cut."""
    launchers, rest = job.with_a_bfrun_each(), sorted({0, 1, 2} - {host - 1})
    with job.cut_off(host):
        job.kill_all_on(host)
        job.wait_for_members(*rest)
        for errors in job.assert_success(*(launchers[rank] for rank in rest)):
            assert f"rank {host - 1} froze or was cut off" in errors
    return rest


def host_of_one_bfrun_vanishes(job):
    launcher = job.from_one_bfrun()
    with job.cut_off(3):
        job.kill_all_on(3)
        job.wait_for_members(0, 1)
        job.assert_success(launcher)
    return 0, 1


def bfrun_is_killed(job):
    """The rank of its own host ends with it. The others go on, and write their output to files."""
    job.from_one_bfrun().bfrun().kill()
    job.wait_for_members(1, 2)
    newcomer = job.on(1, "--join node3:7000 -np 1")
    job.wait_for_members(0, 1, 2)
    job.assert_success(newcomer)
    job.wait_for("end", 3)
    wait_until(
        lambda: "the end" in "".join(map(Path.read_text, job.folder.glob("bfrun-*-rank1.*")))
    )
    return 0, 1, 2


def partition(job, host):
    launchers, rest = job.with_a_bfrun_each(), sorted({0, 1, 2} - {host - 1})
    with job.cut_off(host):
        job.wait_for_members(*rest)
        stopped = job.notes("step", host=f"node{host}")
        for _ in range(10):
            job.wait_for_members(*rest)
        assert job.notes("step", host=f"node{host}") == stopped
        assert max(stopped, key=lambda it: it["step"])["alive"] == [0, 1, 2]
    job.wait_for_members(0, 1, 2)
    errors = job.assert_success(*launchers)
    assert re.search(r"gone on without rank \d, which starts again", errors[host - 1])
    return 0, 1, 2


def rolling_replacement(job):
    """Each of the three hosts gets notice once another has come. It needs six."""
    old, new, ranks = job.with_a_bfrun_each(), [], {0, 1, 2}
    for leaver, launcher in enumerate(old):
        new.append(job.on(4 + leaver, f"--join node{leaver + 1}:7000 -np 1"))
        ranks.add(min(set(range(4)) - ranks))
        job.wait_for_members(*sorted(ranks))
        launcher.bfrun().terminate()
        launcher.process.wait(60)
        ranks.remove(leaver)
        job.wait_for_members(*sorted(ranks))
    job.assert_success(*new)
    assert {it["host"] for it in job.notes("end")} == {"node4", "node5", "node6"}
    return sorted(ranks)


ROUNDS = {
    "None": undisturbed,
    **{f"Host {host} of 3 vanishes": partial(host_vanishes, host=host) for host in (1, 2, 3)},
    "The same, under one bfrun": host_of_one_bfrun_vanishes,
    "That bfrun is killed": bfrun_is_killed,
    **{f"Host {host} is cut off, and comes back": partial(partition, host=host) for host in (1, 3)},
    "Every host is replaced in turn": rolling_replacement,
}


def main():
    print("| Fault | Longest pause | Accuracy |\n|---|--:|--:|")
    baseline, failures = None, 0
    with tempfile.TemporaryDirectory() as root, Cluster(root, 6) as cluster:
        for name, play in ROUNDS.items():
            try:
                with JobOnHosts(cluster, Path(tempfile.mkdtemp(dir=root)), DIGITS) as job:
                    ranks = play(job)
                assert sorted(it["rank"] for it in job.notes("end")) == list(ranks)
                [score] = {it["accuracy"] for it in job.notes("end")}
                print(f"| {name} | {job.longest_pause():.1f} s | {score:.1%} |", flush=True)
                baseline = baseline or score
                assert abs(score - baseline) <= 0.01
            except Exception:
                print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
                failures += 1
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
