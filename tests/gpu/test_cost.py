"""What a step costs, as the stand-ins count it."""

from unittest import mock

import gpus
import pytest
import stand_in
import torch
from arrays import connect, counting, on_gpu, restart
from bfrun_harness import wait_until
from torch.overrides import TorchFunctionMode

import bluefog.torch as bf
from bluefog.topology import base_k, hierarchical
from operands import TWO_PER_MACHINE, ring_weights, samples

ALLOCATIONS = ("cuMemAlloc_v2", "cuMemHostAlloc", "cuMemFree_v2", "cuMemFreeHost")
CREATIONS = ("cuStreamCreate", "cuModuleLoadData", "ncclCommInitRankConfig")
SYNCHRONISATIONS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize")
STEPS, BUCKETS, BUCKET = 6, 3, 1 << 18
#: What the pool takes at once for small blocks, such as plans.
SLAB = 1 << 20


def assert_warm(counts):
    assert {name: counts[name] for name in (*ALLOCATIONS, *CREATIONS) if counts[name]} == {}
    assert not any(stand_in.counts()[name] for name in SYNCHRONISATIONS)


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2, thorough=(4,), env={"BLUEFOG_FUSION_THRESHOLD": BUCKET}, fresh=True)
@pytest.mark.parametrize("algorithm", ["adapt_then_combine", "adapt_with_combine"])
def test_a_bucket_is_one_message_for_each_edge_and_two_kernels(algorithm):
    layers = [torch.nn.Linear(128, 128, bias=False) for _ in range(4 * BUCKETS)]
    model, degree = torch.nn.Sequential(*layers), len(bf.in_neighbor_ranks())
    bf.set_topology(bf.ExponentialGraph(bf.size()))
    optimizer = bf.GossipOptimizer(
        torch.optim.SGD(model.parameters(), 1e-4), model, algorithm=algorithm, broadcast=False
    )

    def train():
        for _ in range(STEPS):
            model(torch.ones(128)).sum().backward()
            optimizer.step()
        optimizer.synchronize()

    train()
    with counting() as counts:
        train()
    exchanges = STEPS * BUCKETS
    assert counts["ncclGroupEnd"] == counts["cuLaunchKernel"] / 2 == exchanges
    assert counts["ncclSend"] == counts["ncclRecv"] == exchanges * degree
    assert counts["nccl_bytes_sent"] == exchanges * BUCKET * degree
    # One kernel packs the bucket for all destinations, and the other sums.
    assert counts["kernel_bytes_read"] == exchanges * BUCKET * (1 + degree + 1)
    assert counts["kernel_bytes_written"] == exchanges * BUCKET * 2
    # Nothing is staged. Only each kernel's list of addresses is copied.
    assert counts["cuMemcpyDtoDAsync_v2"] == counts["bytes_down"] == 0
    assert counts["bytes_up"] <= 1024 * exchanges
    assert_warm(counts)
    held = stand_in.counts()
    assert held["device_bytes"] <= (degree + 1) * BUCKET + SLAB
    assert held["pinned_bytes"] <= SLAB


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(2)
def test_hundreds_of_odd_tensors_are_one_message():
    generator = torch.Generator().manual_seed(0)
    x = [torch.randn(2, length, generator=generator) for length in range(1, 600)]
    model = torch.nn.ParameterList(both[bf.rank()].clone() for both in x)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="adapt_then_combine", broadcast=False)
    with counting() as counts:
        optimizer.step()
        optimizer.synchronize()
    assert (counts["ncclSend"], counts["ncclRecv"], counts["cuMemcpyDtoDAsync_v2"]) == (1, 1, 0)
    assert all(torch.equal(own, both.mean(0)) for own, both in zip(model, x, strict=True))


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(4, env={"BLUEFOG_FUSION_THRESHOLD": 4096}, fresh=True)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "adapt_then_combine"},
        {"algorithm": "gradient_tracking"},
        {"compression": "bfloat16"},
        {"topology": "hierarchical"},
    ],
    ids=str,
)
def test_a_warm_step_returns_while_the_gpu_stands_still(options):
    if "topology" in options:
        restart(**TWO_PER_MACHINE)
        options = {"topology": hierarchical(base_k(2))}
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(20)))
    optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0), model, **options)
    # The host's arithmetic no longer waits for the exchanges, so it sees their buffers unwritten.
    optimizer._stepper.inner.finite = None
    held = stand_in.Stream(bf.rank())

    def step(is_held):
        with (
            mock.patch.object(gpus, "posed_stream", return_value=held.handle),
            counting() as counts,
        ):
            if is_held:
                held.hold()
            model(torch.ones(16)).sum().backward()
            optimizer.step()
        bf.barrier()
        held.release()
        optimizer.synchronize()
        return counts

    step(is_held=False)
    step(is_held=False)
    for _ in range(3):
        counts = step(is_held=True)
        assert counts["ncclGroupEnd"] > 5
        assert counts["kernel_bytes_written"] == counts["nccl_bytes_sent"] == 0
        assert_warm(counts)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"algorithm": "clipped_gossip"}, {"compression": "sign"}, {"algorithm": "one_bit_gossip"}],
    ids=str,
)
def test_how_often_a_step_reads_the_gpu_does_not_grow_with_the_tensors(options):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("tolist", "item", "__float__", "__bool__")
            return function(*args, **kwargs or {})

    counts = []
    for layers in (2, 20):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
        inner = torch.optim.SGD(model.to(gpus.device()).parameters(), 0.01)
        optimizer = bf.GossipOptimizer(inner, model, **options)
        for _ in range(3):
            model(torch.rand(4, device=gpus.device())).sum().backward()
            with Reads() as reads:
                optimizer.step()
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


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
    assert stand_in.counts()["device_bytes"] < 1.2 * arrays[-1].nbytes + SLAB
