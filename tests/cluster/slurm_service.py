"""A real Slurm on a cluster's hosts, with its controller on the first. It needs no munge."""

import contextlib
import os

import psutil
from bfrun_harness import wait_until

from cluster.namespace_hosts import program


@contextlib.contextmanager
def slurm(cluster):
    """Yields the variables for Slurm's commands. Each node has 4 CPUs and 2 pretended GPUs."""
    folder = cluster.folder / "slurm"
    folder.mkdir()
    nodes = [f"NodeName={host.name} NodeAddr={host.address}" for host in cluster.hosts]
    settings = f"""
        ClusterName=test
        SlurmctldHost=node1({cluster[1].address})
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        TmpFS=/run
        GresTypes=gpu
        StateSaveLocation={folder}/state
        SlurmctldLogFile={folder}/controller.log
        SlurmdLogFile={folder}/%n.log
        SlurmdSpoolDir=/run/slurmd
        NodeName=DEFAULT CPUs=4 Gres=gpu:2
        {os.linesep.join(nodes)}
        PartitionName=all Nodes=ALL Default=YES
    """
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    clean = f"env -i SLURM_CONF={variables['SLURM_CONF']}"
    before = [host.services for host in cluster.hosts]
    try:
        cluster[1].sh(f"{clean} {program('slurmctld')}")
        for host in cluster.hosts:
            host.sh(f"for n in 0 1; do mknod /run/gpu$n c 1 3; done; {clean} {program('slurmd')}")
        states = f"{clean} {program('sinfo')} --noheader --format=%t"
        wait_until(lambda: cluster[1].sh(states) == "idle\n")
        for host in cluster.hosts:
            host.services = host.processes()
        yield variables
    finally:
        for host, services in zip(cluster.hosts, before, strict=True):
            host.services = services
            for process in host.processes() - services:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        wait_until(lambda: not cluster.leftovers())
