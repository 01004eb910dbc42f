"""What reaches the ranks of other hosts, and over which network."""

import json
import os
import shutil

import pytest
from bfrun_harness import BFRUN, python

from cluster.cluster_harness import SHARED_CORES

WHERE = """
    import socket
    from mpi4py import MPI
    names = MPI.COMM_WORLD.alltoall([(socket.gethostname(), bytes(1 << 20))] * MPI.COMM_WORLD.size)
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


def test_a_router_between_the_hosts_is_no_obstacle(cluster, run):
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
        result = run(["-H", "node1,10.90.2.2", *python(2, WHERE)])
    assert result == (0, "node1 node2 10.90.1.2\n", "")


def test_ssh_takes_a_port_a_key_and_users(cluster, run):
    flags = ["-p", "2222", "-i", cluster.other_key, "--ssh-user", "guest"]
    program = ["-np", "2", "--tag-output", "sh", "-c", "echo $USER ${SSH_CONNECTION##* }"]
    code, out, err = run([*flags, "-H", "node2,root@node3", *program])
    assert (code, sorted(out.splitlines()), err) == (0, ["[0] guest 2222", "[1] root 2222"], "")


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
        Path(f"../secret{{rank}}").write_text(os.environ["BLUEFOG_SECRET"])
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
    assert "prted" in lines
    assert "private" not in lines
    assert (tmp_path / "secret1").read_text() not in lines
    assert [*tmp_path.rglob("ran"), *cluster.folder.rglob("ran")] == []


def test_each_host_has_its_own_settings(run):
    names = "$OMP_NUM_THREADS $NCCL_SOCKET_IFNAME $OMPI_MCA_mpi_yield_when_idle"
    cores = len(os.sched_getaffinity(0))
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    arguments = ["-np", "3", "-H", "node1:2,node2", "sh", "-c", f"echo {names}"]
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


def test_control_listens_on_the_chosen_network_and_needs_the_secret(cluster, start, tmp_path):
    program = """
        Path(f"control{rank}").write_text(os.environ["BLUEFOG_CONTROL"])
        if rank == 1:
            wrapper = [os.readlink(f"/proc/{os.getppid()}/exe"), "__wrapper"]
            subprocess.run(wrapper, env=os.environ | {"BLUEFOG_SECRET": "0" * 32})
        mark(f"ready{rank}")
        wait_for("go")
    """
    flags = ["-H", "node1,node2", "--network-interface", "10.88.0.0/24"]
    with start([*flags, *python(2, program)]) as job:
        job.wait_for("ready0", "ready1")
        ours = [
            [line.split()[3] for line in host.sh("ss -Hltnp").splitlines() if '"bfrun"' in line]
            for host in cluster.hosts
        ]
        job.mark("go")
        code, _, err = job.finish()
    address = (tmp_path / "control1").read_text()
    assert address.startswith("10.88.0.1:")
    assert ours == [[address], [], []]
    assert (code, err.splitlines()[0]) == (0, "error: cannot reach bfrun")
