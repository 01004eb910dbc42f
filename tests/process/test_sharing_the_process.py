"""mpi4py, torch.distributed and forked children beside a rank."""

import multiprocessing
from unittest import mock

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import assert_the_next_calls_work, raises
from rank_programs import each_transport, run

START_MPI4PY = "from mpi4py import MPI"


@each_transport
@pytest.mark.parametrize(
    ("start", "end"),
    [
        (f"{START_MPI4PY}; bf.init()", "pass"),
        (f"bf.init(); {START_MPI4PY}", "pass"),
        (f"{START_MPI4PY}; bf.init()", "bf.shutdown(); MPI.COMM_WORLD.Barrier(); MPI.Finalize()"),
        (f"bf.init(); {START_MPI4PY}", "MPI.Finalize()"),
    ],
    ids=["mpi4py first", "bluefog first", "shutdown and finalize", "finalize"],
)
def test_mpi4py_in_the_same_process(tmp_path, env, start, end):
    code = f"""
        {start}
        world = MPI.COMM_WORLD
        anything = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
        handle = bf.neighbor_allreduce_nonblocking(np.full(100_000, float(rank)))
        total = world.allreduce(rank + 1)
        mean = bf.wait(handle)[-1]
        world.send("hello", 1 - rank)
        print(world.rank == bf.rank(), total, mean, anything.wait())
        {end}
    """
    assert run(tmp_path, 2, code, env, flags="--mpi") == (0, ["True 3 0.5 hello"] * 2, "")


@pytest.mark.thorough
@pytest.mark.parametrize("start", [f"{START_MPI4PY}; bf.init()", f"bf.init(); {START_MPI4PY}"])
@pytest.mark.parametrize(
    ("failure", "status", "waiting"),
    [("raise KeyError", 1, "MPI.COMM_WORLD.Barrier()"), ("sys.exit(3)", 3, "bf.barrier()")],
)
def test_a_failure_ends_a_job_that_uses_mpi4py(tmp_path, start, failure, status, waiting):
    code = f"""
        {start}
        if rank == 1:
            {failure}
        {waiting}
    """
    found, _, errors = run(tmp_path, 2, code, flags="--mpi --grace-period 1")
    assert found == status, errors
    assert "rank 1" in errors.splitlines()[-1]


@pytest.mark.thorough
@pytest.mark.parametrize("first", ["gloo", "bluefog"])
def test_torch_distributed_in_the_same_process(tmp_path, first):
    code = f"""
        import torch, torch.distributed as dist, bluefog.torch as bf
        if "{first}" == "bluefog":
            bf.init()
        dist.init_process_group("gloo")
        bf.init()
        x = torch.full((100_000,), rank + 1.0)
        handle, total = bf.neighbor_allreduce_nonblocking(x), x.clone()
        dist.all_reduce(total)
        print(total[-1].item(), bf.wait(handle)[-1].item())
        dist.destroy_process_group()
        bf.barrier()
    """
    status, lines, errors = run(tmp_path, 2, code, {"GLOO_SOCKET_IFNAME": "lo"}, fork=True)
    assert (status, lines) == (0, ["3.0 1.5"] * 2), errors


@each_transport
def test_a_forked_child_leaves_the_links_alone(tmp_path, env):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        bf.init()
        x = np.full(100_000, float(rank))
        for ending in "sys.exit()", "sys.exit(5)", "bf.shutdown(); sys.exit()":
            result, handle = bf.allreduce(x), bf.neighbor_allreduce_nonblocking(x)
            if os.fork() == 0:
                for call, argument in (bf.allreduce, x), (bf.allgather, x), (bf.wait, handle):
                    try:
                        print("the child got", call(argument))
                    except RuntimeError as error:
                        assert "forked" in str(error)
                assert (bf.rank(), result[-1]) == (rank, 0.5)
                result[:] = 7
                del result, handle
                exec(ending)
            print(os.waitstatus_to_exitcode(os.wait()[1]), result[-1], bf.wait(handle)[-1])
    """
    assert run(tmp_path, 2, code, env) == (0, ["0 0.5 0.5"] * 4 + ["5 0.5 0.5"] * 2, "")


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=pytest.mark.thorough)])
@mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)  # A loader waits 5 s to end.
def test_data_loader_workers(persistent):
    import torch
    from torch.utils.data import DataLoader

    import bluefog.torch

    def loader(collate):
        options = {"multiprocessing_context": multiprocessing.get_context("fork")}
        options |= {"num_workers": 2, "persistent_workers": persistent}
        return DataLoader(range(6), collate_fn=collate, **options)

    batches = loader(lambda items: torch.full((50_000,), items[0] + 2.0 * bf.rank()))
    for _ in range(2):
        means = [bluefog.torch.neighbor_allreduce_(batch)[-1].item() for batch in batches]
        assert means == [1, 2, 3, 4, 5, 6]
    for call, x in (bf.allreduce, np.ones(1)), (bf.neighbor_allreduce, torch.ones(1)):
        with raises(RuntimeError, "DataLoader worker, cannot communicate"):
            next(iter(loader(lambda _, call=call, x=x: call(x))))
    result = bf.neighbor_allreduce(torch.ones(1 << 20))
    assert list(loader(lambda _: result.zero_().sum().item())) == [0] * 6
    assert result.eq(1).all()
    assert_the_next_calls_work()
