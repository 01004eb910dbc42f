"""Our streams follow the program's, and memory lives until the GPU has done with it."""

import gc
import time
import weakref

import numpy as np
import pytest
import stand_in
from arrays import assert_close, connect, counting, native_device, on_gpu, stream

import bluefog.numpy as bf
from bluefog import _native
from bluefog._default_group import default_group
from operands import raises, ring_weights, samples, wait_by_polling

pytestmark = pytest.mark.stand_ins
ALONE = {"self_weight": 2.0, "src_weights": {}, "dst_weights": []}


def handed_over(array):
    """Starts a mean in place, as an optimizer does, and gives it once the stream waits for it."""
    peer = [(1 - bf.rank(), 1.0)]
    weights = _native.Weights(0.5, [(1 - bf.rank(), 0.5)], peer, [])
    operation = _native.Operation.neighbor_allreduce((array.view(), None), weights, False)
    pending = default_group().job.start(operation, None)
    assert pending.hand_over(native_device(bf.rank()))
    return pending


def there_and_back(array):
    """Rank 0's array, by calls that are staged. No upload can bring its stream on first."""
    bf.set_skip_negotiate_stage(True)
    for sender in range(2):
        peer, sends = 1 - bf.rank(), bf.rank() == sender
        edges = {"src_weights": {} if sends else {peer: 1}, "dst_weights": [peer] * sends}
        array = bf.neighbor_allreduce(array, self_weight=int(sends), **edges)
    return array


#: Calls in each of which one kind of work reads the input first, and what they give.
FIRST_READERS = {
    "group": (lambda x: bf.neighbor_allreduce(x, **ring_weights()), lambda x: x.mean(0)),
    "download": (there_and_back, lambda x: x[0]),
    "copy": (bf.allreduce, lambda x: x.mean(0)),
    "kernel": (lambda x: bf.neighbor_allreduce(x, **ALONE), lambda x: 2 * x[bf.rank()]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", FIRST_READERS)
def test_work_waits_for_the_input_and_is_wrong_without_that_wait(reader):
    (call, expected), x = FIRST_READERS[reader], samples(100)
    connect()
    assert_close(call(on_gpu(x[bf.rank()])), expected(x))
    if bf.rank() == 0 or reader != "download":
        stand_in.leave_out("cuStreamWaitEvent")
    assert np.isnan(call(on_gpu(x[bf.rank()]))).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("waits", [True, False])
def test_the_programs_stream_waits_for_a_result_that_was_handed_over(waits):
    x = samples(100)
    connect()
    # Warm, since memory cannot be allocated behind a group.
    bf.neighbor_allreduce(on_gpu(x[0]), **ring_weights())
    array = on_gpu(x[bf.rank()])
    if bf.rank() == 1:
        stream().hold()
    elif not waits:
        # The group's and the kernel's come first.
        stand_in.leave_out("cuStreamWaitEvent", skip=2)
    # Rank 1's stream is held, so neither rank's GPU can finish, and yet both programs go on.
    pending = handed_over(array)
    assert not pending.poll()
    if bf.rank() == 0 and not waits:
        assert_close(array, x[0])
    bf.barrier()
    stream().release()
    if waits:
        assert_close(array, x.mean(0))
    pending.wait()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("per_edge", [False, True], ids=["nccl", "staged"])
def test_tensors_outlive_a_dropped_handle(per_edge):
    x = samples(300_000)
    connect()
    bf.set_skip_negotiate_stage(per_edge)
    if bf.rank() == 0:
        stream().hold()
        bf.neighbor_allreduce_nonblocking(on_gpu(x[0]), **ring_weights())
        gc.collect()
        bf.barrier()
        stream().release()
    else:
        handle = bf.neighbor_allreduce_nonblocking(on_gpu(x[1]), **ring_weights())
        bf.barrier()
        assert_close(bf.wait(handle), x.mean(0))
    connect()


@pytest.mark.ranks(1)
def test_an_abandoned_call_keeps_its_tensors_until_the_gpu_has_done_and_no_longer():
    array = on_gpu(np.ones(100))
    stream().hold()
    with counting() as counts:
        pending = bf.neighbor_allreduce_nonblocking(array, **ALONE)._pending
        pending.abandon()
        is_freed = weakref.finalize(array.buffer, lambda: None)
        del array, pending
        bf.barrier()
        assert is_freed.alive
        stream().release()
        deadline = time.monotonic() + 20
        while is_freed.alive:
            assert time.monotonic() < deadline
            bf.barrier()
    assert counts["cuLaunchKernel"] == 1


@pytest.mark.ranks(2)
def test_a_call_does_not_wait_for_what_the_program_queues_later():
    x = samples(100)
    connect()
    handle = bf.neighbor_allreduce_nonblocking(on_gpu(x[bf.rank()]), **ring_weights())
    stream().hold()
    later = on_gpu(x[0])
    result = wait_by_polling(handle)
    stream().release()
    assert_close(result, x.mean(0))
    assert_close(later, x[0])


@pytest.mark.ranks(2)
def test_a_call_inside_a_graph_capture_is_refused_on_all_ranks():
    x = samples(5)
    connect()
    array = on_gpu(x[bf.rank()])
    stream().capture(bf.rank() == 0)
    with raises(bf.MismatchError if bf.rank() else ValueError, "a CUDA graph cannot capture"):
        bf.neighbor_allreduce(array)
    stream().capture(False)
    assert_close(bf.neighbor_allreduce(array), x.mean(0))


@pytest.mark.ranks(1)
def test_misaligned_elements_are_refused_before_a_kernel_reads_them():
    array = on_gpu([1.0, 2.0])
    with raises(ValueError, "misaligned"):
        array.view(address=array.buffer.address + 4)
