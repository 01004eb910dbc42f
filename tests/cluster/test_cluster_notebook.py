"""ibfrun across hosts. The client runs on the first, as a notebook's kernel would."""

import sys

import pytest
from bfrun_harness import BFRUN

NOTEBOOK = """
import os, time, psutil
from bluefog.notebook import Cluster
from bluefog.run.interactive_run import interrupt_hanged_processes

def cell(code, meanwhile=lambda: None):
    result = client[:].execute(code, block=False)
    meanwhile()
    return [getattr(it, "ename", "ok") for it in result.get(60, return_exceptions=True)]

def interrupt():
    while not all(os.path.exists(f"in{{rank}}") for rank in client.ids):
        time.sleep(0.01)
    interrupt_hanged_processes()

cluster = Cluster(3, hosts={hosts!r})
with cluster as client:
    cell("import socket, numpy as np, bluefog.numpy as bf; bf.init(); x = np.ones(9) * bf.rank()")
    print(*cell("bf.allreduce(x if bf.rank() != 2 else typo)"))
    waiting = "open(f'in{{bf.rank()}}', 'w').close(); bf.allreduce(x, name=str(bf.rank()))"
    print(set(cell(waiting, interrupt)) - {{"PeerLostError"}})
    cell("seen = socket.gethostname(), float(bf.neighbor_allreduce(x)[0])")
    print(client[:]["seen"])
    (controller,) = (p for p in psutil.Process().children() if "._controller" in str(p.cmdline()))
    listening = {{c.laddr.ip for c in controller.net_connections() if c.status == "LISTEN"}}
    print(len(listening), "0.0.0.0" in listening, cluster.restart()[:].apply_sync(abs, -1))
"""


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("node1,node2:2", ["node1", "node2", "node2"]),
        ("node1,node2,node3", ["node1", "node2", "node3"]),
    ],
)
def test_cells_fail_are_interrupted_and_exchange_across_hosts(run, tmp_path, hosts, names):
    env = {"IPYTHONDIR": str(tmp_path / "ipython")}
    code, output, errors = run(
        ["-c", NOTEBOOK.format(hosts=hosts)], program=sys.executable, env=env
    )
    assert (code, errors) == (0, "")
    assert output.splitlines() == [
        "PeerLostError PeerLostError NameError",
        "{'KeyboardInterrupt'}",
        str([(name, 1.0) for name in names]),
        "2 False [1, 1, 1]",
    ]


def test_ibfrun_makes_the_checks_of_bfrun(run, tmp_path):
    options = ["-np", "2", "-H", "node1,node2", "-p", "1"]
    *_, complaint = run([*options, "true"])
    env = {"IPYTHONDIR": str(tmp_path / "ipython")}
    code, _, errors = run(["start", *options], program=BFRUN.with_name("ibfrun"), env=env)
    assert code
    assert "node2" in complaint
    assert errors == f"ibfrun: the engines cannot be launched:\n{complaint}"


def test_ibfrun_refuses_ipv6_in_one_line(run, tmp_path):
    arguments = ["start", "-np", "2", "-H", "node1,node2", "--network-interface", "fd00:88::/64"]
    env = {"IPYTHONDIR": str(tmp_path / "ipython")}
    code, _, errors = run(arguments, program=BFRUN.with_name("ibfrun"), env=env)
    assert code == 1
    assert errors.startswith("ibfrun: the hosts' network is IPv6")
    assert errors.count("\n") == 1
