"""A failure of NCCL or the driver is an exception, after which the ranks go on."""

import os
import signal
import threading

import numpy as np
import pytest
import stand_in
from arrays import assert_close, connect, counting, logging, on_gpu, restart, stream
from bfrun_harness import wait_until

import bluefog.numpy as bf
from bluefog._default_group import default_group
from operands import default_matrix, mixed, raises, ring_weights, samples

pytestmark = pytest.mark.stand_ins
NCCL_CAUSES = {
    1: "a CUDA call inside NCCL failed",
    2: "/dev/shm is too small",
    3: "a bug in NCCL",
    4: "a bug in NCCL or in bluefog",
    5: "ranks share a GPU",
    6: "a peer has exited",
    8: "a peer has stalled",
    99: "newer than bluefog knows",
}
#: Each operation, and the functions of NCCL that it calls beside those that all do.
CALLS = {
    "neighbor_allreduce": (bf.neighbor_allreduce, "ncclSend", "ncclRecv"),
    "allreduce": (bf.allreduce, "ncclAllReduce"),
    "allgather": (bf.allgather, "ncclAllGather"),
    "broadcast": (lambda x: bf.broadcast(x, 0), "ncclBroadcast"),
}
COMMON_FUNCTIONS = "ncclGroupStart", "ncclCommGetAsyncError", "async"


def attempt(call):
    """The result, or the error."""
    try:
        return call()
    except bf.DeviceError as error:
        return error


def assert_recovered():
    """All ranks get back to NCCL."""
    x = samples(20_000)
    bf.barrier()
    with counting() as counts:
        assert_close(bf.neighbor_allreduce(on_gpu(x[bf.rank()])), mixed(default_matrix(), x))
        assert_close(bf.allreduce(on_gpu(x[bf.rank()])), x.mean(0))
    assert counts["nccl_bytes_sent"] > counts["bytes_down"] == 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("code", NCCL_CAUSES)
def test_each_code_names_all_that_is_needed_to_find_its_cause(code):
    x = samples(1000)
    connect()
    array = on_gpu(x[bf.rank()])
    if bf.rank() == 1:
        stand_in.inject("ncclGroupEnd", code)
    peers = [rank for rank in range(3) if rank != bf.rank()]
    with raises(
        bf.DeviceError,
        f'neighbor_allreduce "weights" on rank {bf.rank()}: the GPU work of rank 1 failed',
        f"ncclGroupEnd returned {code}",
        "Likely cause: ",
        NCCL_CAUSES[code],
        "a test has injected this error",
        f"peers: ranks {peers}; device: cuda:{bf.rank()}; ",
        f"NCCL 2.28.9 at {os.environ['BLUEFOG_NCCL_LIBRARY']}",
    ):
        bf.neighbor_allreduce_(array, name="weights")
    assert_close(array, x[bf.rank()])
    assert_recovered()


@pytest.mark.ranks(2, thorough=(4,))
@pytest.mark.parametrize(
    ("name", "function"),
    [(name, function) for name in CALLS for function in (*CALLS[name][1:], *COMMON_FUNCTIONS)],
)
def test_any_nccl_call_may_fail(name, function):
    operation = CALLS[name][0]
    array = on_gpu(samples(20_000)[bf.rank()])
    connect()
    expected = np.asarray(operation(array))
    bf.barrier()
    if bf.rank() == 1:
        stand_in.inject(function, 5)
    outcome = attempt(lambda: operation(array))
    if isinstance(outcome, Exception) or bf.rank() == 1:
        assert "the GPU work of rank 1 failed" in str(outcome)
    else:
        assert_close(outcome, expected)
    assert_recovered()


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize(
    ("rank", "function"),
    [(0, "ncclGetUniqueId"), (2, "ncclCommInitRankConfig"), (1, "ncclCommGetAsyncError")],
)
def test_a_failure_to_connect_is_tried_again(rank, function):
    if bf.rank() == rank:
        stand_in.inject(function, 2)
    with raises(bf.DeviceError, f"the GPU work of rank {rank} failed", "returned 2"):
        bf.allreduce(on_gpu([1.0]))
    assert_recovered()


STARTING = {
    "cuInit": (803, "do not match"),
    "cuDeviceGet": (101, "CUDA_VISIBLE_DEVICES"),
    "cuDevicePrimaryCtxRetain": (2, "memory is full"),
    "cuStreamCreate": (999, "see nvidia-smi"),
    "cuModuleLoadData": (223, "CUDA_DISABLE_JIT"),
    "cuModuleGetFunction": (209, "older than Pascal"),
    "cuEventCreate": (700, "an earlier kernel"),
    "cuMemHostAlloc": (2, "memory is full"),
    "cuMemAlloc_v2": (2, "memory is full"),
}


@pytest.mark.ranks(1, fresh=True)
def test_a_driver_that_fails_to_start_is_tried_again():
    for function, (code, cause) in STARTING.items():
        # An allocation is tried again, once idle blocks have been freed.
        for _ in range(1 + ("Alloc" in function)):
            stand_in.inject(function, code)
        with raises(bf.DeviceError, f"{function} returned {code}", cause, "device: cuda:0"):
            bf.neighbor_allreduce(on_gpu([1.0]))
    assert_close(bf.neighbor_allreduce(on_gpu([1.0])), [1.0])


RUNNING = [
    *((function, 0) for function in ("cuCtxPushCurrent_v2", "cuStreamIsCapturing")),
    *((function, 0) for function in ("cuLaunchKernel", "cuEventQuery")),
    *(("cuMemcpyHtoDAsync_v2", 0), ("cuMemcpyDtoHAsync_v2", 0)),
    *(("cuEventRecord", skip) for skip in range(3)),
    *(("cuStreamWaitEvent", skip) for skip in range(2)),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "skip", "staged"),
    [(*call, staged) for call in RUNNING for staged in (0, 1) if staged or "DtoH" not in call[0]],
)
def test_any_driver_call_may_fail(function, skip, staged):
    x = samples(300_000)
    connect()
    bf.set_skip_negotiate_stage(staged)
    if bf.rank() == 0:
        stand_in.inject(function, 719, skip)
    outcome = attempt(lambda: bf.neighbor_allreduce(on_gpu(x[bf.rank()]), **ring_weights()))
    if isinstance(outcome, Exception) or bf.rank() == 0:
        assert f"the GPU work of rank 0 failed: {function} returned 719" in str(outcome)
    else:
        assert_close(outcome, x.mean(0))
    assert_recovered()


@pytest.mark.ranks(2)
def test_a_peer_that_goes_silent_ends_in_a_timeout():
    x = samples(1000)
    connect()
    # For NCCL alone, or the wait itself might time out first.
    default_group().job.set_gpu_settings(None, [], 0.5)
    stand_in.go_silent(bf.rank() == 1)
    array = on_gpu(x[bf.rank()])
    with raises(bf.DeviceError, "NCCL has finished nothing in 500ms", "BLUEFOG_TIMEOUT"):
        bf.neighbor_allreduce_(array)
    assert_close(array, x[bf.rank()])
    stand_in.go_silent(False)
    restart()
    assert_recovered()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("moment", ["before the peer calls", "on the GPU"])
def test_ctrl_c_leaves_no_transfer_behind_to_match_a_later_one(moment):
    connect()
    is_early = moment == "before the peer calls"
    if bf.rank() == 0:
        threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            bf.neighbor_allreduce(on_gpu([100.0]), name="interrupted")
        bf.barrier()
    else:
        if is_early:
            bf.barrier()
        stream().hold()
        array = on_gpu([200.0])
        handle = bf.neighbor_allreduce_nonblocking(array, name="interrupted")
        if not is_early:
            bf.barrier()
        stand_in.go_silent()
        stream().release()
        with raises(bf.PeerLostError, "rank 0 was interrupted"):
            bf.wait(handle)
        stand_in.go_silent(False)
    assert_recovered()


@pytest.mark.ranks(3)
def test_an_idle_rank_aborts_too_and_reconnects_without_making_a_call():
    connect()
    peers = [[1], [0], []][bf.rank()]
    edges = {"self_weight": 0.5, "src_weights": dict.fromkeys(peers, 0.5), "dst_weights": peers}
    with counting() as counts:
        if bf.rank() == 0:
            stand_in.inject("async", 6)
        if peers:
            with raises(bf.DeviceError):
                bf.neighbor_allreduce(on_gpu([1.0]), name="pair", **edges)
        wait_until(lambda: stand_in.counts()["ncclCommAbort"] > counts["ncclCommAbort"])
        bf.barrier()
        if peers:
            assert_close(bf.neighbor_allreduce(on_gpu([1.0]), name="pair", **edges), [1.0])
        bf.barrier()
    assert (counts["ncclCommInitRankConfig"], counts["bytes_down"]) == (1, 0)


@pytest.mark.ranks(2)
def test_nothing_writes_a_tensor_once_its_call_has_been_abandoned():
    connect()
    array = on_gpu(samples(30_000)[bf.rank()])
    stand_in.go_silent(bf.rank() == 1)
    groups = stand_in.counts()["ncclGroupEnd"]
    handle = bf.broadcast_nonblocking_(array, 1)
    if bf.rank() == 0:
        wait_until(lambda: stand_in.counts()["ncclGroupEnd"] > groups)
        handle._pending.abandon()
        array.write(np.full(30_000, 5))
        assert_close(array, np.full(30_000, 5))
    else:
        with raises(bf.PeerLostError):
            bf.wait(handle)
    stand_in.go_silent(False)
    assert_recovered()
    if bf.rank() == 0:
        assert_close(array, np.full(30_000, 5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("call", [bf.allreduce_, lambda x: bf.broadcast_(x, 1)])
def test_a_collective_that_fails_in_place_leaves_its_input(call):
    x = samples(20_000)
    call(on_gpu(x[0]))
    bf.barrier()
    array = on_gpu(x[bf.rank()])
    default_group().job.set_gpu_settings(None, [], 0.5)
    stand_in.go_silent()
    with counting() as counts, raises(bf.DeviceError):
        call(array)
    # The kernel that would have copied the result out was on the stream already.
    assert counts["cuLaunchKernel"] == 1 or bf.rank() == 1
    assert_close(array, x[bf.rank()])
    stand_in.go_silent(False)
    restart()
    assert_recovered()


@pytest.mark.ranks(3)
def test_a_mismatch_in_a_collective_leaves_the_communicator_alone():
    connect()
    with counting() as counts:
        with raises(bf.MismatchError):
            bf.allreduce(on_gpu(np.ones(5 + (bf.rank() == 2))))
        assert_recovered()
    assert counts["ncclCommInitRankConfig"] == counts["ncclCommAbort"] == 0


def fail_once():
    """Both ranks have a kernel on the stream, which only an abort can end."""
    bf.neighbor_allreduce(on_gpu([1.0]))
    bf.barrier()
    default_group().job.set_gpu_settings(None, [], 0.5)
    stand_in.go_silent()
    with raises(bf.DeviceError):
        bf.neighbor_allreduce(on_gpu([1.0]))


@pytest.mark.ranks(2, fresh=True)
def test_the_ranks_go_on_although_an_abort_never_returns():
    stand_in.block_aborts()
    with logging() as lines:
        fail_once()
        stand_in.go_silent(False)
        default_group().job.set_gpu_settings(None, [], 60)
        assert_recovered()
    assert sum("NCCL has yet to free its communicator" in line for line in lines) == 1
    stand_in.block_aborts(None)


@pytest.mark.ranks(2, fresh=True)
def test_calls_fail_rather_than_hang_while_an_abort_leaves_its_kernel_running():
    stand_in.block_aborts("at once")
    fail_once()
    alone = {"self_weight": 1.0, "src_weights": {}, "dst_weights": [], "name": f"own{bf.rank()}"}
    bf.set_skip_negotiate_stage(True)
    with raises(bf.DeviceError, "ncclCommAbort has not stopped NCCL's kernel"):
        bf.neighbor_allreduce(on_gpu([1.0]), **alone)
    stand_in.block_aborts(None)
    wait_until(
        lambda: (
            not isinstance(
                attempt(lambda: bf.neighbor_allreduce(on_gpu([1.0]), **alone)), Exception
            )
        )
    )
