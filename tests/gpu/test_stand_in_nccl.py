"""The stand-in NCCL enforces its rules."""

import os
import signal
import threading
import time
from ctypes import byref, c_uint64

import numpy as np
import pytest
import stand_in
from raw_calls import (
    DATA,
    IN_PROGRESS,
    INT8,
    UINT8,
    Communicator,
    completes,
    config,
    cu,
    enter,
    filled,
    is_poison,
    make,
    mark,
    nccl,
    new_id,
    on_stand_ins,
    record,
    violated,
    wait_for,
)
from stand_in import Buffer, Stream, counts

pytestmark = pytest.mark.thorough


def joined(rank=0, size=1, unique_id=None):
    comm = Communicator(enter(rank), rank, size, unique_id)
    assert comm.leave() == 0
    return comm


@on_stand_ins(STAND_IN_NCCL_VERSION="21803")
def test_init_checks_its_config():
    enter()
    assert make(nccl.ncclGetVersion) == 21803
    for bad, phrase in [
        (None, "blocking"),
        (config(blocking=1), "blocking"),
        (config(magic=0), "magic"),
        (config(size=32), "size"),
        (config(unset=0), "unset"),
    ]:
        assert nccl.ncclCommInitRankConfig(byref(c_uint64()), 1, new_id(), 0, bad) == 4
        violated(phrase)


@on_stand_ins()
def test_calls_stay_in_progress_until_they_are_polled():
    stream = enter()
    source, target = filled(stream), Buffer(0, 64)
    comm = Communicator(stream)
    assert comm.post([(0, source)], [(0, target)]) == 4
    violated("in progress")
    assert comm.leave() == 0
    assert comm.post([(0, source)], [(0, target)]) == IN_PROGRESS
    assert comm.post([(0, source)], [(0, target)]) == 4
    violated("in progress")
    assert is_poison(stream.read(target))
    assert comm.leave() == 0
    assert (stream.read(target) == DATA).all()
    assert counts()["nccl_bytes_sent"] == 64


@on_stand_ins()
def test_misuse_of_a_communicator_is_refused():
    comm = joined()
    source, target = filled(comm.stream), Buffer(0, 64)
    assert comm.post([(0, source)]) == 5
    violated("to its own rank")
    assert comm.post([(1, source)]) == 4
    violated("no rank 1")
    thread = threading.Thread(target=comm.post, args=([(0, source)], [(0, target)]))
    thread.start()
    thread.join()
    violated("second thread")
    event = comm.launch([(0, source)], [(0, target)])
    make(cu.cuMemAlloc_v2, 8)
    violated("cuMemAlloc_v2", "unfinished")
    assert joined().post([(0, source)], [(0, target)]) == 5
    violated("another communicator")
    assert completes(event)
    make(cu.cuMemAlloc_v2, 8)
    comm.stream = Stream(0)
    assert comm.post([(0, source)], [(0, target)]) == 5
    violated("another stream")


@on_stand_ins()
def test_a_group_of_too_many_transfers_is_refused():
    comm = joined()
    source, target = filled(comm.stream), Buffer(0, 64)
    assert completes(comm.launch([(0, source)] * 127, [(0, target)] * 127))
    assert comm.post([(0, source)] * 128, [(0, target)] * 128) == 5
    violated("256 transfers")


@on_stand_ins()
def test_an_injected_error_stops_a_group_until_the_abort():
    comm = joined()
    source, targets = filled(comm.stream), [filled(comm.stream, DATA + 1) for _ in range(2)]
    stand_in.inject("async", 2, skip=1)
    events = [comm.launch([(0, source)], [(0, target)]) for target in targets]
    assert completes(events[0])
    assert comm.state() == 2
    assert not completes(events[1], 0.05)
    comm.abort()
    assert (comm.stream.read(targets[0]) == DATA).all()
    assert is_poison(comm.stream.read(targets[1]))


@on_stand_ins()
def test_aborted_communicators_leave_nothing():
    stream = enter()
    source, target = filled(stream), Buffer(0, 64)
    before = os.listdir("/proc/self/fd")
    for _ in range(100):
        comm = Communicator(stream)
        assert comm.leave() == 0
        comm.launch([(0, source)], [(0, target)])
        comm.abort()
    make(cu.cuMemAlloc_v2, 8)
    assert os.listdir("/proc/self/fd") == before


@on_stand_ins(3)
def test_transfers_are_matched_in_order(rank, unique_id):
    comm, after, before = joined(rank, 3, unique_id), (rank + 1) % 3, (rank - 1) % 3
    lengths = [3 << 20, 1, 1000]
    for step in range(20):
        sources = [filled(comm.stream, np.full(n, (n + rank + step) % 255, "u1")) for n in lengths]
        targets = [Buffer(rank, n) for n in lengths]
        comm.launch([(after, it) for it in sources], [(before, it) for it in targets])
        for target in targets:
            assert (comm.stream.read(target) == (target.nbytes + before + step) % 255).all()
        lengths = lengths[-2:]
    comm.abort()


@on_stand_ins(2)
def test_a_send_waits_for_its_receive_and_runs_the_peers_stream(rank, unique_id):
    comm = joined(rank, 2, unique_id)
    buffer = filled(comm.stream, DATA + rank)
    if rank == 0:
        assert comm.post([(1, buffer)]) == IN_PROGRESS
        for _ in range(100):
            assert comm.state() == IN_PROGRESS, "a new edge waits for the peer"
            time.sleep(0.001)
        mark("posted")
        assert comm.leave() == 0
        event = record(comm.stream.handle)
        assert not completes(event, 0.1)
        mark("still pending")
        assert completes(event)
    else:
        wait_for("posted")
        comm.stream.hold()
        comm.launch(receives=[(0, buffer)])
        wait_for("still pending")
        comm.stream.release()
        # Nothing in this process needs the stream.
        while not (Stream(1).read(buffer) == DATA).all():
            time.sleep(0.01)


@on_stand_ins(2, STAND_IN_PATIENCE="1")
def test_sends_before_receives_deadlock(rank, unique_id):
    comm, peer = joined(rank, 2, unique_id), 1 - rank
    source, target = filled(comm.stream), Buffer(rank, 64)
    assert completes(comm.launch([(peer, source)], [(peer, target)]))
    comm.launch(sends=[(peer, source)])
    assert not completes(comm.launch(receives=[(peer, target)]), 0.05)
    assert comm.leave(0) == 6
    violated(f"NCCL rank {rank}", f"for rank {peer} to receive 64 bytes")


@pytest.mark.parametrize("difference", ["count", "type", "edges", "device", "version"])
def test_ranks_must_agree(difference):
    on_stand_ins(2, DIFFERENCE=difference)(disagree)()


def disagree(rank, unique_id):
    difference, peer = os.environ["DIFFERENCE"], 1 - rank
    is_odd = {name: rank == 1 and difference == name for name in ("count", "type", "edges")}
    if difference == "version":
        os.environ["STAND_IN_NCCL_VERSION"] = str(22800 + rank)
    stream = enter(0 if difference == "device" else rank)
    comm = Communicator(stream, rank, 2, unique_id)
    if comm.leave() == 0:
        source, target = (Buffer(rank, 64 + is_odd["count"]) for _ in range(2))
        sends = [] if is_odd["edges"] else [(peer, source)]
        comm.post(sends, [(peer, target)], INT8 if is_odd["type"] else UINT8)
        if comm.leave() == 0:
            assert not completes(record(stream.handle), 0.05)
    assert comm.leave(0) == 5
    phrases = {"edges": "other edges", "device": "Duplicate GPU", "version": "has version"}
    violated(phrases.get(difference, "mismatch"))


@on_stand_ins(2)
def test_a_host_id_lets_ranks_share_a_gpu(rank, unique_id):
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    assert Communicator(enter(0), rank, 2, unique_id).leave() == 0


@on_stand_ins(2, codes=[0, -signal.SIGKILL])
def test_silence_and_death_leave_work_pending(rank, unique_id):
    comm, peer = joined(rank, 2, unique_id), 1 - rank
    source, target = filled(comm.stream), Buffer(rank, 64)
    stand_in.go_silent(rank == 1)
    event = comm.launch([(peer, source)], [(peer, target)])
    assert not completes(event, 0.1)
    mark(f"pending on {rank}")
    wait_for(f"pending on {peer}")
    stand_in.go_silent(False)
    assert completes(event)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert not completes(comm.launch([(peer, source)], [(peer, target)]), 0.2)
    assert comm.state() == 0
    comm.abort()
    assert is_poison(comm.stream.read(target))
