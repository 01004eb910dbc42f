"""The options that `ibfrun start` and `Cluster` pass on to bfrun."""

import os
import shutil
import sysconfig
from collections.abc import Mapping
from typing import NamedTuple

from bluefog.notebook._profile import ClusterError

#: bfrun's --grace-period for the engines, which end at SIGTERM unless a cell has caught it.
GRACE_PERIOD = 3


class Option(NamedTuple):
    help: str
    #: How `--help` shows its value, or None for a switch.
    value: str | None
    aliases: tuple[str, ...] = ()


#: bfrun checks their values. `ssh_port` stands for `--ssh-port`.
OPTIONS = {
    "num_proc": Option("the number of engines", "N", ("-np",)),
    "hosts": Option("the hosts and their slots, such as a:4,me@b:4", "LIST", ("-H",)),
    "hostfile": Option("a file with a host on each line", "FILE", ("-hostfile",)),
    "ssh_port": Option("the port for ssh", "PORT", ("-p",)),
    "ssh_identity_file": Option("the private key for ssh", "FILE", ("-i",)),
    "ssh_user": Option("the user for ssh, on hosts that name none", "USER"),
    "network_interface": Option("the network between hosts, as names or subnets", "LIST"),
    "mpi": Option("start through mpirun, and use MPI between hosts", None),
    "use_infiniband": Option("have MPI use InfiniBand, through UCX", None),
    "backend": Option("how GPU tensors travel: auto, nccl or mpi", "NAME"),
    "check_timeout": Option("how long a host may take to answer a check", "SECONDS"),
    "host_timeout": Option("how long a host may be out of reach", "SECONDS"),
    "prefix": Option("use the Open MPI whose mpirun is FOLDER/bin/mpirun", "FOLDER"),
    "extra_mpi_flags": Option("more flags for mpirun", "FLAGS"),
    "timeline_filename": Option("set BLUEFOG_TIMELINE for the engines", "FILE"),
    "verbose": Option("print what is started", None),
}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def bfrun_command(options: Mapping[str, object]) -> list[str]:
    """The start of bfrun's command line. Options that are None or False are left out."""
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"there is no option {min(unknown)}; the options are {', '.join(OPTIONS)}")
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    bfrun = shutil.which("bfrun", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if bfrun is None:
        raise ClusterError(f"bfrun is neither in {folders[0]} nor on PATH")
    command = [bfrun, f"--grace-period={GRACE_PERIOD}"]
    for name, value in options.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is not None and each is not False:
                command.append(flag(name) if each is True else f"{flag(name)}={each}")
    return command
