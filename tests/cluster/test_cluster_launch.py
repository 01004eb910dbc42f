"""What reaches the ranks of other hosts, and over which network."""

import json
import os
import re
import shlex
import shutil
import sys
import textwrap
from unittest import mock

import pytest
from bfrun_harness import BFRUN, TIMEOUT, each_start, python

from cluster.cluster_harness import SHARED_CORES

WHERE = """
    import socket
    import bluefog.numpy as bf
    bf.init()
    names = bf.allgather_object((socket.gethostname(), bytes(1 << 20)))
    if rank == 0:
        print(*(name for name, _ in names), os.environ["BLUEFOG_LAUNCHER_ADDRESS"])
"""


@pytest.mark.parametrize(
    ("flags", "expected", "is_fast"),
    [
        ("-H node2:2,node1,node3", "node2 node2 node1 node3 10.77.0.1", False),
        ("-H node3.test,node1.test,node1", "node3 node1 node1 10.77.0.1", False),
        ("-H node3,node2:2", "node3 node2 node2 10.77.0.1", False),
        ("-H node1,[fd00:88::2]:1,10.88.0.3", "node1 node2 node3 10.88.0.1", True),
        ("-H node1,node2 --network-interface fast2,fast1", "node1 node2 10.88.0.1", True),
        ("-H node1,node2 --network-interface 10.88.0.0/16", "node1 node2 10.88.0.1", True),
        ("-H node1,node2 --network-interface fd00:88::/64", "node1 node2 fd00:88::1", True),
        ("--mpi -H node3,node2:2", "node3 node2 node2 10.77.0.1", False),
        ("--mpi -H node2,node1 --network-interface ens3,eth0", "node2 node1 10.77.0.1", False),
    ],
)
def test_ranks_land_in_order_and_keep_to_one_network(cluster, run, flags, expected, is_fast):
    host = cluster[int(expected[4])]
    interfaces = [host.interface, f"fast{host.number}"]
    before = [host.sent(name) for name in interfaces]
    arguments = [*flags.split(), *python(expected.count("node"), WHERE)]
    assert run(arguments) == (0, f"{expected}\n", "")
    sent = [host.sent(name) - start for name, start in zip(interfaces, before, strict=True)]
    assert sent[is_fast] > 1 << 20 > sent[not is_fast]


@each_start
def test_a_router_between_the_hosts_is_no_obstacle(cluster, run, flags):
    def moved(host, subnet):
        address = f"{subnet}.2/24 dev {host.interface}"
        route = f"10.90.0.0/16 via {subnet}.1"
        return host.changed(
            f"ip address add {address}; ip route add {route}",
            f"ip route del {route}; ip address del {address}",
        )

    gateways = "for n in 1 2; do ip address {} 10.90.$n.1/24 dev main; done"
    forward = "; echo 1 >/proc/sys/net/ipv4/ip_forward"
    router = cluster.switch.changed(gateways.format("add") + forward, gateways.format("del"))
    with router, moved(cluster[1], "10.90.1"), moved(cluster[2], "10.90.2"):
        result = run([*flags, "-H", "node1,10.90.2.2", *python(2, WHERE)])
    # mpirun warns, since it looks for a subnet only among each interface's first addresses.
    assert result == (0, "node1 node2 10.90.1.2\n", result[2] if flags else "")


def test_ssh_takes_a_port_a_key_and_users(cluster, run):
    flags = ["-p", "2222", "-i", cluster.other_key, "--ssh-user", "guest"]
    program = ["-np", "2", "--tag-output", "sh", "-c", "echo $USER ${SSH_CONNECTION##* }"]
    code, out, err = run([*flags, "-H", "node2,root@node3", *program])
    assert (code, sorted(out.splitlines()), err) == (0, ["[0] guest 2222", "[1] root 2222"], "")


def test_mpirun_logs_in_as_bfrun_does(cluster, run, tmp_path):
    key = shutil.copy(cluster.other_key, tmp_path / "key")
    flags = ["--mpi", "-p", "2222", "-i", key, "--ssh-user", "guest", "-H", "node2,node3"]
    assert run([*flags, "-np", "2", "sh", "-c", "echo $USER $A"], env={"A": "b"}) == (
        0,
        "guest b\n" * 2,
        "",
    )


def ssh_config(cluster, text):
    """A block in which this is the user's ssh_config."""
    path = cluster.folder / "home/.ssh/config"
    return cluster[1].changed(f"printf {shlex.quote(text)} >{path}", f"rm {path}")


def test_settings_for_other_uses_of_ssh_do_not_apply(cluster, run):
    text = "StdinNull yes\nSessionType none\nForkAfterAuthentication yes\nRequestTTY force\n"
    with ssh_config(cluster, text):
        assert run(["-np", "1", "-H", "node2", "hostname"]) == (0, "node2\n", "")


def test_logins_that_a_jump_host_turns_away_are_tried_again(cluster, run, tmp_path):
    config, log = cluster.folder / "sshd_config", tmp_path / "log"
    (tmp_path / "config").write_text(re.sub(r" +Port .*\n", "", config.read_text()))
    jump = f"sshd=$(command -v sshd); $sshd -f {tmp_path}/config -E {log} -p 2200 -oMaxStartups=1"
    jump += " -oPidFile=/run/jump; until [ -s /run/jump ]; do sleep 0.02; done"
    with (
        ssh_config(cluster, "Host node*\nProxyJump 10.77.0.1:2200\n"),
        cluster[1].changed(
            jump, "kill $(cat /run/jump); while [ -e /run/jump ]; do sleep 0.02; done"
        ),
        mock.patch.object(cluster[1], "services", cluster[1].processes()),
    ):
        while "MaxStartups" not in log.read_text():
            assert run(["-np", "2", "-H", "node2,node3", "true"]) == (0, "", "")


@each_start
def test_no_home_is_needed(run, flags):
    assert (
        run([*flags, "-np", "2", "-H", "node1,node2", "true"], wrapper=["env", "-u", "HOME"])[0]
        == 0
    )


def test_a_network_that_only_mpi_would_use_is_pointed_out(run):
    env = {"OMPI_MCA_btl_tcp_if_include": "10.88.0.0/24"}
    notice = "applies only with --mpi; --network-interface chooses the network"
    expected = (0, "", f"notice: OMPI_MCA_btl_tcp_if_include {notice}\n")
    assert run(["-np", "2", "-H", "node1,node2", "true"], env=env) == expected


def test_torch_distributed_needs_no_setting(run):
    program = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.ones(1))
        print(x.item(), *map(os.environ.get, ["RANK", "GROUP_RANK", "LOCAL_RANK", "MASTER_ADDR"]))
        dist.destroy_process_group()
    """
    code, out, err = run(["-H", "node2,node3:2", *python(3, program)])
    expected = [f"3.0 {place} 10.77.0.2" for place in ("0 0 0", "1 1 0", "2 1 1")]
    assert (code, sorted(out.splitlines())) == (0, expected), err


def test_odd_text_arrives_unchanged_and_values_are_on_no_command_line(cluster, start, tmp_path):
    odd = "a b:'c\" $(touch ran) `touch ran`;\\"
    folder = tmp_path / odd
    folder.mkdir()
    copy = shutil.copy(BFRUN, folder)
    arguments = [odd, ":", "", "\n", os.fsdecode(b"\xff")]
    env = dict.fromkeys(["ODD", "OMPI_MCA_odd"], f"private {odd}\n\udcfe")
    env |= {"PATH": f"{BFRUN.parent}:{os.environ['PATH']}", "LARGE": "x" * 100_000}
    program = f"""
        import json
        values = [os.environ[name] for name in {[*env, "BLUEFOG_TIMELINE"]}]
        print(json.dumps([os.getcwd(), sys.argv[1:], values]))
        mark(f"../ready{{rank}}")
        wait_for("../go")
    """
    flags = ["-H", "node1,node2", "--timeline-filename", odd, *python(2, program), *arguments]
    with start(flags, env=env, wrapper=["env", f"--chdir={folder}"], program=copy) as job:
        job.wait_for("ready0", "ready1")
        lines = " ".join(word for process in job.processes() for word in process.cmdline())
        job.mark("go")
        code, out, err = job.finish()
    expected = [str(folder), arguments, [*env.values(), odd]]
    assert (code, list(map(json.loads, out.splitlines())), err) == (0, [expected] * 2, "")
    assert "__wrapper" in lines
    assert "private" not in lines
    assert [*tmp_path.rglob("ran"), *cluster.folder.rglob("ran")] == []


def test_each_host_has_its_own_settings(run):
    names = "$OMP_NUM_THREADS $NCCL_SOCKET_IFNAME $OMPI_MCA_mpi_yield_when_idle"
    cores = len(os.sched_getaffinity(0))
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    arguments = ["--mpi", "-np", "3", "-H", "node1:2,node2", "sh", "-c", f"echo {names}"]
    code, out, _ = run(arguments, wrapper=one_core, env=dict.fromkeys(SHARED_CORES, ""))
    assert (code, set(out.splitlines())) == (0, {"1 =eth0 1", f"{cores} =ens3"})


def test_input_output_and_exit_codes_cross_hosts(run, tmp_path):
    data = bytes(range(256)) * 8_000
    program = """
        if rank == 1:
            wait_for("copied")
            sys.exit(5)
        subprocess.run("cat; touch copied", shell=True)
    """
    flags = ["-H", "node2,node3", "--output-dir", "logs"]
    code, out, err = run([*flags, *python(2, program)], input=data)
    assert (code, err) == (5, "error: rank 1 exited with code 5 (on node3)\n")
    assert os.fsencode(out) == data == (tmp_path / "logs" / "rank0.stdout").read_bytes()


def test_only_the_chosen_network_is_listened_on_and_nothing_crosses_it_in_the_clear(cluster, start):
    program = """
        import bluefog.numpy as bf
        bf.init()
        print(bf.broadcast_object("confidential" * 100, 0))
        mark(f"ready{rank}")
        wait_for("go")
    """
    sniff = """
        import socket, sys
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        tap.bind(("fast2", 0))
        print(flush=True)
        seen = b""
        while b"the end" not in seen:
            seen += tap.recv(1 << 16)
        print(len(seen) > 2400, b"confidential" in seen)
    """
    flags = ["-H", "node1,node2", "--network-interface", "10.88.0.0/24"]
    with start(["-c", textwrap.dedent(sniff)], on=2, program=sys.executable) as sniffer:
        sniffer.process.stdout.readline()
        with start([*flags, *python(2, program)]) as job:
            job.wait_for("ready0", "ready1")
            listeners = [host.sh("ss -Hltnp | grep -v sshd || true") for host in cluster.hosts]
            job.mark("go")
            assert job.process.communicate(timeout=TIMEOUT)[0].count(b"confidential") == 200
            cluster[1].sh("bash -c 'echo the end >/dev/udp/10.88.0.2/9'")
            assert sniffer.finish()[1] == "True False\n"
    # bfrun's tunnel, and a port for each rank.
    assert [re.findall(r"(\S+):\d+ ", text) for text in listeners] == [
        ["10.88.0.1"] * 2,
        ["10.88.0.2"],
        [],
    ]
