"""Our NCCL work never runs beside that of torch.distributed, and Ctrl-C reaches a backward pass."""

import os
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import arrays
import gpus
import pytest
import stand_in
import torch
import torch.distributed as dist
from arrays import assert_close, connect, counting, on_gpu, stream
from bfrun_harness import wait_until
from raw_calls import Communicator, UniqueId, completes, enter, filled, new_id, record

import bluefog.torch as bf
from operands import CUDA, raises, ring_weights, samples, wait_by_polling

NOT_SUPPORTED = 801
#: In a job where tensors have posed, a wait of the whole GPU would block the host.
on_fresh_ranks = pytest.mark.ranks(2, fresh=True)


@contextmanager
def beside_another_communicator(on_side_stream, is_known=True):
    """Gives a function that makes a call on it, as torch would. The stand-in refuses a launch that
    does not follow all earlier ones of other communicators."""
    connect()
    side, peer = enter(bf.rank()), 1 - bf.rank()
    name = bf.broadcast_object(new_id().name)
    theirs = Communicator(side if on_side_stream else stream(), bf.rank(), 2, UniqueId(name))
    assert theirs.leave() == 0
    buffers, events = [filled(theirs.stream) for _ in range(2)], []

    def call():
        code = theirs.post([(peer, buffers[0])], [(peer, buffers[1])])
        assert code == 5 or theirs.leave() == 0
        events.append(record(theirs.stream.handle) if code != 5 else None)

    call()
    assert completes(events[0])
    # Warm, since memory cannot be allocated behind a group.
    for staged in (True, False):
        bf.set_skip_negotiate_stage(staged)
        bf.neighbor_allreduce_(on_gpu(samples(1000)[0]), **ring_weights())
    bf.allgather(on_gpu(samples(1000)[0]))
    bf.barrier()
    if is_known:
        arrays.has_other_nccl.set()
    try:
        yield call, theirs.stream
    finally:
        arrays.has_other_nccl.clear()
    assert all(completes(event) for event in events if event)
    bf.barrier()
    theirs.abort()


CALLS = {
    "gossip": lambda x: bf.neighbor_allreduce_nonblocking_(x, **ring_weights()),
    "collective": bf.allreduce_nonblocking_,
}


@pytest.mark.stand_ins
@on_fresh_ranks
@pytest.mark.parametrize("on_side_stream", [False, True], ids=["current", "side"])
@pytest.mark.parametrize("name", CALLS)
def test_calls_of_both_run_in_the_programs_order(name, on_side_stream):
    x = samples(1000)
    with beside_another_communicator(on_side_stream) as (call_theirs, their_stream):
        their_stream.hold()
        handles = []
        with counting() as counts:
            for _ in range(3):
                call_theirs()
                handles.append(CALLS[name](on_gpu(x[bf.rank()])))
            call_theirs()
        assert counts["ncclGroupEnd"] == 7
        assert not any(map(bf.poll, handles))
        their_stream.release()
        for handle in handles:
            assert_close(bf.wait(handle), x.mean(0))


@pytest.mark.stand_ins
@on_fresh_ranks
def test_without_that_order_the_two_would_run_together():
    with beside_another_communicator(True, is_known=False) as (call_theirs, _):
        stream().hold()
        before = stand_in.counts()["ncclGroupEnd"]
        handle = CALLS["gossip"](on_gpu([1.0]))
        wait_until(lambda: stand_in.counts()["ncclGroupEnd"] > before)
        call_theirs()
        assert ["another communicator" in it for it in stand_in.violations()] == [True]
        stream().release()
        bf.wait(handle)


@pytest.mark.stand_ins
@on_fresh_ranks
def test_an_older_driver_orders_the_current_stream():
    x = samples(1000)
    with beside_another_communicator(False) as (call_theirs, _):
        stream().hold()
        call_theirs()
        for function in ("cuCtxRecordEvent", "cuCtxWaitEvent"):
            stand_in.inject(function, NOT_SUPPORTED)
        handle = CALLS["gossip"](on_gpu(x[bf.rank()]))
        call_theirs()
        stream().release()
        assert_close(bf.wait(handle), x.mean(0))


@pytest.mark.stand_ins
@on_fresh_ranks
@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_the_peer_makes_only_after_one_of_theirs_goes_through_the_host(name):
    x = samples(1000)
    with beside_another_communicator(True) as (call_theirs, _), counting() as counts:
        if bf.rank() == 0:
            handle = CALLS[name](on_gpu(x[0]))
        call_theirs()
        # Rank 1 gets past this only once rank 0's call has returned.
        bf.allreduce(torch.zeros(1), name="meeting")
        if bf.rank() == 1:
            handle = CALLS[name](on_gpu(x[1]))
        assert_close(wait_by_polling(handle), x.mean(0))
    assert counts["bytes_down"] == 8000


@contextmanager
def process_group(folder):
    backend = "nccl" if gpus.ARE_REAL and gpus.expects_nccl() else "gloo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(backend, f"file://{folder}/store", rank=bf.rank(), world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.ranks(2, env={"BLUEFOG_FUSION_THRESHOLD": 1200}, fresh=True)
@pytest.mark.parametrize(
    "algorithm", ["drift_corrected", "adapt_with_combine", "gradient_allreduce"]
)
def test_training_beside_torch_distributed(algorithm, tmp_path):
    def train(between):
        torch.manual_seed(bf.rank())
        model = torch.nn.Sequential(*(torch.nn.Linear(11, 11) for _ in range(4))).to(gpus.device())
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm)
        for _ in range(6):
            between()
            loss = model(torch.rand(11).to(gpus.device())).square().sum()
            between()
            optimizer.zero_grad()
            loss.backward()
            between()
            optimizer.step()
        optimizer.synchronize()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    expected, started = train(lambda: None), []

    def start_both():
        ones = torch.ones(1 << 16, device=gpus.device())
        ours = bf.allreduce_nonblocking(CUDA.tensor([bf.rank()]))
        started.append((ours, dist.all_reduce(ones, async_op=True), ones))

    with process_group(tmp_path):
        torch.testing.assert_close(train(start_both), expected)
        for ours, theirs, ones in started:
            theirs.wait()
            assert (bf.wait(ours).item(), ones[-1].item()) == (0.5, 2)
    assert gpus.ARE_REAL or stand_in.counts()["cuCtxWaitEvent"] > 0


@pytest.mark.cuda
@pytest.mark.ranks(2, fresh=True)
def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_peer():
    model = torch.nn.Linear(2, 1).to(gpus.device())
    inner = torch.optim.SGD(model.parameters(), 0.1)
    _optimizer = bf.GossipOptimizer(inner, model, algorithm="gradient_allreduce")
    # Or torch would run the pass of a real GPU on a thread that sees no signal.
    assert not torch.autograd.is_multithreading_enabled()
    if bf.rank() == 0:
        loss = model(torch.ones(2, device=gpus.device())).sum()
        threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            loss.backward()
    bf.barrier()
