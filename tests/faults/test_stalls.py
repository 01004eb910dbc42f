"""Long waits say why, and end."""

import ctypes
import threading
import time

import numpy as np
import pytest
from arrays import logging, restart
from bfrun_harness import wait_until

import bluefog.numpy as bf
from bluefog._default_group import default_group
from operands import assert_the_next_calls_work, raises

X = np.ones(3)


def gossip(peer, name):
    edges = {"self_weight": 0.5, "src_weights": {peer: 0.5}, "dst_weights": [peer]}
    return bf.neighbor_allreduce(X, name=name, **edges)


@pytest.mark.ranks(2, 3, transports=("auto", "mpi"))
def test_ranks_that_wait_for_one_another_in_different_calls_hear_of_the_deadlock():
    """Each waits for the next. Any of them may find the deadlock, and then frees the one before."""
    rank, after, before = bf.rank(), (bf.rank() + 1) % bf.size(), (bf.rank() - 1) % bf.size()
    message = None
    try:
        assert (gossip(after, f"call{rank}") == 1).all()
    except bf.StallError as error:
        message = str(error)
        assert f"rank {rank} is in a deadlock" in message
        assert f'"call{before}" for rank {rank}' in message
    try:
        assert (gossip(before, f"call{before}") == 1).all()
        was_too_late = False
    except (bf.PeerLostError, bf.StallError):
        was_too_late = True
    messages = bf.allgather_object(message)
    assert any(messages)
    assert messages[before] or not was_too_late
    assert_the_next_calls_work()


@pytest.mark.ranks(2)
def test_it_is_no_deadlock_while_another_thread_may_make_the_call():
    def later():
        time.sleep(1.6)
        gossip(0, "a")

    if bf.rank() == 0:
        gossip(1, "a")
        gossip(1, "b")
    else:
        thread = threading.Thread(target=later)
        thread.start()
        assert (gossip(0, "b") == 1).all()
        thread.join()


@pytest.mark.ranks(3)
def test_a_long_wait_names_the_rank_that_computes_and_times_out(tmp_path):
    chain = 'rank 1, which waits in neighbor_allreduce "b" for rank 2, which is computing'
    line = f"(at {gossip.__code__.co_filename}:{gossip.__code__.co_firstlineno + 2})"
    bf.barrier()
    if bf.rank() == 0:
        default_group().job.set_timeout(1)
        # Rank 0 cannot see when rank 1 has begun to wait, so it may have to ask again.
        for _ in range(30):
            with logging() as lines, pytest.raises(bf.StallError) as caught:
                gossip(1, "a")
            if all(chain in text for text in [*lines, str(caught.value)]):
                break
        default_group().job.set_timeout(60)
        (tmp_path / "timed out").touch()
        assert f"BLUEFOG_TIMEOUT, waiting 1s for {chain} {line}" in str(caught.value)
        (said,) = lines
        assert said.endswith(f'0 has waited 500ms in neighbor_allreduce "a" for {chain} {line}')
    elif bf.rank() == 1:
        gossip(2, "b")
    else:
        wait_until((tmp_path / "timed out").exists)
        gossip(1, "b")
    restart()
    assert_the_next_calls_work()


@pytest.mark.ranks(2)
def test_a_rank_that_holds_the_gil_for_longer_than_the_timeout_is_not_dead():
    bf.barrier()
    restart(BLUEFOG_TIMEOUT=1)
    ctypes.PyDLL(None).sleep(2)
    restart()
    assert bf.allgather_object(bf.rank()) == [0, 1]


@pytest.mark.ranks(2)
def test_join_outlasts_the_timeout_while_another_rank_makes_calls():
    bf.barrier()
    restart(BLUEFOG_TIMEOUT=1)
    with logging() as lines:
        for _ in range(50 * bf.rank()):
            time.sleep(0.05)
            bf.neighbor_allreduce(X)
        assert bf.join() == 1
    assert lines == []
    restart()


@pytest.mark.ranks(2)
def test_a_wait_for_a_mutex_times_out_too():
    bf.win_create(np.ones(3), "w")
    if bf.rank() == 1:
        with bf.win_mutex("w", for_self=True):
            bf.barrier()
            bf.barrier()
    else:
        bf.barrier()
        default_group().job.set_timeout(1)
        with raises(
            bf.StallError, 'win_put "w"', "rank 1, which has made the call and waits for a mutex"
        ):
            bf.win_put(X, "w", require_mutex=True)
        default_group().job.set_timeout(60)
        bf.barrier()


@pytest.mark.ranks(1)
def test_bad_values_are_refused():
    with raises(TypeError, "a function of the living ranks"):
        bf.on_rank_lost([0, 1])
    for value in ("-1", "soon", "nan"):
        with raises(ValueError, "BLUEFOG_TIMEOUT", "a number of seconds"):
            restart(BLUEFOG_TIMEOUT=value)
    bf.init()
