"""Adds a term, the *slope*, to each gradient while the inner optimizer takes one step.

Afterwards the program finds its own gradients again. Drift correction works this way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from bluefog.torch._step.inner_state import is_from_torch
from bluefog.torch._tensors.private_api import foreach_add, version_of

Closure: TypeAlias = Callable[[], Any]
#: What to add to each parameter's gradient. The tensors are contiguous, and are used up.
Slopes: TypeAlias = dict[Tensor, Tensor]


class Sums(Slopes):
    """Slopes to which the gradients have been added already. They do not go with a closure."""


class _AddedSlopes:
    def __init__(self, inner: Optimizer, find_slopes: Callable[[], Slopes]) -> None:
        self._is_sparse, self._find_slopes = isinstance(inner, SparseAdam), find_slopes
        self._may_clear = not is_from_torch(inner)
        self._slopes: Slopes | None = None
        #: Each parameter, its own gradient, the replacement gradient, and the latter's version.
        self._replaced: list[tuple[Tensor, Tensor | None, Tensor, int]] = []
        #: The inner product of the slopes with the parameters, at the closure's first call.
        self._start: Any = None

    @torch.no_grad()
    def apply(self, is_last: bool) -> None:
        if self._slopes is None:
            self._slopes = self._find_slopes()
        sums = self._slopes if is_last else {x: it.clone() for x, it in self._slopes.items()}
        unsummed = () if isinstance(self._slopes, Sums) else sums.items()
        if pairs := [(y, x.grad) for x, y in unsummed if x.grad is not None]:
            foreach_add(*map(list, zip(*pairs, strict=True)))
        for x, y in sums.items():
            own = x.grad
            dtype = getattr(x, "grad_dtype", None) or (x if own is None else own).dtype
            if not x.is_contiguous():
                # Fused optimizers take the gradient to be laid out as the parameter is.
                y = torch.empty_like(x, dtype=dtype).copy_(y)
            elif y.dtype is not dtype:
                y = y.to(dtype)
            x.grad = y = y.to_sparse(1) if self._is_sparse else y
            self._replaced.append((x, own, y, version_of(y) if self._may_clear else 0))

    def undo(self) -> None:
        """Restore the program's gradients. If the inner step zeroed the replacements, zero them."""
        replaced, self._replaced = self._replaced, []
        for x, own, y, version in replaced:
            if x.grad is y:
                x.grad = own
                if own is not None and self._may_clear and version_of(y) != version and not y.any():
                    own.detach().zero_()

    def evaluate(self, closure: Closure) -> Any:
        """Run the closure, and add the slopes' linear term to the loss, as a line search needs."""
        self.undo()
        loss = closure()
        self.apply(is_last=False)
        slopes = (self._slopes or {}).items()
        height = sum((slope.conj() * x.detach()).sum().real for x, slope in slopes)
        if self._start is None:
            self._start = height
            return loss
        return loss + float(height - self._start) if isinstance(loss, Tensor | float) else loss


@contextmanager
def adding_slopes(
    inner: Optimizer, closure: Closure | None, find_slopes: Callable[[], Slopes]
) -> Iterator[Closure | None]:
    """In the block, the slopes are added to the gradients.

    Gives the closure to use. `find_slopes` is called once, when the gradients are there.
    """
    added = _AddedSlopes(inner, find_slopes)
    try:
        if not closure:
            added.apply(is_last=True)
        yield closure and (lambda: added.evaluate(closure))
    finally:
        added.undo()
