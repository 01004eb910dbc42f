"""Makes the first use of a parameter wait for the mix that is still on its way to it.

Until then the parameter has a class of its own, whose `__torch_function__` sees every operation on
it. So it does not matter which module, hook or loop uses it first, or in what order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from threading import Lock
from typing import Any, SupportsIndex
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Parameter

from bluefog._caller import warn
from bluefog._gossip.buckets import Bucket
from bluefog._gossip.exchanges import Finish
from bluefog._turns import player
from bluefog.torch._tensors.private_api import has_been_compiled, ignoring_subclasses, not_compiled

#: These do not touch a parameter's values, and loops use them before the forward pass.
_HARMLESS = {
    *(
        getattr(Tensor, name).__get__
        for name in ("device", "dtype", "grad", "requires_grad", "shape")
    ),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    Tensor.numel,
    Tensor.size,
}


#: The attribute in which a parameter has its `_Arrival`.
_AWAITED = "_bluefog_arrival"


class _Arrival:
    """One bucket's mix."""

    def __init__(self, parameters: list[Tensor], finish: Finish) -> None:
        self.parameters, self._finish, self._lock = parameters, finish, Lock()
        self.player = player.get()
        _all.add(self)

    def watch(self) -> bool:
        """False if some parameter must keep its class."""
        if any(map(has_been_compiled, self.parameters)):
            warn("under torch.compile, overlap=True cannot hide the mix behind the forward pass")
            return False
        if any(type(p) is not Parameter for p in self.parameters):
            return False
        for p in self.parameters:
            vars(p)[_AWAITED], p.__class__ = self, _Arriving
        return True

    def wait(self) -> None:
        # The rank would pass its turn with the compiler's lock, which the next may need.
        if self.player and torch.compiler.is_compiling():
            raise RuntimeError("a simulation cannot compile a model under overlap=True; omit one")
        with self._lock:
            parameters, self.parameters = self.parameters, []
            try:
                with ignoring_subclasses(), torch.no_grad():
                    if parameters:
                        self._finish()
            finally:
                for p in parameters:
                    if type(p) is _Arriving:
                        p.__class__ = Parameter  # type: ignore[assignment]
                        del vars(p)[_AWAITED]


_all: WeakSet[_Arrival] = WeakSet()


def _arrivals_of(values: Iterable[object]) -> Iterator[_Arrival]:
    for value in values:
        if type(value) is _Arriving and (arrival := vars(value).get(_AWAITED)):
            yield arrival
        elif isinstance(value, list | tuple):
            yield from _arrivals_of(value)


def _wait_for(arrivals: Iterable[_Arrival]) -> None:
    """If one raises, the others still end."""
    with ExitStack() as stack:
        for arrival in dict.fromkeys(arrivals):
            stack.callback(arrival.wait)


class _Arriving(Parameter):
    @classmethod
    @not_compiled
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in _HARMLESS:
            with ignoring_subclasses():
                return function(*args, **kwargs or {})
        _wait_for(_arrivals_of([args, *(kwargs or {}).values()]))
        return function(*args, **kwargs or {})

    # A copy would get this class.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for(_arrivals_of([self]))
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        _wait_for(_arrivals_of([self]))
        return self.__reduce_ex__(protocol)


def expect(mixes: Iterable[tuple[Bucket, Finish]]) -> None:
    """Finish each mix at the first use of one of its parameters."""
    arrivals = [_Arrival(bucket.tensors, finish) for bucket, finish in mixes]
    _wait_for([it for it in arrivals if not it.watch()])


def settle(parameters: Callable[[], Iterable[Tensor]]) -> list[Tensor]:
    """Wait for all that is on its way to these. Returns those for which nothing had waited."""
    if not _all:
        return []
    arrivals = dict.fromkeys(_arrivals_of(parameters()))
    unused = [p for it in arrivals for p in it.parameters]
    _wait_for(arrivals)
    return unused


def warn_of_gradients(unused: Iterable[Tensor]) -> None:
    """Takes the result of `settle`."""
    if any(p.grad is not None and p.grad.to_dense().any() for p in unused):
        warn(
            "under overlap=True, a gradient was computed without waiting for its parameter's mix, "
            "as by torch.func or TorchScript; call optimizer.synchronize() before the forward pass"
        )


def settle_simulated() -> None:
    """Wait for all of this simulated rank's, so that its program can return a model."""
    _wait_for([it for it in _all if it.player is player.get()])
