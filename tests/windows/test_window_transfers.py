"""Puts, gets, accumulates and updates give what their formulas give."""

import ctypes
import os
import time

import numpy as np
import psutil
import pytest
import torch

import bluefog.torch as bf

everywhere = pytest.mark.ranks(1, 2, 3, 5)
both_links = pytest.mark.ranks(2, 3, transports=("auto", "mpi"))
libraries = pytest.mark.parametrize("make", [np.array, torch.tensor], ids=["numpy", "torch"])


def sample(rank, count=5):
    return np.sin(np.arange(count) * 0.7 + rank * 1.3)


def assert_close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=0, atol=1e-14)


def settled(action):
    bf.barrier()
    assert action() is True
    bf.barrier()


@everywhere
@libraries
def test_slots_start_as_the_own_tensor_or_zero(make):
    x = make(sample(bf.rank()))
    assert bf.win_create(x, "copies")
    assert bf.win_create(x, "zeros", zero_init=True)
    assert not bf.win_create(x, "zeros")
    assert bf.get_current_created_window_names() == ["copies", "zeros"]
    assert_close(bf.win_update("copies", clone=True), sample(bf.rank()))
    degree = len(bf.in_neighbor_ranks())
    assert_close(bf.win_update("zeros", clone=True), sample(bf.rank()) / (degree + 1))
    assert bf.win_free("copies")
    assert bf.get_current_created_window_names() == ["zeros"]
    assert bf.win_free()
    assert bf.win_free()


@everywhere
@libraries
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("transfer", ["put", "get"])
def test_a_transfer_and_an_update_are_one_round_of_gossip(make, weighted, transfer):
    bf.set_topology(bf.StarGraph(bf.size()), weighted)
    x = make(sample(bf.rank()))
    want = np.asarray(bf.neighbor_allreduce(x))
    bf.win_create(x, "w")
    settled(lambda: bf.win_put(x, "w") if transfer == "put" else bf.win_get("w"))
    assert bf.get_win_version("w") == dict.fromkeys(bf.in_neighbor_ranks(), 1)
    assert bf.win_update("w") is x
    assert_close(x, want)
    assert bf.get_win_version("w") == dict.fromkeys(bf.in_neighbor_ranks(), 0)


@both_links
@pytest.mark.parametrize("count", [0, 1, 2049, 8192, 8193, 300_001])
def test_weights_on_both_sides_at_any_length(count):
    me, size = bf.rank(), bf.size()
    left, right = (me - 1) % size, (me + 1) % size
    x = sample(me, count)
    bf.win_create(x, "w")
    settled(lambda: bf.win_put(x, "w", self_weight=0.3, dst_weights={right: 0.1}))
    assert_close(x, 0.3 * sample(me, count))
    settled(lambda: bf.neighbor_win_accumulate(sample(me + 9, count), "w", dst_weights={right: 2}))
    slot = 0.1 * sample(left, count) + 2 * sample(left + 9, count)
    assert_close(bf.win_update("w", 0.7, {left: 0.6}, reset=True, clone=True), 0.7 * x + 0.6 * slot)
    assert_close(bf.win_read("w", left).tensor, np.zeros(count))
    settled(lambda: bf.win_wait(bf.neighbor_win_get_nonblocking("w", {left: 0.9})))
    assert_close(bf.win_read("w", left).tensor, 0.9 * 0.3 * sample(left, count))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_dtypes_and_scalars(dtype):
    x = torch.tensor(bf.rank() + 1, dtype=dtype)
    bf.win_create(x, "w", zero_init=True)
    settled(lambda: bf.win_accumulate(x, "w") and bf.win_accumulate(x, "w"))
    assert bf.win_update_then_collect("w").item() == 2 * 6 - (bf.rank() + 1)


@both_links
def test_nonblocking_accumulates_are_all_counted_and_free_drains_them():
    x = np.zeros(20_000)
    bf.win_create(x, "w", zero_init=True)
    handles = [bf.win_accumulate_nonblocking(np.ones_like(x), "w") for _ in range(50)]
    while not bf.win_poll(handles[-1]):
        assert len(set(bf.win_update_then_collect("w", require_mutex=False))) == 1
    settled(lambda: all(map(bf.win_wait, handles)))
    assert_close(bf.win_update_then_collect("w"), 50 * len(bf.in_neighbor_ranks()))
    bf.barrier()
    unwaited = [bf.win_put_nonblocking(x, "w") for _ in range(20)]
    bf.win_free("w")
    assert all(map(bf.win_wait, unwaited))


@pytest.mark.ranks(2, transports=("auto", "mpi"))
def test_transfers_complete_while_the_target_holds_the_gil():
    x = np.full(500_000, float(bf.rank()))
    bf.win_create(x, "w")
    fifo = bf.broadcast_object(f"fifo-{time.time_ns()}")
    if bf.rank() == 1:
        os.mkfifo(fifo)
    bf.barrier()
    if bf.rank() == 1:
        # PyDLL keeps the GIL, and this returns only when rank 0 opens the other end.
        libc = ctypes.PyDLL(None)
        libc.close(libc.open(fifo.encode(), 0))
        assert_close(bf.win_read("w", 0).tensor, 7)
    else:
        time.sleep(0.2)
        bf.win_put(x + 7, "w", require_mutex=True)
        bf.win_get("w")
        assert_close(bf.win_read("w", 1).tensor, 1)
        open(fifo, "w").close()


@everywhere
def test_push_sum_keeps_the_totals_and_finds_the_mean():
    bf.turn_on_win_ops_with_associated_p()
    x = sample(bf.rank())
    mean = bf.allreduce(x)
    bf.win_create(x, "w", zero_init=True)
    share = 0.3 / (1 + bf.rank())
    shares = dict.fromkeys(bf.out_neighbor_ranks(), share)
    for _ in range(300):
        bf.win_accumulate(x, "w", self_weight=1 - share * len(shares), dst_weights=shares)
        bf.barrier()
        bf.win_update_then_collect("w")
    p = bf.win_associated_p("w")
    assert bf.allreduce(np.array(p)) == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(x / p, mean, atol=1e-12)


@pytest.mark.ranks(2)
def test_p_follows_puts_and_gets_only_while_on():
    x, peer = np.ones(1), 1 - bf.rank()
    bf.win_create(x, "w")
    settled(lambda: bf.win_put(x, "w", self_weight=0.5))
    assert (bf.win_associated_p("w"), bf.win_read("w", peer).p) == (1, 0)
    bf.turn_on_win_ops_with_associated_p()
    settled(lambda: bf.win_put(x, "w", self_weight=0.5, dst_weights={peer: 0.25}))
    assert (bf.win_associated_p("w"), bf.win_read("w", peer).p) == (0.5, 0.25)
    settled(lambda: bf.win_get("w", {peer: 3}))
    bf.win_update("w", 1, {peer: 2})
    assert bf.win_associated_p("w") == 0.5 + 2 * 3 * 0.5
    bf.turn_off_win_ops_with_associated_p()
    bf.win_update("w")
    assert bf.win_associated_p("w") == 3.5


@pytest.mark.ranks(2)
def test_reading_a_slot_tells_its_writes_and_age():
    x, peer = torch.ones(3), 1 - bf.rank()
    bf.win_create(x, "w", zero_init=True)
    assert bf.win_read("w", peer)[1:] == (0, None, 0)
    start = time.monotonic()
    settled(lambda: bf.win_put(x, "w") and bf.win_accumulate(x, "w"))
    time.sleep(0.05)
    slot = bf.win_read("w", peer, reset=True)
    assert (slot.tensor.tolist(), slot.writes) == ([2, 2, 2], 2)
    assert 0.05 <= slot.age <= time.monotonic() - start
    assert bf.win_read("w", peer).tensor.tolist() == [0, 0, 0]


@pytest.mark.ranks(2)
def test_a_window_follows_a_parameter_whose_data_is_replaced():
    x = torch.nn.Parameter(torch.zeros(3))
    bf.win_create(x, "w")
    x.data = torch.full((3,), 2.0 * bf.rank())
    settled(lambda: bf.win_put(x, "w"))
    assert bf.win_update("w").tolist() == [1, 1, 1]


@pytest.mark.ranks(5)
def test_the_graph_is_locked_while_a_window_exists():
    bf.set_topology(bf.StarGraph(5))
    bf.win_create(np.ones(1), "w", zero_init=True)
    assert not bf.set_topology(bf.RingGraph(5))
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.StarGraph(5))
    assert bf.set_topology(bf.StarGraph(5), is_weighted=True)
    assert_close(bf.win_update("w"), 0.8 if bf.rank() else 0.2)
    bf.win_free()
    assert bf.set_topology(bf.RingGraph(5))


@pytest.mark.ranks(5, transports=("auto", "mpi"))
def test_memory_is_one_tensor_a_neighbour_and_a_constant_however_fast_the_senders():
    bf.set_topology(bf.StarGraph(5))
    x = np.ones(8 << 17)
    before = psutil.Process().memory_info().rss
    bf.win_create(x, "w")
    for handle in [bf.win_put_nonblocking(x, "w") for _ in range(20 * bool(bf.rank()))]:
        bf.win_wait(handle)
    bf.barrier()
    growth = psutil.Process().memory_info().rss - before
    assert growth <= (len(bf.in_neighbor_ranks()) + 3) * x.nbytes
