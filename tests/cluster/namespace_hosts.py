"""Hosts made of Linux namespaces, each with a real sshd. Needs root; changes nothing outside.

Every host has its own network, host name, processes, mounts, /dev/shm and /etc/hosts. They share
the rest of the file system, as if over NFS. Host N is `nodeN`, and has:

- 10.77.0.N, which its name stands for on the other hosts, on an interface whose name differs from
  host to host. On node3 that interface is a bridge, `br0`, which holds the port `eno1`.
- 10.88.0.N and fd00:88::N on `fastN`, a second network.
- Decoys: 172.17.0.1 on `docker0`, and its own name mapped to 127.0.1.1.

There is no route and no name server beyond the cluster. ssh works as root on port 22. On port 2222
it takes only `Cluster.other_key`. `guest` is root under another name, with `sh` as its shell.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil

TIMEOUT = 60
#: The first process of a namespace. It reaps orphans, and ends with the test run however that ends.
INIT = ["bash", "-c", "echo ready; read -r _"]
#: What each login as root prints.
BANNER = "a login script that talks"


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    assert path, f"the cluster tests need {name}; .ci/run shows how to install it"
    return os.path.abspath(path)


class Namespace:
    """All that runs in it is killed when it is closed."""

    def __init__(self):
        kinds = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        self.holder = subprocess.Popen(["unshare", *kinds, *INIT], **pipes)
        assert self.holder.stdout.readline() == b"ready\n", "cannot make namespaces; are you root?"
        (self.init,) = psutil.Process(self.holder.pid).children()

    def enter(self, directory="/"):
        """What to put before a command to run it here. It runs as a child of this `nsenter`."""
        kinds = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", f"--target={self.init.pid}", *kinds, "env", f"--chdir={directory}"]

    def sh(self, script):
        """Returns the script's stdout, and fails if it does."""
        command = [*self.enter(), "sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin\n{script}"]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": TIMEOUT}
        result = subprocess.run(command, text=True, check=False, **options)
        assert result.returncode == 0, f"{script}\n{result.stderr}"
        return result.stdout

    @contextlib.contextmanager
    def changed(self, do, undo):
        self.sh(do)
        try:
            yield
        finally:
            self.sh(undo)

    def covered(self, path, source=None):
        """For a while, puts `source` or an empty folder in the place of `path`."""
        how = f"--bind {shlex.quote(str(source))}" if source else "-t tmpfs none"
        path = shlex.quote(str(path))
        return self.changed(f"mount {how} {path}", f"umount --lazy {path}")

    def processes(self):
        def namespace(process):
            with contextlib.suppress(OSError, psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    return os.readlink(f"/proc/{process.pid}/ns/pid")

        ours = namespace(self.init)
        return {process for process in psutil.process_iter() if namespace(process) == ours}

    def close(self):
        self.holder.communicate(timeout=TIMEOUT)


class Host(Namespace):
    def __init__(self, number):
        super().__init__()
        self.number, self.name, self.address = number, f"node{number}", f"10.77.0.{number}"
        self.interface = {1: "eth0", 2: "ens3", 3: "br0"}.get(number, f"enp{number}s0")
        self.port = "eno1" if self.interface == "br0" else self.interface
        #: The processes that belong to the host rather than to a test.
        self.services = set()

    def leftovers(self):
        files = Path(f"/proc/{self.init.pid}/root/dev/shm").iterdir()
        return [*self.processes() - self.services, *files]

    def sent(self, interface):
        """The bytes that have left by an interface."""
        return int(self.sh(f"cat /sys/class/net/{interface}/statistics/tx_bytes"))


class Cluster:
    """Use it in a `with` block. `cluster[1]` is node1."""

    def __init__(self, folder, size):
        self.folder, self.size = Path(folder), size
        self.other_key = self.folder / "other key"

    def __getitem__(self, number):
        return self.hosts[number - 1]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.switch = stack.enter_context(contextlib.closing(Namespace()))
            numbers = range(1, self.size + 1)
            self.hosts = [stack.enter_context(contextlib.closing(Host(n))) for n in numbers]
            self._write_files()
            self.switch.sh("for n in main fast; do ip link add $n up type bridge; done")
            for host in self.hosts:
                self._wire(host)
                self._boot(host)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def leftovers(self):
        return [item for host in self.hosts for item in host.leftovers()]

    def _write_files(self):
        folder, home = self.folder, self.folder / "home"
        (home / ".ssh").mkdir(parents=True)
        for key in (folder / "host_key", home / ".ssh/id_ed25519", self.other_key):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        files = {
            "home/.ssh/known_hosts": "* " + (folder / "host_key.pub").read_text(),
            "home/.bashrc": f"printf '{BANNER}'\n",
            "other.pub": Path(f"{self.other_key}.pub").read_text(),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "passwd": f"root:*:0:0::{home}:/bin/bash\nguest:*:0:0::{home}:/bin/sh\n"
            "sshd:*:65533:65534::/run/sshd:/bin/false\nnobody:*:65534:65534::/:/bin/false\n",
            "sshd_config": f"""
                Port 22
                Port 2222
                HostKey {folder}/host_key
                PidFile none
                StrictModes no
                # Hosts share /tmp and repeat process ids, by which plain mpirun names its folders.
                SetEnv TMPDIR=/run
                AuthorizedKeysFile {home}/.ssh/id_ed25519.pub
                Match LocalPort 2222
                    AuthorizedKeysFile {folder}/other.pub
            """,
        }
        for host in self.hosts:
            others = [other for other in self.hosts if other is not host]
            lines = [f"{other.address} {other.name} {other.name}.test\n" for other in others]
            own = f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{host.address} {host.name}.test\n"
            files[f"hosts{host.number}"] = own + "".join(lines)
        for name, text in files.items():
            (folder / name).write_text(text)

    def _wire(self, host):
        for bridge, name in [("main", host.port), ("fast", f"fast{host.number}")]:
            # Only here do process ids mean what they do to us.
            inside = ["nsenter", f"--target={self.switch.init.pid}", "--net", program("ip")]
            near = ["link", "add", f"{bridge}-{host.number}", "up", "master", bridge]
            far = ["type", "veth", "peer", "name", name, "netns", str(host.init.pid)]
            subprocess.run([*inside, *near, *far], check=True, timeout=TIMEOUT)

    def _boot(self, host):
        number, folder = host.number, self.folder
        if host.port != host.interface:
            host.sh(f"ip link add br0 type bridge; ip link set {host.port} up master br0")
        host.sh(f"""
            echo {host.name} >/proc/sys/kernel/hostname
            mount -t sysfs none /sys
            mount -t tmpfs none /run
            mount -t tmpfs -o size=64m none /dev/shm
            mount --bind {folder}/hosts{number} /etc/hosts
            for file in passwd nsswitch.conf; do mount --bind {folder}/$file /etc/$file; done
            ip link add docker0 type bridge
            ip link add container up master docker0 type veth peer name inside
            for link in lo docker0 inside {host.interface} fast{number}
            do ip link set $link up; done
            ip address add 172.17.0.1/16 dev docker0
            ip address add {host.address}/24 dev {host.interface}
            ip address add 10.88.0.{number}/24 dev fast{number}
            ip address add fd00:88::{number}/64 dev fast{number} nodad
            mkdir /run/sshd
            env -i {program("sshd")} -f {folder}/sshd_config -E {folder}/sshd{number}.log
            until ss -Hltn 'sport = 22' | grep -q .; do sleep 0.02; done
            until ip link show {host.interface} | grep -q 'state UP'; do sleep 0.02; done
        """)
        host.services = host.processes()
