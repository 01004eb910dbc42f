"""Windows on CUDA tensors, whose slots are in host memory."""

import numpy as np
import pytest
import torch

import bluefog.torch as bf
from operands import CUDA, default_matrix, mixed, samples

pytestmark = [pytest.mark.cuda, pytest.mark.ranks(3, thorough=(2,))]


@pytest.mark.parametrize("transfer", ["put", "accumulate", "get"])
@pytest.mark.parametrize("length", [0, 7, 300_000])
def test_a_transfer_and_an_update_are_one_round_of_gossip(transfer, length):
    for dtype in ("float64", "bfloat16"):
        x = samples(length)
        own = CUDA.tensor(x[bf.rank()], dtype)
        bf.win_create(own, dtype, zero_init=True)
        assert (
            bf.win_get(dtype) if transfer == "get" else getattr(bf, f"win_{transfer}")(own, dtype)
        )
        bf.barrier()
        source = bf.in_neighbor_ranks()[0]
        CUDA.check(bf.win_read(dtype, source).tensor, x[source], dtype, exact=True)
        CUDA.check(bf.win_update(dtype, clone=True), mixed(default_matrix(), x), dtype)
        CUDA.check(own, x[bf.rank()], dtype, exact=True)
        assert bf.win_update(dtype) is own
        CUDA.check(own, mixed(default_matrix(), x), dtype)


def test_push_sum_scales_on_the_gpu_and_finds_the_mean():
    x = samples(9)
    own, share = CUDA.tensor(x[bf.rank()]), 1 / (len(bf.out_neighbor_ranks()) + 1)
    bf.turn_on_win_ops_with_associated_p()
    bf.win_create(own, "w", zero_init=True)
    for _ in range(40):
        shares = dict.fromkeys(bf.out_neighbor_ranks(), share)
        bf.win_wait(bf.win_accumulate_nonblocking(own, "w", share, shares))
        bf.barrier()
        bf.win_update_then_collect("w")
        bf.barrier()
    CUDA.check(own / bf.win_associated_p("w"), x.mean(0))


@pytest.mark.parametrize("publisher", ["put", "update", "mutex", "barrier", None])
def test_a_get_reads_what_the_owner_has_published(publisher):
    own, source = CUDA.tensor([1.0]), bf.in_neighbor_ranks()[0]
    bf.win_create(own, "w")
    own.fill_(2.0)
    if publisher == "put":
        bf.win_put(own, "w", dst_weights=[])
    elif publisher == "update":
        bf.win_update("w", 1.0, {})
    elif publisher == "mutex":
        with bf.win_mutex("w"):
            pass
    # An allreduce meets the others without publishing.
    bf.barrier() if publisher == "barrier" else bf.allreduce(np.zeros(1))
    bf.win_get("w")
    CUDA.check(bf.win_read("w", source).tensor, [2.0 if publisher else 1.0])
    bf.allreduce(np.zeros(1))


def test_a_window_may_be_on_the_gpu_of_one_rank_and_the_cpu_of_another():
    x = samples(50_000)
    own = CUDA.tensor(x[bf.rank()]) if bf.rank() % 2 else x[bf.rank()].copy()
    bf.win_create(own, "w")
    # Nor need the tensor that is put be where the window is.
    bf.win_put(x[bf.rank()] if bf.rank() % 2 else CUDA.tensor(x[bf.rank()]), "w")
    bf.barrier()
    result = torch.as_tensor(bf.win_update("w")).cpu()
    np.testing.assert_allclose(result, mixed(default_matrix(), x), rtol=0, atol=1e-14)
