"""Runs bfrun on a host of a cluster, and checks that it leaves nothing on any host."""

import psutil
from bfrun_harness import BFRUN, Job

from cluster.namespace_hosts import BANNER

#: Each host takes all of this machine's cores for its own, so its ranks would spin for them.
SHARED_CORES = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}


class ClusterJob(Job):
    """`wrapper` is a command that runs bfrun, such as `salloc`."""

    def __init__(self, cluster, folder, arguments, *, on=1, wrapper=(), program=BFRUN, **options):
        self.cluster, transport = cluster, options.get("env", {}).get("BLUEFOG_TRANSPORT")
        self.uses_mpirun = transport == "mpi" or bool({"--mpi", "--use-infiniband"} & {*arguments})
        launcher = [*cluster[on].enter(folder), *wrapper, program]
        options["env"] = SHARED_CORES | options.get("env", {})
        super().__init__(folder, arguments, launcher=launcher, **options)

    def __exit__(self, *error):
        super().__exit__(*error)
        for host in self.cluster.hosts:  # So that one failed test does not fail the rest.
            host.sh("find /dev/shm -mindepth 1 -delete")

    def bfrun(self):
        """The process to signal, since `self.process` is only `nsenter`."""
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def signal_rank(self, rank, number):
        """The rank has also written its host's name to `host<rank>`."""
        name, pid = ((self.folder / f"{it}{rank}").read_text() for it in ("host", "pid"))
        self.cluster[int(name.removeprefix("node"))].sh(f"kill -{int(number)} {pid}")

    def processes(self):
        return [it for host in self.cluster.hosts for it in host.processes() - host.services]

    def leftovers(self):
        return self.cluster.leftovers() + list(self.temporary.iterdir())

    def assert_clean(self):
        self.wait_until_clean()  # sshd's processes for a login end a moment after its client.

    def finish(self, input=None):
        code, out, err = super().finish(input)
        # mpirun passes on what its own logins print.
        return code, out, err.replace(BANNER, "") if self.uses_mpirun else err
