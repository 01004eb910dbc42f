"""Gossip in DDP's place under Accelerate: `from bluefog.accelerate import Accelerator`."""

from bluefog._trainers import require as _require

_require("accelerate", "accelerate")

from bluefog.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
