"""What a step costs, as the stand-ins count it."""

import pytest
import stand_in
import torch
from arrays import connect, counting, on_gpu
from bfrun_harness import wait_until

import bluefog.torch as bf
from operands import ring_weights, samples

ALLOCATIONS = ("cuMemAlloc_v2", "cuMemHostAlloc", "cuMemFree_v2", "cuMemFreeHost")
CREATIONS = ("cuStreamCreate", "cuModuleLoadData", "ncclCommInitRankConfig")
SYNCHRONISATIONS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize")
STEPS, BUCKETS, BUCKET = 6, 3, 1 << 18


def assert_warm(counts):
    assert {name: counts[name] for name in (*ALLOCATIONS, *CREATIONS) if counts[name]} == {}
    assert not any(stand_in.counts()[name] for name in SYNCHRONISATIONS)


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2, thorough=(4,), env={"BLUEFOG_FUSION_THRESHOLD": BUCKET}, fresh=True)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "adapt_with_combine"])
def test_a_step_is_one_group_and_one_kernel_for_each_bucket(algorithm):
    layers = [torch.nn.Linear(128, 128, bias=False) for _ in range(4 * BUCKETS)]
    model, degree = torch.nn.Sequential(*layers), len(bf.in_neighbor_ranks())
    bf.set_topology(bf.ExponentialGraph(bf.size()))
    optimizer = bf.GossipOptimizer(
        torch.optim.SGD(model.parameters(), 1e-4), model, algorithm=algorithm
    )

    def train():
        for _ in range(STEPS):
            model(torch.ones(128)).sum().backward()
            optimizer.step()
        optimizer.synchronize()

    train()
    with counting() as counts:
        train()
    exchanges, size = STEPS * BUCKETS, BUCKETS * BUCKET
    assert counts["ncclGroupEnd"] == counts["cuLaunchKernel"] == exchanges
    assert counts["nccl_bytes_sent"] == exchanges * BUCKET * degree
    assert counts["kernel_bytes_read"] == exchanges * BUCKET * (degree + 1)
    assert counts["kernel_bytes_written"] == exchanges * BUCKET
    # Nothing is packed or staged. Only each kernel's list of addresses is copied.
    assert counts["cuMemcpyDtoDAsync_v2"] == counts["bytes_down"] == 0
    assert counts["bytes_up"] <= 256 * exchanges
    assert_warm(counts)
    held = stand_in.counts()
    assert held["device_bytes"] <= degree * size + (64 << 10)
    assert held["pinned_bytes"] <= 64 << 10


@pytest.mark.stand_ins
@pytest.mark.ranks(4, env={"BLUEFOG_OPS_ON_CPU": 1}, fresh=True)
def test_staging_copies_each_byte_once_through_pooled_memory():
    array = on_gpu(samples(1 << 19)[bf.rank()])
    bf.neighbor_allreduce_(array)
    with counting() as counts:
        bf.neighbor_allreduce_(array)
    # Both destinations share the download.
    assert counts["bytes_down"] == array.nbytes
    assert 0 < counts["bytes_up"] - 2 * array.nbytes < 256
    assert (counts["cuLaunchKernel"], counts["pageable_copies"]) == (1, 0)
    assert_warm(counts)
    assert not any(name.startswith("nccl") for name in stand_in.counts())


@pytest.mark.stand_ins
@pytest.mark.ranks(2)
def test_a_piece_travels_while_the_next_is_still_being_copied():
    array = on_gpu(samples(1 << 19)[bf.rank()])
    connect()
    bf.set_skip_negotiate_stage(True)
    if bf.rank() == 0:
        # The last of four pieces never reaches the host.
        stand_in.stall_download(skip=3)
    before = stand_in.counts()["cuMemcpyHtoDAsync_v2"]
    handle = bf.neighbor_allreduce_nonblocking(array, **ring_weights())
    if bf.rank() == 1:
        wait_until(lambda: stand_in.counts()["cuMemcpyHtoDAsync_v2"] == before + 3)
    bf.barrier()
    assert not bf.poll(handle)
    bf.barrier()
    stand_in.end_stall()
    bf.wait(handle)


@pytest.mark.stand_ins
@pytest.mark.ranks(2, fresh=True)
def test_a_job_of_cpu_tensors_never_initialises_cuda():
    model = torch.nn.Linear(3, 3)
    bf.broadcast_parameters(model.state_dict(), 0)
    for algorithm in ("adapt_then_combine", "gradient_allreduce", "win_put"):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = bf.GossipOptimizer(optimizer, model, algorithm=algorithm)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    bf.allgather(bf.neighbor_allreduce(torch.ones(100_000)))
    bf.barrier()
    # torch asks for the version, which needs no initialisation.
    assert set(stand_in.counts()) <= {"cuDriverGetVersion"}


@pytest.mark.stand_ins
@pytest.mark.ranks(2, fresh=True)
def test_tensors_of_many_sizes_share_one_block():
    arrays = [on_gpu(samples(length)[bf.rank()]) for length in range(20_000, 200_000, 20_000)]
    for _ in range(2):
        with counting() as counts:
            for array in arrays:
                bf.neighbor_allreduce_(array)
    assert_warm(counts)
    assert stand_in.counts()["device_bytes"] < 1.2 * arrays[-1].nbytes
