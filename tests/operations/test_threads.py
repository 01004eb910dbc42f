"""Unnamed calls from several threads: they match the same thread's on each peer, or raise."""

import asyncio
import ctypes
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import TORCH, assert_the_next_calls_work

pytestmark = pytest.mark.ranks(2, 3)

CALLS = {
    "allreduce": lambda k: bf.allreduce(np.full(4, k))[0],
    "short cut": lambda k: TORCH.bf.neighbor_allreduce(TORCH.tensor([k]))[0],
    "nonblocking": lambda k: bf.wait(bf.neighbor_allreduce_nonblocking(np.full(4, k)))[0],
    "object": lambda k: bf.broadcast_object(k),
    "parameters": lambda k: bf.broadcast_parameters([x := np.array(k)], 0) or x,
    "barrier": lambda k: bf.barrier() or k,
}


def outcome(call, k):
    try:
        return "right" if call(k) == pytest.approx(k) else "wrong"
    except ValueError as error:
        return "refused" if "pass name=" in str(error) else repr(error)


def mean(k):
    return outcome(CALLS["allreduce"], k)


@contextmanager
def threads(*jobs):
    """Runs each function, with its arguments, in a thread of its own."""
    started = [threading.Thread(target=job, args=arguments) for job, *arguments in jobs]
    for thread in started:
        thread.start()
    yield
    for thread in started:
        thread.join()


class Turns:
    """Two threads make one call each. They go in one order on rank 0, and crossed on the others."""

    def __init__(self, call, is_crossed=True):
        self.call, self.first = call, int(is_crossed and bf.rank() > 0)
        self.barrier, self.outcomes = threading.Barrier(2, timeout=60), []

    def take(self, thread):
        for turn in self.first, 1 - self.first:
            self.barrier.wait()
            if turn == thread:
                self.outcomes.append(outcome(self.call, 1.0 + thread))
        self.barrier.wait()

    def take_second(self):
        self.take(1)


@pytest.mark.parametrize("call", CALLS)
def test_a_thread_never_matches_the_main_thread(call):
    turns = Turns(CALLS[call])
    with threads([turns.take_second]):
        turns.take(0)
    assert turns.outcomes == ["refused"] * 2
    assert_the_next_calls_work()


@pytest.mark.parametrize("is_crossed", [False, True])
@pytest.mark.parametrize("same_function", [False, True])
def test_two_threads_match_only_if_they_take_the_same_turns(is_crossed, same_function):
    turns = Turns(CALLS["allreduce"], is_crossed)
    with threads([turns.take, 0], [turns.take, 1] if same_function else [turns.take_second]):
        pass
    assert turns.outcomes == ["refused" if is_crossed else "right"] * 2


@pytest.mark.ranks(2)
def test_calls_of_a_pair_are_checked_too():
    turns = Turns(lambda k: bf.pair_gossip(np.array(k), 1 - bf.rank()))
    with threads([turns.take_second]):
        turns.take(0)
    assert turns.outcomes == ["refused"] * 2


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ThreadPool])
def test_tasks_that_race_in_a_pool_stay_refused_when_one_has_ended(pool):
    barrier, has_ended, outcomes = threading.Barrier(2, timeout=60), threading.Event(), []

    def work(thread):
        barrier.wait()
        outcomes.append(mean(1.0 + thread))
        barrier.wait()
        if thread == bf.rank() % 2:
            has_ended.wait()
            outcomes.append(mean(1.0 + thread))

    with pool(2) as workers:
        if pool is ThreadPool:
            ended = workers.imap_unordered(work, range(2))
            next(ended), has_ended.set(), next(ended)
        else:
            for thread in range(2):
                workers.submit(work, thread).add_done_callback(lambda _: has_ended.set())
    assert outcomes == ["refused"] * 3


def test_another_pools_lambda_is_no_race():
    release = threading.Event()
    with ThreadPoolExecutor(1) as calls, ThreadPoolExecutor(1) as other:
        other.submit(lambda: release.wait(60))
        outcome = calls.submit(lambda: mean(1.0)).result()
        release.set()
    assert outcome != "refused"


def test_threads_that_race_freely_get_no_wrong_result():
    outcomes = []

    def work(k):
        outcomes.extend([mean(k) for _ in range(200)])

    with threads([work, 1.0], [work, 100.0]):
        pass
    assert len(outcomes) == 400
    assert set(outcomes) <= {"right", "refused"}


def test_one_thread_may_follow_another_whatever_else_a_rank_runs():
    stop, outcomes = threading.Event(), []
    with threads(*[[stop.wait]] * (1 + bf.rank())), ThreadPoolExecutor(3) as pool:
        # Each rank's tasks find other workers.
        busy = [pool.submit(stop.wait) for _ in range(bf.rank())]
        try:
            for k in 1.0, 2.0, 3.0:
                outcomes.append(mean(k))
                with threads([lambda k: outcomes.append(mean(k)), k]):
                    pass
                outcomes.append(pool.submit(mean, k).result())
                outcomes.append(asyncio.run(asyncio.to_thread(mean, k)))
        finally:
            stop.set()
    assert all(map(Future.result, busy))
    assert outcomes == ["right"] * 12


def test_a_thread_that_python_did_not_start_counts_as_the_main_one():
    """As autograd's does, for a GPU."""
    libc, outcomes, stop = ctypes.CDLL(None), [], threading.Event()
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: outcomes.append(mean(1.0)))
    with threads([stop.wait]):
        if bf.rank() == 0:
            thread = ctypes.c_ulong()
            libc.pthread_create(ctypes.byref(thread), None, body, None)
            libc.pthread_join(thread, None)
        else:
            body(None)
        stop.set()
    assert outcomes == ["right"]
