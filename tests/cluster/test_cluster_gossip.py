"""The library across hosts: shared memory within each, and TCP or MPI between them."""

import gpus
import pytest
from bfrun_harness import python

EXCHANGE = """
    import warnings
    import numpy as np
    import bluefog.numpy as bf
    from bluefog import topology
    warnings.simplefilter("error")
    bf.init()
    size = bf.size()
    for length in [1, 5_000, 3_000_001]:
        inputs = np.stack([np.arange(length, dtype=np.float32) % 97 + r for r in range(size)])
        mine = inputs[rank]
        for schedule in [topology.exponential(size), topology.one_peer_exponential(size)]:
            for t in range(schedule.period):
                mixed = bf.neighbor_allreduce(mine, **schedule.weights(rank, t))
                assert np.allclose(mixed, schedule.matrix(t)[rank] @ inputs, rtol=1e-5)
        assert np.allclose(bf.allreduce(mine), inputs.mean(0), rtol=1e-5)
        assert np.array_equal(bf.broadcast(mine, size - 1), inputs[-1])
        assert np.array_equal(bf.allgather(mine), inputs.ravel())
        names = [str(number) for number in range(4)][:: 1 if rank % 2 else -1]
        pending = {it: bf.allreduce_nonblocking(mine * int(it), name=it) for it in names}
        for name, handle in pending.items():
            assert np.allclose(bf.wait(handle), inputs.mean(0) * int(name), rtol=1e-5)
    places = bf.allgather_object(f"{bf.machine_rank()}.{bf.local_rank()}")
    rank or print(*places)
"""
# Each rank sees only two of the coordinates, so it finds the other weights by gossip alone.
TRAIN = """
    import torch
    import bluefog.torch as bf
    bf.init()
    torch.manual_seed(rank)
    truth = torch.arange(2.0 * bf.size())
    model = torch.nn.Linear(len(truth), 1, bias=False)
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), lr=0.2), model)
    inputs = torch.eye(len(truth))[2 * rank : 2 * rank + 2]
    for _ in range(300):
        optimizer.zero_grad()
        (model(inputs)[:, 0] - inputs @ truth).square().mean().backward()
        optimizer.step()
    print(torch.allclose(model.weight[0], truth, atol=1e-2))
"""
# The kernel's counter of the host's one link, per step and byte of the model.
ON_THE_WIRE = """
    import psutil, torch
    import bluefog.torch as bf
    bf.init()
    model = torch.nn.Linear(1000, 1000)

    def sent():
        bf.barrier()
        links = psutil.net_io_counters(pernic=True)
        return sum(link.bytes_sent for name, link in links.items() if name != "lo")

    for compression in None, *bf.compression.COMPRESSIONS:
        inner = torch.optim.SGD(model.parameters())
        optimizer = bf.GossipOptimizer(inner, model, compression=compression)
        optimizer.step()
        before = sent(), bf.bytes_sent()
        for _ in range(4):
            optimizer.step()
        after = sent(), bf.bytes_sent()
        rank or print(*((b - a) / 4 / 4_004_000 for a, b in zip(before, after)))
"""
# The same for GPU ranks, on the stand-ins. Their NCCL is no network, so the host's links carry all.
BETWEEN_MACHINES = """
    import gpus, psutil, torch
    import bluefog.torch as bf
    from bluefog.topology import base_k
    bf.init()
    model = torch.nn.Linear(1000, 1000)

    def sent():
        bf.barrier()
        links = psutil.net_io_counters(pernic=True)
        return sum(link.bytes_sent for name, link in links.items() if name != "lo")

    with gpus.in_use(seed=rank):
        for topology in None, base_k(8):
            inner = torch.optim.SGD(model.parameters())
            optimizer = bf.GossipOptimizer(inner, model, topology=topology)
            counts = [sent()]
            for _ in range(3):
                optimizer.step()
                optimizer.synchronize()
                counts.append(sent())
            rank or print(*((b - a) / 4_004_000 for a, b in zip(counts, counts[1:])))
"""
WINDOWS = """
    import numpy as np
    import bluefog.numpy as bf
    from bluefog.common.topology_util import FullyConnectedGraph
    bf.init()
    size, last = bf.size(), bf.size() - 1
    bf.set_topology(FullyConnectedGraph(size))
    others = [peer for peer in range(size) if peer != rank]

    # The last rank makes no call until all others have written to it and read from it.
    x = np.full(300_001, rank + 1.0)
    bf.win_create(x, "x", zero_init=True)
    if rank == last:
        wait_for(*(f"done{peer}" for peer in others))
    else:
        bf.win_put(x, "x", dst_weights={last: 1.0})
        bf.win_accumulate(x, "x", dst_weights={last: 2.0}, require_mutex=True)
        bf.win_get("x", src_weights={last: 1.0})
        mark(f"done{rank}")
    expected = {peer: 3 * (peer + 1) for peer in others} if rank == last else {last: size}
    for peer, value in expected.items():
        assert (bf.win_read("x", peer).tensor == value).all()
    bf.win_free("x")

    # Push-sum, each rank at its own pace, loses no mass.
    bf.turn_on_win_ops_with_associated_p()
    y = np.full(5, float(rank))
    bf.win_create(y, "y", zero_init=True)
    for steps in [20 * (rank + 1), *[1] * 40]:
        for _ in range(steps):
            bf.win_accumulate(y, "y", 1 / size, dict.fromkeys(others, 1 / size))
            bf.win_update_then_collect("y")
        bf.barrier()
    print(np.allclose(y / bf.win_associated_p("y"), last / 2))
"""


@pytest.mark.parametrize(
    ("flags", "places", "transport"),
    [
        ("-H node1,node2", "0.0 1.0", "auto"),
        ("-H node2:3,node1,node3:2", "0.0 0.1 0.2 1.0 2.0 2.1", "auto"),
        ("-H node1:2,node2 --mpi", "0.0 0.1 1.0", "auto"),
        ("-H node1:2,node2 --mpi", "0.0 0.1 1.0", "tcp"),
        ("-H node1:2,node2", "0.0 0.1 1.0", "mpi"),
    ],
)
def test_exchanges_give_the_right_values(run, flags, places, transport):
    arguments = [*flags.split(), *python(len(places.split()), EXCHANGE)]
    assert run(arguments, env={"BLUEFOG_TRANSPORT": transport}) == (0, f"{places}\n", "")


def test_training_finds_what_no_host_could_alone(run, tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}  # Or torch leaves it in TMPDIR.
    assert run(["-H", "node1:2,node2,node3", *python(4, TRAIN)], env=env) == (0, "True\n" * 4, "")


def test_compression_puts_fewer_bytes_on_the_link(run, tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    status, output, errors = run(["-H", "node1,node2", *python(2, ON_THE_WIRE)], env=env)
    assert status == 0, errors
    for line, share in zip(output.splitlines(), [1, 0.5, 0.5, 0.251, 0.0469, 0.2], strict=True):
        on_link, counted = map(float, line.split())
        # The default algorithm adds its tracker, at 4.25 bits a number.
        assert counted - 4.25 / 32 == pytest.approx(share, rel=0.01)
        assert counted <= on_link < 1.15 * counted


@pytest.mark.parametrize(("hosts", "ranks"), [("node1,node2", 2), ("node1:2,node2,node3", 4)])
def test_windows_are_served_while_their_rank_is_busy(run, hosts, ranks):
    assert run(["-H", hosts, *python(ranks, WINDOWS)]) == (0, "True\n" * ranks, "")


def test_a_rank_that_never_joins_is_named_with_its_host(run):
    program = """
        import bluefog.numpy as bf
        rank or bf.init()
    """
    assert run(["-H", "node1,node2", *python(2, program)]) == (
        1,
        "",
        "error: rank 1 exited without calling bf.init() (on node2)\n"
        "cause: rank 0 has called it, and it waits for every rank\n"
        "hint: call bf.init() on every rank before any exits\n",
    )


def test_an_exception_on_another_host_is_named_as_the_cause(run):
    program = """
        import numpy as np, bluefog.numpy as bf
        bf.init()
        if rank == 2:
            raise ValueError("bad batch")
        bf.allreduce(np.ones(1))
    """
    code, _, err = run(["-H", "node1:2,node2", *python(3, program)])
    assert "ValueError: bad batch" in err
    assert (code, err.splitlines()[-1]) == (1, "error: rank 2 exited with code 1 (on node2)")


def test_by_default_one_model_leaves_a_host_of_several_gpus(run, tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "BLUEFOG_OPS_ON_CPU": "1"}
    arguments = ["-H", "node1:4,node2:4", *python(8, BETWEEN_MACHINES)]
    status, output, errors = run(arguments, env=env | gpus.environment())
    assert status == 0, errors
    print(output)
    hierarchical, flat = ([*map(float, line.split())] for line in output.splitlines())
    # The tracker is another 13%, and the packets have headers.
    assert all(1.13 < models < 1.22 for models in hierarchical)
    assert max(flat) > 4 * 1.13
    assert sum(flat) > 1.3 * sum(hierarchical)
