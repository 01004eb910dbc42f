"""The stand-in driver enforces its rules. Other GPU tests mean nothing unless it does."""

import ctypes
import signal
import struct
import threading
from ctypes import byref, c_int, c_uint64

import numpy as np
import pytest
import stand_in
from raw_calls import (
    DATA,
    PTX,
    completes,
    cu,
    enter,
    filled,
    is_poison,
    make,
    on_stand_ins,
    pinned,
    record,
    violated,
)
from stand_in import Buffer, Stream, counts

pytestmark = pytest.mark.thorough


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
        head = struct.pack("5Q3d", 0, 2, 1, 16384, 0, 1, 0.25, 0.75)
        words = head + struct.pack("6Q", 0, nbytes, output, output, *addresses)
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
def test_libcuda_so_is_a_stub_as_where_a_toolkit_is_installed():
    """So every other test shows that the product does not load that name."""
    assert ctypes.CDLL("libcuda.so").cuInit(0) == 34


@on_stand_ins()
def test_torch_finds_no_gpu_and_asks_only_for_the_version():
    import torch

    assert not torch.cuda.is_available()
    torch.ones(2, requires_grad=True).sum().backward()
    assert set(counts()) <= {"cuDriverGetVersion"}
