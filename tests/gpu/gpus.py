"""The GPU of a test's rank: a real one, or the stand-in's, on which CPU tensors pose as CUDA ones.

TEST_GPUS chooses. "real" takes the GPUs as they are, so ranks that share one go through the host.
"apart" makes NCCL take each rank for a host of its own, so that they can share one and use it.
"""

import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import stand_in

import bluefog.numpy as bf
from bluefog import _native

FOLDER = Path(__file__).parent
MODE = os.environ.get("TEST_GPUS", "stand-ins")
assert MODE in ("stand-ins", "real", "apart"), f"TEST_GPUS is {MODE!r}"
ARE_REAL = MODE != "stand-ins"
_may_pose = True


def environment():
    """The variables for a job's processes."""
    paths = [*os.environ.get("PYTHONPATH", "").split(":"), FOLDER, FOLDER.parent / "launcher"]
    variables = {"PYTHONPATH": ":".join(map(str, filter(None, paths))), "NCCL_SOCKET_IFNAME": "lo"}
    if MODE == "apart":
        variables |= {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    return variables if ARE_REAL else variables | stand_in.environment(gpus=8)


def device():
    """Where torch should put this rank's tensors."""
    import torch

    return torch.device(f"cuda:{bf.rank() % torch.cuda.device_count()}" if ARE_REAL else "cpu")


def expects_nccl():
    import torch

    return MODE != "real" or torch.cuda.device_count() >= bf.size()


def delay():
    """Holds up a real GPU's current stream for about a tenth of a second."""
    import torch

    if ARE_REAL:
        torch.cuda._sleep(200_000_000)


def posed_stream(index):
    """The stream on which torch seems to work. Its waits block, since the host runs that work."""
    return stand_in.eager_stream(index)


@cache
def _posed_gpu(index):
    from bluefog.torch._tensors.adapter import has_process_group

    return _native.Device(index, lambda: posed_stream(index), has_process_group)


def not_posing():
    """In the block, CPU tensors are just that."""
    return mock.patch(f"{__name__}._may_pose", False)


@contextmanager
def posing():
    from bluefog.torch._tensors import adapter as _adapter

    index = bf.rank()

    def locate(tensor):
        address = tensor.data_ptr()
        if not _may_pose:
            return address, None
        return address and stand_in.pose(address, tensor.nbytes, index), _posed_gpu(index)

    with (
        mock.patch.object(_adapter, "_locate", locate),
        mock.patch.object(_adapter.TorchAdapter, "plain", None),
    ):
        yield


@contextmanager
def watched(seed):
    """The block must break none of the stand-ins' rules, and meet every error that it injects."""
    stand_in.reset(seed)
    yield
    bf.barrier()
    violations = stand_in.violations()
    assert not violations, violations
    assert stand_in.pending_injections() == 0


@contextmanager
def in_use(seed):
    """In the block, torch tensors on `device()` are CUDA tensors."""
    import torch

    if MODE == "apart":
        os.environ["NCCL_HOSTID"] = f"rank{bf.rank()}"
    if ARE_REAL:
        torch.cuda.set_device(device())
        yield
    else:
        with watched(seed), posing():
            yield
