"""The stand-ins enforce their rules. Other GPU tests mean nothing unless they do.

The dynamic loader reads LD_LIBRARY_PATH only at the start, so each body runs in new processes.
"""

import contextlib
import ctypes
import inspect
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import numpy as np
import pytest
import stand_in
from stand_in import Buffer, Stream, counts, violations

PTX = Path(__file__).parents[2] / "core/src/gpu/mix.ptx"
NOT_READY, IN_PROGRESS = 600, 7
UINT8, INT8 = 1, 0
UNSET = -(2**31)
DATA = np.arange(64, dtype=np.uint8)


def on_stand_ins(size=1, codes=None, **variables):
    """Runs the body in `size` processes. If it takes arguments, they are the rank and NCCL's id."""

    def decorate(body):
        def test():
            command = [sys.executable, __file__, body.__name__]
            env = os.environ | stand_in.environment() | {"OPENBLAS_NUM_THREADS": "1"} | variables
            name = f"bluefog-stand-in-nccl-{os.urandom(8).hex()}"
            with contextlib.ExitStack() as stack:
                ranks = []
                for rank in range(size):
                    ranks.append(subprocess.Popen([*command, str(rank), name], env=env))
                    stack.enter_context(ranks[-1])
                    stack.callback(ranks[-1].kill)
                assert [rank.wait(60) for rank in ranks] == (codes or [0] * size)

        test.body = body
        return test

    return decorate


class Library:
    """Passes every integer as 64 bits, which suits narrower parameters too."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, function):
        call = getattr(ctypes.CDLL(self.name), function)
        return lambda *values: call(*(c_uint64(v) if isinstance(v, int) else v for v in values))


cu, nccl = Library("libcuda.so.1"), Library(os.environ.get("BLUEFOG_NCCL_LIBRARY"))


def make(function, *arguments):
    result = c_uint64()
    assert function(byref(result), *arguments) == 0, violations()
    return result.value


def enter(device=0):
    assert cu.cuInit(0) == 0
    context = make(cu.cuDevicePrimaryCtxRetain, make(cu.cuDeviceGet, device))
    assert cu.cuCtxPushCurrent_v2(context) == 0
    return Stream(device)


def record(handle):
    event = make(cu.cuEventCreate, 2)
    assert cu.cuEventRecord(event, handle) == 0
    return event


def completes(event, seconds=10):
    deadline = time.monotonic() + seconds
    while (code := cu.cuEventQuery(event)) == NOT_READY and time.monotonic() < deadline:
        time.sleep(0.001)
    return code == 0


def filled(stream, array=DATA):
    buffer = Buffer(stream.device, array.nbytes)
    stream.write(buffer, array)
    return buffer


def pinned(nbytes):
    address = make(cu.cuMemHostAlloc, nbytes, 1)
    return address, np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def violated(*phrases):
    found = violations()
    assert found
    assert all(phrase in violation for violation in found for phrase in phrases), found


def is_poison(array):
    return (array == 0xFF).all()


@on_stand_ins(codes=[-signal.SIGSEGV])
def test_the_host_cannot_touch_device_memory():
    ctypes.string_at(Buffer(0, 8).address, 8)


@on_stand_ins(codes=[-signal.SIGSEGV])
def test_the_host_cannot_touch_a_posed_address():
    ctypes.string_at(stand_in.pose(DATA.ctypes.data, 8, 0), 8)


@on_stand_ins()
def test_calls_need_the_right_context():
    assert cu.cuInit(0) == 0
    assert cu.cuMemAlloc_v2(byref(c_uint64()), 8) == 201
    violated("cuMemAlloc_v2", "no context")
    stream = enter(0)
    event = record(stream.handle)
    other = enter(1)
    assert cu.cuEventRecord(event, stream.handle) == 400
    violated("stream is of device 0")
    assert cu.cuEventRecord(event, other.handle) == 400
    violated("event is of device 0")
    assert cu.cuCtxPopCurrent_v2(None) == 0
    assert cu.cuEventDestroy_v2(event) == 0
    assert cu.cuEventQuery(event) == 400
    violated("no live event")
    stream.capture(True)
    status = c_int()
    assert (cu.cuStreamIsCapturing(stream.handle, byref(status)), status.value) == (0, 1)
    assert cu.cuEventRecord(make(cu.cuEventCreate, 2), stream.handle) == 900
    violated("capturing")


@on_stand_ins()
def test_memory_is_checked_when_work_is_queued_and_when_it_runs():
    stream = enter()
    source, target, foreign = filled(stream), Buffer(0, 64), Buffer(1, 64)
    assert is_poison(stream.read(target))
    for address, phrase in [
        (source.address + 1, "out of bounds"),
        (foreign.address, "of device 1"),
        (stand_in.pose(DATA.ctypes.data, 64, 1), "of device 1"),
        (DATA.ctypes.data, "not device memory"),
        (Buffer(0, 64).address, "freed"),
    ]:
        assert cu.cuMemcpyDtoDAsync_v2(target.address, address, 64, stream.handle) != 0
        violated(phrase)
    stream.copy(target, source)
    assert cu.cuMemcpyDtoDAsync_v2(target.address, source.address, 64, stream.handle) == 0
    del source
    assert is_poison(stream.read(target))
    violated("cuMemcpyDtoDAsync_v2, when it ran", "freed")


@on_stand_ins()
def test_copies_touch_pinned_memory_late_and_pageable_memory_at_once():
    stream, buffer = enter(), Buffer(0, 64)
    address, host = pinned(64)
    assert is_poison(host)
    assert cu.cuMemcpyHtoDAsync_v2(buffer.address, address, 64, stream.handle) == 0
    host[:] = DATA
    assert (stream.read(buffer) == DATA).all()
    host[:] = 0
    assert cu.cuMemcpyDtoHAsync_v2(address, buffer.address, 64, stream.handle) == 0
    assert not host.any()
    assert cu.cuStreamSynchronize(stream.handle) == 0
    assert (host == DATA).all()
    pageable = np.zeros(64, np.uint8)
    assert cu.cuMemcpyDtoHAsync_v2(pageable.ctypes.data, buffer.address, 64, stream.handle) == 0
    assert (pageable == DATA).all()
    names = ["bytes_up", "bytes_down", "pageable_copies", "pinned_bytes", "device_bytes"]
    assert [counts()[name] for name in names] == [64, 128, 1, 64, 0]
    assert cu.cuMemcpyHtoDAsync_v2(buffer.address, address, 64, stream.handle) == 0
    assert cu.cuMemFreeHost(address) == 0
    assert is_poison(stream.read(buffer))
    violated("when it ran", "freed")


@on_stand_ins()
def test_streams_run_only_what_is_needed():
    first, second, target = enter(), Stream(0), Buffer(0, 64)
    assert cu.cuEventQuery(make(cu.cuEventCreate, 2)) == 0
    source = filled(first)
    event = record(first.handle)
    second.copy(target, source)
    assert is_poison(second.read(target))
    assert cu.cuStreamWaitEvent(second.handle, event, 0) == 0
    # The wait keeps the record that it found.
    first.write(source, DATA + 1)
    assert cu.cuEventRecord(event, first.handle) == 0
    assert (second.read(source) == DATA).all()
    first.hold()
    held = record(first.handle)
    assert completes(event)
    assert not completes(held, 0.05)
    with pytest.raises(TimeoutError):
        first.read(source, timeout=0.01)
    threading.Timer(0.05, first.release).start()
    assert (first.read(source) == DATA + 1).all()


@on_stand_ins()
def test_the_seed_decides_delays_and_the_order_among_streams():
    enter()

    def outcome(seed):
        stand_in.reset(seed)
        buffer, reader = Buffer(0, 1), Stream(0)
        for value in (1, 2):
            writer = Stream(0)
            writer.write(buffer, np.uint8(value))
            assert cu.cuStreamWaitEvent(reader.handle, record(writer.handle), 0) == 0
        assert completes(record(reader.handle))
        return counts()["cuEventQuery"], reader.read(buffer)[0]

    outcomes = [outcome(seed) for seed in range(20)]
    assert outcomes == [outcome(seed) for seed in range(20)]
    assert [set(column) for column in zip(*outcomes, strict=True)] == [{1, 2, 3, 4}, {1, 2}]


@on_stand_ins()
def test_host_memory_can_pose_on_an_eager_stream():
    stream, eager, host = enter(), stand_in.eager_stream(0), np.zeros(64, np.uint8)
    assert cu.cuEventQuery(record(eager)) == 0
    source, address = filled(stream), stand_in.pose(host.ctypes.data, 64, 0)
    stream.hold()
    assert cu.cuMemcpyDtoDAsync_v2(address + 8, source.address, 56, stream.handle) == 0
    threading.Timer(0.05, stream.release).start()
    assert cu.cuStreamWaitEvent(eager, record(stream.handle), 0) == 0
    assert (host[8:] == DATA[:56]).all()


@on_stand_ins()
def test_an_injection_fires_once():
    with pytest.raises(ValueError, match="cuInnit"):
        stand_in.inject("cuInnit", 1)
    stand_in.inject("cuInit", 700, skip=1)
    stand_in.inject("ncclSend", 1)
    assert [cu.cuInit(0) for _ in range(3)] == [0, 700, 0]
    assert (stand_in.pending_injections(), counts()) == (1, {"cuInit": 3})
    stand_in.clear_injections()
    assert stand_in.pending_injections() == 0


@on_stand_ins()
def test_the_real_kernel_runs():
    stream, size = enter(), 20_003
    module = make(cu.cuModuleLoadData, PTX.read_bytes())
    assert cu.cuModuleGetFunction(byref(c_uint64()), module, b"mix_f8") == 500
    violated("no entry mix_f8")

    def launch(name, output, terms):
        nbytes, addresses = terms[0].nbytes, [term.address for term in terms]
        words = struct.pack("4Q3d5Q", 0, 0, 2, 1, 1, 0.25, 0.75, 0, nbytes, output, *addresses)
        plan = filled(stream, np.frombuffer(words, np.uint8))
        arguments = (c_uint64 * 1)(ctypes.addressof(argument := c_uint64(plan.address)))
        function, blocks = make(cu.cuModuleGetFunction, module, name), -(-nbytes // 16384)
        shape = blocks, 1, 1, 256, 1, 1, 0
        assert cu.cuLaunchKernel(function, *shape, stream.handle, arguments, None) == 0
        argument.value = 0
        assert completes(record(stream.handle))

    for name, dtype in [(b"mix_f16", np.float16), (b"mix_f32", np.float32)]:
        stand_in.reset(0)
        values = np.random.default_rng(0).normal(size=(2, size)).astype(dtype)
        terms, output = [filled(stream, row) for row in values], Buffer(0, values[0].nbytes)
        launch(name, output.address, terms)
        wide = values.astype(np.float32)
        expected = (wide[0] * 0.25 + wide[1] * 0.75).astype(dtype)
        assert (stream.read(output).view(dtype) == expected).all()
        assert (
            counts()["kernel_bytes_read"] == 2 * counts()["kernel_bytes_written"] == values.nbytes
        )
    launch(b"mix_f32", output.address + 4, terms)
    violated("cuLaunchKernel, when it ran", "out of bounds")


@on_stand_ins()
def test_torch_finds_no_gpu_and_asks_only_for_the_version():
    import torch

    assert not torch.cuda.is_available()
    torch.ones(2, requires_grad=True).sum().backward()
    assert set(counts()) <= {"cuDriverGetVersion"}


class UniqueId(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 128),)


def new_id():
    unique_id = UniqueId()
    assert nccl.ncclGetUniqueId(byref(unique_id)) == 0
    return unique_id


def config(size=40, magic=0xCAFEBEEF, blocking=0, unset=UNSET):
    return struct.pack("NIIiiiiP", size, magic, 21700, blocking, unset, unset, unset, 0)


class Communicator:
    def __init__(self, stream, rank=0, size=1, unique_id=None):
        if unique_id is None:
            unique_id = new_id()
        handle = c_uint64()
        code = nccl.ncclCommInitRankConfig(byref(handle), size, unique_id, rank, config())
        assert code == IN_PROGRESS
        self.handle, self.stream = handle.value, stream

    def state(self):
        state = c_int()
        assert nccl.ncclCommGetAsyncError(self.handle, byref(state)) == 0
        return state.value

    def leave(self, state=IN_PROGRESS):
        while (new := self.state()) == state:
            time.sleep(0.001)
        return new

    def post(self, sends=(), receives=(), dtype=UINT8):
        assert nccl.ncclGroupStart() == 0
        for call, side in [(nccl.ncclSend, sends), (nccl.ncclRecv, receives)]:
            for peer, buffer in side:
                call(buffer.address, buffer.nbytes, dtype, peer, self.handle, self.stream.handle)
        return nccl.ncclGroupEnd()

    def launch(self, *arguments, **options):
        """Returns an event behind the group."""
        assert self.post(*arguments, **options) in (0, IN_PROGRESS)
        assert self.leave() == 0
        return record(self.stream.handle)

    def abort(self):
        assert nccl.ncclCommAbort(self.handle) == 0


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
        start = time.monotonic()
        assert comm.leave() == 0
        assert time.monotonic() - start > 0.1, "a new edge waits for the peer"
        event = record(comm.stream.handle)
        assert not completes(event, 0.1)
        assert completes(event)
    else:
        time.sleep(0.4)
        comm.stream.hold()
        comm.launch(receives=[(0, buffer)])
        time.sleep(0.4)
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
    assert not completes(event, 0.1 + 0.3 * rank)
    stand_in.go_silent(False)
    assert completes(event)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert not completes(comm.launch([(peer, source)], [(peer, target)]), 0.2)
    assert comm.state() == 0
    comm.abort()
    assert is_poison(comm.stream.read(target))


def main(name, rank, unique_id):
    body = getattr(globals()[name], "body", globals()[name])
    arguments = (int(rank), UniqueId(unique_id.encode()))
    body(*arguments[: len(inspect.signature(body).parameters)])
    left = violations()
    assert not left, left


if __name__ == "__main__":
    main(*sys.argv[1:])
