"""The exceptions of failed operations. Each names the operation and the ranks."""


class MismatchError(ValueError):
    """Ranks disagree about a call: its kind, dtype, shape or edges. The next call works."""


class PeerLostError(RuntimeError):
    """A rank that this call depends on has died, ended, been interrupted or been cut off."""


class DeviceError(RuntimeError):
    """NCCL or the CUDA driver has failed, on this rank or another. The next call starts afresh."""


class StallError(TimeoutError):
    """A wait has lasted for BLUEFOG_TIMEOUT, or ranks wait for one another in different calls."""
