"""Jobs across hosts under other launchers, and the TCP link on a bad network."""

import contextlib
import sys
import textwrap
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from bfrun_harness import BFRUN, PRELUDE, TIMEOUT, python

from cluster.churn_rounds import JobOnHosts
from elastic.open_jobs import training

EXAMPLES = Path(__file__).parents[2] / "examples"
# Until the test says "stop". The result is that of the same sums on one rank, bit for bit.
GOSSIP = """
    import numpy as np, bluefog.numpy as bf
    bf.init()
    size, left, steps = bf.size(), (rank - 1) % bf.size(), 0
    xs = np.random.default_rng(0).random((size, 200_000), np.float32)
    while not bf.allreduce(np.array([int(os.path.exists("stop"))]), average=False)[0]:
        edges = {"src_weights": {left: 0.5}, "dst_weights": [(rank + 1) % size]}
        mixed = bf.neighbor_allreduce(xs[rank], self_weight=0.5, **edges)
        xs = 0.5 * xs + 0.5 * np.roll(xs, 1, 0)
        assert mixed.tobytes() == xs[rank].tobytes()
        xs[:, steps % 100 :: 100] += np.arange(size, dtype=np.float32)[:, None]
        steps += 1
        rank or Path("steps").open("a").write("x")
        rank == 1 and print(steps)
"""
DROP = "nft add table inet t; nft add chain inet t in '{ type filter hook input priority 0; }'\n"


def source(code):
    return PRELUDE.replace("OMPI_COMM_WORLD_RANK", "RANK") + textwrap.dedent(code)


def filtered(host, rule):
    """A block in which that rule applies to what comes to the host from others."""
    return host.changed(f"{DROP} nft 'add rule inet t in iif != lo {rule}'", "nft flush ruleset")


def results(jobs):
    """Of jobs that must all succeed and leave nothing behind."""
    outputs = [job.process.communicate(timeout=TIMEOUT) for job in jobs]
    assert [job.process.returncode for job in jobs] == [0] * len(jobs), outputs
    jobs[0].assert_clean()
    return "".join(out.decode() for out, _ in outputs)


@pytest.fixture
def by_hand(start):
    """Starts a rank on each of `hosts`, the last first."""
    with contextlib.ExitStack() as stack:

        def by_hand(code, hosts, master="node1"):
            env = {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": master, "MASTER_PORT": "29500"}
            options = {"program": sys.executable}
            jobs = [
                start(["-c", source(code)], on=host, env=env | {"RANK": str(rank)}, **options)
                for rank, host in reversed(list(enumerate(hosts)))
            ]
            return [stack.enter_context(job) for job in jobs][::-1]

        yield by_hand


@pytest.fixture(params=["by hand", "bfrun"])
def launch(request, start, by_hand):
    """Starts a rank on each of three hosts."""
    with contextlib.ExitStack() as stack:

        def launch(code):
            if request.param == "by hand":
                return by_hand(code, [1, 2, 3])
            return [stack.enter_context(start(["-H", "node1,node2,node3", *python(3, code)]))]

        yield launch


def wait_for_steps(folder, count):
    def steps():
        return len(path.read_text()) if (path := folder / "steps").exists() else 0

    goal, deadline = steps() + count, time.monotonic() + TIMEOUT
    while steps() < goal:
        assert time.monotonic() < deadline, "the job makes no progress"
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("master", "network"), [("node1", "10.77.0."), ("fd00:88::1", "fd00:88::")]
)
def test_ranks_listen_only_on_the_network_of_the_master(by_hand, master, network):
    code = """
        import psutil, numpy as np, bluefog.numpy as bf
        bf.init()
        assert bf.allreduce(np.full(300_000, float(rank)))[-1] == 1.5
        sockets = psutil.Process().net_connections()
        print(bf.machine_rank(), *(it.laddr.ip for it in sockets if it.status == "LISTEN"))
    """
    expected = "".join(f"{host - 1} {network}{host}\n" for host in (1, 1, 2, 3))
    assert results(by_hand(code, [1, 1, 2, 3], master)) == expected


@pytest.mark.parametrize("outage", [1, pytest.param(120, marks=pytest.mark.slow)])
def test_resets_loss_and_an_outage_cost_only_time(cluster, launch, tmp_path, outage):
    jobs, host = launch(GOSSIP), cluster[2]
    wait_for_steps(tmp_path, 3)
    with filtered(
        host, "tcp flags != syn numgen random mod 200 == 0 counter reject with tcp reset"
    ):
        while "packets 0 " in host.sh("nft list ruleset"):
            wait_for_steps(tmp_path, 10)
    # Each connection that now sends anything is reset, bfrun's and its ssh's too.
    with filtered(host, "tcp flags != syn reject with tcp reset"):
        time.sleep(0.7)
    wait_for_steps(tmp_path, 3)
    with filtered(host, "numgen random mod 50 == 0 counter drop"):
        while "packets 0 " in host.sh("nft list ruleset"):
            wait_for_steps(tmp_path, 10)
    with host.changed(f"ip link set {host.port} down", f"ip link set {host.port} up"):
        time.sleep(outage)
    wait_for_steps(tmp_path, 3)
    jobs[0].mark("stop")
    lines = results(jobs).splitlines()
    assert lines == [str(step + 1) for step in range(len((tmp_path / "steps").read_text()))]


def test_a_host_that_can_only_dial_out_is_written_to_unasked(cluster, launch):
    code = """
        import numpy as np, bluefog.numpy as bf
        bf.init()
        bf.set_topology(bf.FullyConnectedGraph(bf.size()))
        bf.win_create(x := np.full(100_000, float(rank)), "x")
        bf.win_put(x, "x")
        bf.barrier()
        print(bf.win_update("x")[-1].round(9))
    """
    with filtered(cluster[2], "tcp flags == syn tcp dport != 22 drop"):
        assert results(launch(code)) == "1.0\n" * 3


def test_torchrun_on_two_nodes_beside_torch_distributed_and_across_a_restart(start, tmp_path):
    code = """
        import numpy as np, bluefog.numpy as bf
        bf.init()
        if not os.path.exists("restarted"):
            bf.barrier()
            mark("restarted")
            os._exit(1)
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.ones(1))
        print(x.item(), bf.allreduce(np.ones(1), average=False)[0], bf.machine_rank())
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(source(code))
    arguments = ["--nnodes=2", "--master-addr=node1.test", "--max-restarts=1", "train.py"]
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, interface in enumerate(["eth0", "ens3"]):
            env = {"TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": interface}
            options = {"on": node + 1, "program": BFRUN.with_name("torchrun"), "env": env}
            jobs.append(stack.enter_context(start([f"--node-rank={node}", *arguments], **options)))
        assert results(jobs) == "2.0 2.0 0\n2.0 2.0 1\n"


@pytest.mark.parametrize("order", ["bf.init(); connect()", "connect(); bf.init()"])
def test_torch_distributed_can_use_the_same_port(by_hand, order):
    code = f"""
        import torch, torch.distributed as dist, bluefog.torch as bf
        os.environ["GLOO_SOCKET_IFNAME"] = ["eth0", "ens3"][rank]
        connect = lambda: dist.init_process_group("gloo")
        {order}
        dist.all_reduce(x := torch.ones(1))
        print(x.item(), bf.allreduce(torch.ones(1), average=False).item())
        dist.destroy_process_group()
    """
    assert results(by_hand(code, [1, 2], "node1.test")) == "2.0 2.0\n" * 2


def kubernetes_job(name):
    """The example must be valid. Gives its Job, that Job's container, and its variables."""
    documents = list(yaml.safe_load_all((EXAMPLES / name).read_text()))
    for document in documents:
        kubernetes_validate.validate(
            document, kubernetes_validate.utils.latest_version(), strict=True
        )
    job = documents[1]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    env = {it["name"]: it.get("value", "a secret") for it in container["env"]}
    assert env["MASTER_ADDR"] == "gossip-0.gossip"
    return job, container, env | {"MASTER_ADDR": "node1.test"}


def test_the_first_pod_of_the_elastic_example_comes_back(cluster, tmp_path):
    *_, env = kubernetes_job("elastic_job.yaml")
    # The service's name stands for all pods.
    env["BLUEFOG_JOIN"] = ",".join(
        env["BLUEFOG_JOIN"].replace("gossip", f"node{host}.test") for host in (1, 2, 3)
    )
    with JobOnHosts(cluster, tmp_path, training(), env) as job:

        def pod(index):
            return job.start([index + 1, "env"], env={"JOB_COMPLETION_INDEX": str(index)})

        pods = list(map(pod, range(3)))
        job.wait_for_members(0, 1, 2)
        job.kill_all_on(1)
        job.wait_for_members(1, 2)
        pods[0] = pod(0)
        job.wait_for_members(0, 1, 2)
        job.assert_success(*pods)
    job.assert_trained_together(0, 1, 2)


def test_the_kubernetes_example_is_valid_and_its_pods_make_one_job(start):
    job, container, env = kubernetes_job("indexed_job.yaml")
    script = str(EXAMPLES.parent / container["command"][1])
    with contextlib.ExitStack() as stack:
        pods = []
        for index in range(job["completions"]):
            variables = env | {"JOB_COMPLETION_INDEX": str(index)}
            pod = start([script], on=index + 1, program=sys.executable, env=variables)
            pods.append(stack.enter_context(pod))
        assert results(pods).startswith("<Schedule ring: size 3,")
