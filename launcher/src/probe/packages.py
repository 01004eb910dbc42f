"""Prints versions for `bfrun doctor`, without importing torch or loading MPI."""

import ctypes
import json
import platform
from importlib import metadata


def installed(*names):
    found = (entry for name in names for entry in metadata.distributions(name=name))
    return next((entry.version for entry in found), None)


def system_nccl():
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    except OSError:
        return None
    major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"


versions = {
    "python": platform.python_version(),
    "bluefog": installed("bluefog-rs"),
    "torch": installed("torch"),
    "nccl": installed(*(f"nvidia-nccl-cu{cuda}" for cuda in range(20, 10, -1))) or system_nccl(),
}
print(json.dumps(versions))
