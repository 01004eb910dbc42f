"""What matters most on a real GPU: the kernel's rounding, and torch's streams and allocator."""

import json
from contextlib import nullcontext
from unittest import mock

import gpus
import numpy as np
import pytest
import torch
from arrays import restart
from bfrun_harness import wait_until
from torch.multiprocessing.reductions import StorageWeakRef

import bluefog.torch as bf
from bluefog import _native
from bluefog._default_group import default_group
from bluefog._tensors.adapter import adapter_for
from operands import CUDA, default_matrix, mixed, samples

pytestmark = pytest.mark.cuda


def on_the_cpu(call, tensor):
    """What the CPU's kernel gives, even where torch's CPU tensors pose as CUDA ones."""
    with gpus.not_posing():
        return call(tensor.cpu())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", CUDA.floats)
def test_the_gpu_rounds_as_the_cpu_does(dtype):
    weights = {
        "self_weight": 0.3,
        "src_weights": dict(zip(bf.in_neighbor_ranks(), [0.11, -1.7], strict=True)),
    }
    rng = np.random.default_rng(bf.rank())
    values = rng.standard_normal(100_003) * 10.0 ** rng.integers(-9, 5, 100_003)
    values[bf.rank() : 12 : 3] = [np.inf, -0.0, 1e-40, np.nan]
    # The second starts at an odd element, so that the kernel cannot load 16 bytes at once.
    for tensor in (CUDA.tensor(values, dtype), CUDA.tensor(values, dtype)[1:]):
        for call in (lambda x: bf.neighbor_allreduce(x, **weights), bf.neighbor_allreduce):
            found, expected = call(tensor).cpu(), on_the_cpu(call, tensor)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("staged", [0, 1])
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_call_follows_a_slow_stream(staged, side_stream):
    restart(BLUEFOG_OPS_ON_CPU=staged)
    x = samples(300_000)
    is_aside = side_stream and gpus.ARE_REAL
    with torch.cuda.stream(torch.cuda.Stream()) if is_aside else nullcontext():
        late = CUDA.tensor(x[bf.rank()])
        for call in (bf.neighbor_allreduce, bf.allreduce_):
            own = torch.full_like(late, torch.nan)
            gpus.delay()
            CUDA.check(call(own.copy_(late)), x.mean(0))


@pytest.mark.ranks(2)
def test_the_allocator_cannot_reuse_an_input_that_is_in_flight(tmp_path):
    x = samples(300_000)
    bf.allreduce(CUDA.tensor([0.0]))
    wait_until(lambda: bf.rank() == 0 or (tmp_path / "dropped").exists())
    own = CUDA.tensor(x[bf.rank()])
    storage = StorageWeakRef(own.untyped_storage())
    handle = bf.neighbor_allreduce_nonblocking(own, name="late")
    own.data = CUDA.tensor([0.0])
    clutter = [own.new_full([300_000], torch.nan) for _ in range(4)]
    if bf.rank() == 0:
        assert not storage.expired()
        (tmp_path / "dropped").touch()
    CUDA.check(bf.wait(handle), x.mean(0))
    bf.barrier()
    assert storage.expired()
    del clutter


@pytest.mark.ranks(3)
def test_all_ranks_abort_and_start_afresh_when_one_leaves_a_call():
    x = samples(1000)
    bf.allreduce(CUDA.tensor([0.0]))
    # Or the abort could catch the others still in that call.
    bf.barrier()
    if bf.rank() == 0:
        edge = {"self_weight": 0.5, "src_weights": {1: 0.5}, "dst_weights": [1]}
        handle = bf.neighbor_allreduce_nonblocking(CUDA.tensor([1.0]), name="left", **edge)
        handle._pending.abandon()
    # The news may leave just after rank 0's part of the first.
    bf.barrier()
    bf.barrier()
    for _ in range(3):
        CUDA.check(bf.neighbor_allreduce(CUDA.tensor(x[bf.rank()])), x.mean(0))


@pytest.mark.ranks(1)
def test_one_rank_can_send_to_itself_by_nccl():
    source, target = CUDA.tensor(np.arange(100_000)), CUDA.tensor(np.zeros(100_000))
    views = tuple(adapter_for(x).view(x, False) for x in (source, target))
    default_group().job.run(_native.Operation.echo_by_nccl(views), None)
    CUDA.check(target, np.arange(100_000), exact=True)


@pytest.mark.ranks(2, 4)
def test_nccl_is_used_wherever_it_can_be_and_the_timeline_shows_it(tmp_path):
    x = samples(10)
    bf.neighbor_allreduce(CUDA.tensor(x[bf.rank()]))
    assert default_group().job.has_refused_nccl != gpus.expects_nccl()
    restart(BLUEFOG_TIMELINE=tmp_path / "trace", BLUEFOG_ALLREDUCE_BY_MPI=1)
    CUDA.check(bf.neighbor_allreduce(CUDA.tensor(x[bf.rank()])), mixed(default_matrix(), x))
    CUDA.check(bf.allreduce(CUDA.tensor(x[bf.rank()])), x.mean(0))
    bf.barrier()
    events = json.loads((tmp_path / f"trace{bf.rank()}.json").read_text())
    link = "NCCL" if gpus.expects_nccl() else "MPI"
    assert {f"{link}_NEIGHBOR_ALLREDUCE", "MPI_ALLREDUCE"} <= {
        event.get("name") for event in events
    }


@pytest.mark.ranks(2, fresh=True)
def test_nccl_built_needs_nccl_and_a_gpu_for_each_rank():
    def answer(count, **variables):
        restart(**variables)
        with mock.patch("torch.cuda.device_count", return_value=count):
            return bf.nccl_built()

    assert [answer(count) for count in range(4)] == [False, False, True, True]
    assert not answer(2, BLUEFOG_OPS_ON_CPU=1)
    assert not answer(2, BLUEFOG_NCCL_LIBRARY="/no/libnccl.so")
    restart()
    with mock.patch("torch.cuda.device_count", return_value=2):
        bf.shutdown()
        assert bf.nccl_built()
    bf.init()
