"""Refuses a step that an inner optimizer takes in a method other than `step`, such as `first_step`.

The wrapper would not hear of such a step, so the ranks would never exchange.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _GradientWatch(TorchFunctionMode):
    """Copies the parameters when a gradient is first read."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters
        self.copies: dict[Tensor, Tensor] | None = None

    def copy(self) -> None:
        self.copies = {p: p.detach().clone() for p in self._parameters}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.copies is None and func == Tensor.grad.__get__:  # type: ignore[union-attr]
            self.copy()
        return func(*args, **(kwargs or {}))


def refusing_steps(name: str, parameters: Sequence[Tensor], call: Callable[[], Any]) -> Any:
    """Call a method. If it changes parameters, and reads gradients or has "step" in its name, put
    them back and raise. Other methods that change them, such as `eval`, only swap weights."""
    watch = _GradientWatch(parameters)
    if "step" in name:
        watch.copy()
    with watch:
        result = call()
    changed = {p: old for p, old in (watch.copies or {}).items() if not torch.equal(p, old)}
    for p, old in changed.items():
        p.detach().copy_(old)
    if changed:
        raise RuntimeError(
            f"{name}() takes a step that no other rank would hear of, since only step() exchanges; "
            "call optimizer.step(closure), or wrap the optimizer that this one steps with, or use "
            "algorithm='gradient_allreduce'"
        )
    return result
