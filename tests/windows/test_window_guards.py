"""Mutexes, and what windows do with bad input."""

import time

import numpy as np
import pytest
import torch

import bluefog.torch as bf


@pytest.mark.ranks(2, 3, 5, transports=("auto", "mpi"))
def test_a_mutex_keeps_two_puts_together():
    bf.set_topology(bf.StarGraph(bf.size()))
    bf.win_create(np.zeros(1), "w")
    for _ in range(30):
        if bf.rank() == 0:
            with bf.win_mutex("w", for_self=True):
                assert bf.win_update("w", clone=True, require_mutex=True) == 0
        else:
            with bf.win_mutex("w"), bf.win_mutex("w", ranks=[0]), bf.win_lock("w"):
                bf.win_put(np.ones(1), "w", require_mutex=True)
                bf.win_put(np.zeros(1), "w")


@pytest.mark.ranks(2, transports=("auto", "mpi"))
@pytest.mark.parametrize("for_self", [False, True])
def test_a_mutex_is_held_until_the_outer_block_ends_even_by_raising(for_self):
    x = np.ones(1)
    bf.win_create(x, "w")

    def hold():
        with bf.win_mutex("w", for_self=for_self):
            with bf.win_mutex("w", for_self=for_self):
                pass
            bf.barrier()
            bf.barrier()
            raise KeyError("the block fails")

    if bf.rank() == 0:
        with pytest.raises(KeyError):
            hold()
    else:
        bf.barrier()
        if for_self:
            waiting = bf.win_put_nonblocking(x, "w", require_mutex=True)
        else:
            waiting = bf.win_get_nonblocking("w", require_mutex=True)
        time.sleep(0.1)
        assert not bf.win_poll(waiting)
        bf.barrier()
        assert bf.win_wait(waiting)


def take_mutex(*arguments, **keywords):
    with bf.win_mutex(*arguments, **keywords):
        pass


X = torch.ones(2, 3)
BAD_CALLS = [
    (
        lambda: bf.win_put(torch.ones(3, 2), "w"),
        r"shape \[3, 2\], but the window holds .* \[2, 3\]",
    ),
    (lambda: bf.win_put_nonblocking(torch.ones(2), "w"), r"shape \[2\], but the window"),
    (lambda: bf.win_accumulate(X.double(), "w"), "float64 .* but the window holds float32"),
    (lambda: bf.win_put(X, "v"), r"no window 'v'; the windows are \['w'\]"),
    (lambda: bf.win_get("v"), "no window 'v'"),
    (lambda: bf.win_update("v"), "no window 'v'"),
    (lambda: bf.win_read("v", 1), "no window 'v'"),
    (lambda: bf.get_win_version("v"), "no window 'v'"),
    (lambda: take_mutex("v"), "no window 'v'"),
    (
        lambda: bf.win_put(X, "w", dst_weights={2: 1}),
        r"rank 2, .* not among the out-neighbours \[1\]",
    ),
    (lambda: bf.win_put(X, "w", dst_weights={7: 1}), "rank 7 is out of range"),
    (lambda: bf.win_get("w", {1: 1}), r"rank 1, .* not among the in-neighbours \[2\]"),
    (lambda: bf.win_read("w", 0), "not among the in-neighbours"),
    (lambda: take_mutex("w", ranks=[2]), "not among the out-neighbours"),
    (lambda: bf.win_put(X, "w", dst_weights={1: float("nan")}), "must be finite"),
    (lambda: bf.win_put(X, "w", self_weight=float("inf")), "must be finite"),
    (lambda: bf.win_update("w", float("nan"), {}), "must be finite"),
    (lambda: bf.win_update("w", self_weight=1), "go together"),
]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", range(len(BAD_CALLS)))
def test_a_bad_call_raises_at_its_caller_alone_and_changes_nothing(case):
    bf.set_topology(bf.RingGraph(3, connect_style=2))
    x = torch.full((2, 3), 5.0)
    bf.win_create(x, "w")
    call, message = BAD_CALLS[case]
    if bf.rank() == 0:
        with pytest.raises(ValueError, match=message):
            call()
    bf.barrier()
    assert bf.win_update("w").eq(5).all()
    assert X.eq(1).all()
    assert bf.win_put(x, "w", require_mutex=True)


@pytest.mark.ranks(2, 5)
@pytest.mark.parametrize(
    ("tensor", "name", "message"),
    [
        (np.ones(4), "w", r"shape \[3\].*shape \[4\]|shape \[4\].*shape \[3\]"),
        (np.ones(3, np.float32), "w", "float32"),
        (np.ones(3), "other", '"other"'),
        (np.ones(3, bool), "w", "cannot hold bool"),
    ],
)
def test_windows_that_differ_are_created_nowhere(tensor, name, message):
    with pytest.raises(ValueError, match=message):
        bf.win_create(*((tensor, name) if bf.rank() == 1 else (np.ones(3), "w")))
    assert bf.get_current_created_window_names() == []
    assert bf.win_create(np.ones(3), "w")


@pytest.mark.ranks(2)
def test_a_tensor_that_cannot_be_shared_is_refused_on_all_ranks():
    with pytest.raises(ValueError, match="contiguous"):
        bf.win_create(torch.ones(3, 2).T if bf.rank() else torch.ones(2, 3), "w")


@pytest.mark.ranks(2)
def test_integers_are_not_scaled():
    x = np.arange(3)
    bf.win_create(x, "w")
    with pytest.raises(ValueError, match=r"cannot scale a tensor of int64 by 0\.5"):
        bf.win_update("w")
    assert x.tolist() == [0, 1, 2]


@pytest.mark.ranks(2)
def test_a_freed_window_is_unknown_and_its_name_can_be_used_again():
    bf.win_create(np.ones(3), "w")
    bf.win_free("w")
    for call in (bf.win_update, bf.win_free):
        with pytest.raises(ValueError, match="no window 'w'"):
            call("w")
    assert bf.win_create(np.ones(4), "w")
    assert bf.win_put(np.ones(4), "w")


@pytest.mark.ranks(3)
def test_ranks_with_different_graphs_hear_of_it():
    bf.set_topology(bf.RingGraph(3, connect_style=1 if bf.rank() == 0 else 2))
    bf.win_create(np.ones(3), "w")
    if bf.rank() == 0:
        with pytest.raises(bf.MismatchError, match="rank 2 does not receive from rank 0"):
            bf.win_put(np.ones(3), "w")
    bf.barrier()


@pytest.mark.ranks(2, 3, transports=("auto", "mpi"))
def test_leaving_a_block_does_not_wait_for_a_put_that_needs_the_neighbours_mutex():
    x = np.full(3, float(bf.rank()))
    bf.win_create(x, "x", zero_init=True)
    with bf.win_mutex("x", for_self=True):
        bf.barrier()
        handle = bf.win_put_nonblocking(x, "x", require_mutex=True)
    assert bf.win_wait(handle)
    bf.barrier()
    assert bf.win_update_then_collect("x")[0] == sum(range(bf.size()))
