"""Collectives of CUDA tensors, which NCCL runs by itself when all its ranks take part."""

import gpus
import numpy as np
import pytest
import stand_in
import torch
from arrays import assert_close, connect, counting, on_gpu, stream
from bfrun_harness import wait_until

import bluefog.torch as bf
from operands import CUDA, INTEGERS, samples, wait_by_polling

COLLECTIVES = "ncclAllReduce", "ncclBroadcast", "ncclAllGather"


@pytest.mark.cuda
@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [*CUDA.floats, "complex64", *INTEGERS])
def test_a_sum_is_right_and_has_the_same_bits_on_all_ranks(dtype):
    for length in (0, 5, 100_003):
        x = np.abs(samples(length)) * (16 if dtype in INTEGERS else 1)
        CUDA.check(bf.allreduce(CUDA.tensor(x[bf.rank()], dtype), False), x.sum(0), dtype)
        if dtype not in INTEGERS:
            mean = bf.allreduce_(CUDA.tensor(x[bf.rank()], dtype))
            CUDA.check(mean, x.mean(0), dtype)
            assert all(torch.equal(it, mean.cpu()) for it in bf.allgather_object(mean.cpu()))


@pytest.mark.cuda
@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_mean_of_16_bits_has_no_bias(dtype):
    torch.manual_seed(bf.rank())
    own = (torch.rand(100_000) + 1).to(gpus.device(), dtype)
    ratio = bf.allreduce(own).double().sum() / bf.allreduce(own.double()).sum()
    assert abs(ratio - 1) < 5e-5


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_a_mean_of_float16_does_not_overflow():
    mean = bf.allreduce(torch.full([100_000], 60_000, dtype=torch.float16, device=gpus.device()))
    assert (mean.float() / 60_000 - 1).abs().max() < 2e-3


@pytest.mark.stand_ins
@pytest.mark.ranks(4, fresh=True)
def test_each_is_one_call_of_nccl_and_connects_no_pair():
    for length in (1, 100_000):
        x, rank = samples(length), bf.rank()
        with counting() as counts:
            assert_close(bf.allreduce(on_gpu(x[rank])), x.mean(0))
            assert_close(bf.broadcast(on_gpu(x[rank]), 2), x[2])
            assert_close(bf.allgather(on_gpu(x[rank])), x.ravel())
        assert [counts[name] for name in COLLECTIVES] == [1, 1, 1]
        # That kernel divides the sum.
        assert (counts["cuLaunchKernel"], counts["bytes_down"]) == (1, 0)
    assert stand_in.counts()["ncclSend"] == stand_in.counts()["nccl_peers"] == 0


@pytest.mark.stand_ins
@pytest.mark.ranks(4)
def test_its_bytes_are_counted_as_those_of_a_ring():
    connect()
    before = bf.bytes_sent()
    bf.allreduce(on_gpu(np.ones(100_000)))
    assert bf.bytes_sent() - before == pytest.approx(1.5 * 800_000, abs=2000)


@pytest.mark.stand_ins
@pytest.mark.ranks(3)
def test_several_are_on_the_stream_together():
    x = samples(5, 20_000)
    connect()
    bf.allreduce_(on_gpu(x[0, 0]))
    bf.barrier()
    stream().hold()
    before = stand_in.counts()["ncclAllReduce"]
    handles = [bf.allreduce_nonblocking_(on_gpu(row)) for row in x[bf.rank()]]
    wait_until(lambda: stand_in.counts()["ncclAllReduce"] == before + 5)
    assert not any(map(bf.poll, handles))
    stream().release()
    for handle, mean in zip(handles, x.mean(0), strict=True):
        assert_close(bf.wait(handle), mean)


@pytest.mark.stand_ins
@pytest.mark.ranks(3)
def test_a_part_of_the_ranks_or_parts_of_other_sizes_use_sends():
    x, rank, pair = samples(20_000), bf.rank(), bf.new_group([0, 2])
    connect()
    with counting() as counts:
        assert_close(bf.allgather(on_gpu(x[rank, : rank + 1])), np.r_[x[0, :1], x[1, :2], x[2, :3]])
        if rank != 1:
            assert_close(bf.allreduce(on_gpu(x[rank]), group=pair), x[[0, 2]].mean(0))
    assert not any(counts[name] for name in COLLECTIVES)
    assert counts["ncclSend"] > counts["bytes_down"] == 0


@pytest.mark.stand_ins
@pytest.mark.ranks(3, fresh=True)
def test_a_collective_that_one_rank_has_yet_to_start_holds_up_no_later_call(tmp_path):
    x, rank = samples(1000), bf.rank()
    connect()
    wait_until(lambda: rank != 2 or (tmp_path / "done").exists())
    total = bf.allreduce_nonblocking(on_gpu(x[rank]), name="total")
    peers = [[1], [0], []][rank]
    edges = {"self_weight": 0.5, "src_weights": dict.fromkeys(peers, 0.5), "dst_weights": peers}
    pair = wait_by_polling(bf.neighbor_allreduce_nonblocking(on_gpu(x[rank]), name="pair", **edges))
    (tmp_path / "done").touch()
    assert_close(pair, x[[rank, *peers]].sum(0) / 2)
    assert_close(wait_by_polling(total), x.mean(0))


@pytest.mark.cuda
@pytest.mark.stand_ins
@pytest.mark.ranks(3, env={"BLUEFOG_FUSION_THRESHOLD": 1200})
def test_each_bucket_of_gradients_is_one_allreduce():
    model = torch.nn.Sequential(*(torch.nn.Linear(11, 11) for _ in range(6)))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    _optimizer = bf.GossipOptimizer(inner, model, algorithm="gradient_allreduce")
    with counting() as counts:
        sum(p.sum() for p in model.parameters()).mul(3 * bf.rank()).backward()
    assert all(torch.allclose(p.grad, torch.tensor(3.0)) for p in model.parameters())
    # Here the counts of who has which gradient pose as a CUDA tensor too.
    assert (counts["ncclAllReduce"], counts["ncclSend"]) == (3 + 1, 0)
