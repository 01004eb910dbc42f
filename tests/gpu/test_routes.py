"""Which way CUDA tensors travel, and that the answer is right on each."""

import os
import random
import time

import numpy as np
import pytest
import stand_in
from arrays import assert_close, connect, counting, logging, on_gpu, restart

import bluefog.numpy as bf
from operands import TWO_PER_MACHINE, default_matrix, mixed, samples, wait_by_polling

pytestmark = pytest.mark.stand_ins
LONG = 400_000

#: Each operation, and what it gives for all ranks' inputs.
OPERATIONS = {
    "neighbor_allreduce": (bf.neighbor_allreduce, lambda x: mixed(default_matrix(), x)),
    "neighbor_allgather": (bf.neighbor_allgather, lambda x: x[bf.in_neighbor_ranks()].ravel()),
    "allreduce": (bf.allreduce, lambda x: x.mean(0)),
    "allgather": (bf.allgather, np.ravel),
    "broadcast": (lambda x: bf.broadcast(x, 1), lambda x: x[1]),
}


def run(operation, length, make=on_gpu):
    """Checks the result, and returns whether all ranks together used NCCL, and the host."""
    (call, expected), x = OPERATIONS[operation], samples(length)
    with counting() as counts:
        assert_close(call(make(x[bf.rank()])), expected(x))
    assert counts["pageable_copies"] == 0
    used = bf.allreduce(np.array([counts["nccl_bytes_sent"], counts["bytes_down"]]), False)
    return {route for route, count in zip(["nccl", "host"], used, strict=True) if count}


def routes(make=on_gpu):
    return set().union(*(run(name, n, make) for name in OPERATIONS for n in (10, 30_000)))


@pytest.mark.ranks(2, 3, 4, transports=("auto", "mpi"))
def test_every_operation_uses_nccl_alone_and_says_nothing():
    with logging() as lines:
        assert routes() == {"nccl"}
    assert lines == []


@pytest.mark.ranks(4, env=TWO_PER_MACHINE)
def test_hierarchical_gossip_uses_nccl():
    bf.set_machine_topology(bf.RingGraph(2))
    for length in (10, 30_000):
        x = samples(length)
        with counting() as counts:
            assert_close(bf.hierarchical_neighbor_allreduce(on_gpu(x[bf.rank()])), x.mean(0))
        assert counts["nccl_bytes_sent"] > counts["bytes_down"] == 0


@pytest.mark.ranks(4)
def test_the_rows_and_columns_of_a_grid_of_groups_use_nccl():
    rank, x = bf.rank(), samples(30_000)
    lines = [rank & 2, rank | 1], [rank & 1, rank | 2]
    groups = list(map(bf.new_group, lines))
    connect()
    with counting() as counts:
        for group in groups * 2:
            mean = x[group.ranks].mean(0)
            assert_close(bf.allreduce(on_gpu(x[rank]), group=group), mean)
            assert_close(bf.neighbor_allreduce(on_gpu(x[rank]), group=group), mean)
    assert counts["nccl_bytes_sent"] > counts["bytes_down"] == 0


@pytest.mark.ranks(2, 4, transports=("auto", "mpi"), env={"BLUEFOG_OPS_ON_CPU": "1"})
def test_ops_on_cpu_stages_everything():
    assert routes() == {"host"}
    assert run("neighbor_allreduce", LONG) == run("allreduce", LONG) == {"host"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("chosen", OPERATIONS)
@pytest.mark.parametrize("choosers", [[0, 1, 2], [1]], ids=["all", "one"])
def test_a_by_mpi_variable_stages_its_operation_at_both_ends(chosen, choosers):
    variables = {f"BLUEFOG_{chosen.upper()}_BY_MPI": int(bf.rank() in choosers)}
    connect()
    restart(**variables)
    for name in OPERATIONS:
        staged = {"host"} if len(choosers) == 3 else {"host", "nccl"}
        assert run(name, 30_000) == (staged if name == chosen else {"nccl"})


def said(lines, phrase):
    """How often each rank has logged the phrase."""
    return bf.allgather_object(sum(phrase in line for line in lines))


@pytest.mark.ranks(3, fresh=True)
def test_a_cuda_tensor_meets_a_cpu_tensor():
    connect()
    with logging() as lines:
        assert routes(np.array if bf.rank() == 1 else on_gpu) == {"host", "nccl"}
    assert said(lines, "a peer's tensor is on the CPU") == [1, 0, 1]


@pytest.mark.thorough
@pytest.mark.ranks(3, fresh=True)
def test_a_rank_that_never_uses_cuda_never_loads_it_and_holds_nobody_up_for_good():
    with logging() as lines:
        assert routes(np.array if bf.rank() == 1 else on_gpu) == {"host"}
    assert said(lines, "some have yet to use a CUDA tensor") == [1, 0, 1]
    assert bool(stand_in.counts()) == (bf.rank() != 1)
    connect()
    while run("neighbor_allreduce", 10) != {"nccl"}:
        time.sleep(0.01)


OBSTACLES = {
    "shared": ({}, [1, 0, 0], "ranks 0 and 2 share a GPU"),
    "mig": ({"STAND_IN_MIG": "1"}, [1, 0, 0], "ranks 0 and 2 share a GPU"),
    "version": ({"STAND_IN_NCCL_VERSION": "23007"}, [1, 0, 0], "but rank 2 has 2.30.7"),
    "old": ({"STAND_IN_NCCL_VERSION": "21901"}, [0, 0, 1], "is older than 2.20.0"),
    "blocking": ({"NCCL_COMM_BLOCKING": "1"}, [0, 0, 1], "NCCL_COMM_BLOCKING=1"),
    "missing": ({"BLUEFOG_NCCL_LIBRARY": "/no/libnccl.so"}, [0, 0, 1], "/no/libnccl.so"),
    "other": ({"BLUEFOG_NCCL_LIBRARY": "libm.so.6"}, [0, 0, 1], "ncclGetVersion"),
}


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_one_ranks_obstacle_sends_all_through_the_host_and_is_said_once(obstacle):
    variables, speakers, phrase = OBSTACLES[obstacle]
    device = bf.rank() % 2 if obstacle == "shared" else bf.rank()
    os.environ.update(variables if bf.rank() == 2 else {})
    restart()
    with logging() as lines:
        assert routes(lambda x: on_gpu(x, device)) == {"host"}
    assert said(lines, phrase) == said(lines, "") == speakers
    assert stand_in.counts()["ncclCommInitRankConfig"] == 0


@pytest.mark.ranks(2, fresh=True)
def test_ranks_that_nccl_takes_for_other_hosts_may_share_a_gpu():
    os.environ["NCCL_HOSTID"] = str(bf.rank())
    assert routes(lambda x: on_gpu(x, 0)) == {"nccl"}


@pytest.mark.ranks(2, fresh=True)
def test_a_nccl_that_is_known_to_hang_draws_a_warning():
    os.environ["STAND_IN_NCCL_VERSION"] = "22602"
    with logging() as lines:
        assert routes() == {"nccl"}
    assert said(lines, "has been reported to hang") == [1, 0]


@pytest.mark.ranks(2)
def test_a_named_call_that_one_rank_leaves_out_does_not_keep_later_ones_off_nccl():
    if bf.rank() == 0:
        bf.neighbor_allreduce(np.ones(1), self_weight=1, src_weights={}, dst_weights=[], name="own")
    assert routes() == {"nccl"}


@pytest.mark.ranks(2, fresh=True)
def test_a_second_gpu_of_a_rank_goes_through_the_host():
    connect()
    with logging() as lines:
        assert routes(lambda x: on_gpu(x, bf.rank() + 2)) == {"host"}
    assert said(lines, "only the first GPU") == [1, 1]
    assert routes() == {"nccl"}


def pairwise(array, peer, name):
    weights = {"src_weights": dict.fromkeys(peer, 0.5), "dst_weights": peer}
    return bf.neighbor_allreduce_nonblocking(array, self_weight=0.5, name=name, **weights)


@pytest.mark.ranks(3, fresh=True)
def test_three_ranks_in_a_triangle_that_each_start_with_another_edge():
    """Each edge's ends agree, yet launching in the order of the calls would deadlock."""
    x, rank = samples(1000), bf.rank()
    connect()
    handles = {}
    with logging() as lines:
        # Edge k joins the ranks k and k + 1.
        for edge in (rank, (rank - 1) % 3, (rank + 1) % 3):
            peer = {rank: [(rank + 1) % 3], (rank - 1) % 3: [edge]}.get(edge, [])
            handles[tuple(peer)] = pairwise(on_gpu(x[rank]), peer, f"edge{edge}")
        for peer, handle in handles.items():
            assert_close(wait_by_polling(handle), x[[rank, *peer]].sum(0) / 2)
    assert said(lines, "in another order") == [1, 1, 1]
    assert routes() == {"nccl"}


@pytest.mark.ranks(3, fresh=True)
def test_a_launch_is_not_held_up_by_a_peer_that_waits_for_its_result(tmp_path):
    """Rank 2 makes its call only once rank 0 has its result, which needs rank 1's group."""
    x, rank = samples(1000), bf.rank()
    connect()
    peers = [[1], [0, 2], [1]][rank]
    while rank == 2 and not (tmp_path / "done").exists():
        time.sleep(0.01)
    with counting() as counts:
        result = wait_by_polling(pairwise(on_gpu(x[rank]), peers, "chain"))
    (tmp_path / "done").touch()
    assert_close(result, x[[rank, *peers]].sum(0) / 2)
    assert (counts["nccl_bytes_sent"], counts["bytes_down"]) == [
        (8000, 0),
        (8000, 8000),
        (0, 8000),
    ][rank]


@pytest.mark.ranks(3, thorough=(2, 4))
@pytest.mark.parametrize("seed", range(4))
def test_named_calls_in_any_order_with_waits_in_between(seed):
    common, own = random.Random(seed), random.Random(f"{seed} {bf.rank()}")
    starts = {
        "neighbor_allreduce": bf.neighbor_allreduce_nonblocking,
        "neighbor_allgather": bf.neighbor_allgather_nonblocking,
        "allreduce": bf.allreduce_nonblocking,
        "allgather": bf.allgather_nonblocking,
    }
    for _ in range(6):
        calls = [
            (f"call{i}", common.choice(list(starts)), samples(common.choice([3, 20_000]), salt=i))
            for i in range(6)
        ]
        # Mostly the common order, so that NCCL and the host are both in use.
        if own.random() < 0.5:
            first = own.randrange(5)
            calls[first : first + 3] = calls[first : first + 3][::-1]
        handles = []
        for name, kind, x in calls:
            handles.append((starts[kind](on_gpu(x[bf.rank()]), name=name), OPERATIONS[kind][1](x)))
            time.sleep(own.choice([0, 0, 0.003]))
        own.shuffle(handles)
        for handle, expected in handles:
            assert_close(wait_by_polling(handle), expected)
