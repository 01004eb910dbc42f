"""Keeps a run that has diverged from replacing a good checkpoint.

Some tensors are infinite or NaN by design, so a tensor is refused only if it is worse than it was
in that checkpoint. Gradients and `extra` are not looked at.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from bluefog.torch._checkpoint import _folder
from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._part import Part
from bluefog.torch._checkpoint._training import Address, State, spelled
from bluefog.torch._checkpoint._values import Wrapped
from bluefog.torch._step.inner_state import STATISTICS
from bluefog.torch._tensors.contents import FLOATS
from bluefog.torch._tensors.private_api import sparse_values

FINITE, INFINITE, NAN = range(3)


def _worst(value: Any) -> int:
    if isinstance(value, Wrapped):
        return max(map(_worst, value.parts.values()), default=FINITE)
    if not isinstance(value, Tensor) or value.dtype not in FLOATS or value.is_meta:
        return FINITE
    tensor = sparse_values(value.detach()) if value.is_sparse else value.detach()
    # A sum takes one pass and no memory, and is finite only if all its terms are.
    if tensor.sum().isfinite() or tensor.isfinite().all():
        return FINITE
    return NAN if tensor.isnan().any() else INFINITE


def _leaves(value: Any, address: Address) -> Iterator[tuple[Address, Any]]:
    if type(value) in (list, tuple) or isinstance(value, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*address, key))
    else:
        yield address, value


def _may_be_infinite(address: Address, parameters: Collection[Address]) -> bool:
    """True for buffers, which may be masks, except a norm's statistics, which must stay finite."""
    is_buffer = address[0] == "models" and address not in parameters
    return is_buffer and not str(address[-1]).endswith(("running_mean", "running_var"))


def refuse_worse(state: State, parameters: Collection[Address], folder: Path, rank: int) -> None:
    """Raise if `state` has lost finite values that the checkpoint in `folder` has."""
    suspects = {
        address: worst
        for section in ("models", "loose", "optimizers")
        for address, value in _leaves(state[section], (section,))
        if (worst := _worst(value)) > _may_be_infinite(address, parameters)
    }
    if suspects and (address := _first_worse(suspects, folder, rank)):
        raise CheckpointError(
            f"{spelled(address)} holds {'NaN' if suspects[address] == NAN else 'an infinity'}, "
            f"so the better checkpoint in {folder} is kept; load it, or save to another folder"
        )


def _first_worse(suspects: dict[Address, int], folder: Path, rank: int) -> Address | None:
    try:
        if not (manifest := _folder.read_manifest(folder)):
            return None
        parts = manifest.parts(folder)
        old: Part = parts.get(rank) or parts[min(parts)]
        with old.opened() as reader:
            for address, worst in suspects.items():
                # A tensor that the old checkpoint lacks may be infinite, unless it is a moment.
                new = FINITE if address[-1] in STATISTICS else INFINITE
                if worst > (_worst(reader.read(*address)) if reader.has(*address) else new):
                    return address
    except CheckpointError as error:
        # A damaged checkpoint is not worth keeping, but one that cannot be read just now may be.
        if isinstance(error.__cause__, OSError):
            raise
    return None
