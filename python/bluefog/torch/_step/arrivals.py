"""Makes the first use of a parameter wait for the mix that is still on its way to it.

Until then the parameter has a class of its own, whose `__torch_function__` sees every operation on
it. So it does not matter which module, hook or loop uses it first, or in what order.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from threading import Lock
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Parameter

from bluefog._gossip.buckets import Bucket
from bluefog._gossip.exchanges import Finish
from bluefog.torch._tensors.private_api import ignoring_subclasses, not_compiled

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


class _Arrival:
    """One bucket's mix."""

    def __init__(self, parameters: list[Tensor], finish: Finish) -> None:
        self._parameters, self._finish, self._lock = parameters, finish, Lock()

    def watch(self) -> bool:
        """False if some parameter has a class of its own already."""
        if any(type(p) is not Parameter for p in self._parameters):
            return False
        for p in self._parameters:
            _awaited[id(p)], p.__class__ = self, _Arriving
        return True

    def wait(self) -> None:
        with self._lock:
            parameters, self._parameters = self._parameters, []
            try:
                with ignoring_subclasses(), torch.no_grad():
                    if parameters:
                        self._finish()
            finally:
                for p in parameters:
                    if type(p) is _Arriving:
                        p.__class__ = Parameter
                        del _awaited[id(p)]


#: By the id of a parameter.
_awaited: dict[int, _Arrival] = {}


def _wait_for(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _wait_for(value)
        elif arrival := _awaited.get(id(value)):
            arrival.wait()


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
        _wait_for([args, *(kwargs or {}).values()])
        return function(*args, **kwargs or {})

    # A copy would get this class.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        _wait_for([self])
        return self.__reduce_ex__(protocol)


def expect(mixes: Iterable[tuple[Bucket, Finish]]) -> None:
    """Finish each mix at the first use of one of its parameters."""
    arrivals = [_Arrival(bucket.tensors, finish) for bucket, finish in mixes]
    for arrival in [it for it in arrivals if not it.watch()]:
        arrival.wait()


def settle(parameters: Callable[[], Iterable[Tensor]]) -> None:
    """Wait for all that is on its way to these. If one mix raises, the others still end."""
    if _awaited:
        with ExitStack() as stack:
            for arrival in dict.fromkeys(filter(None, map(_awaited.get, map(id, parameters())))):
                stack.callback(arrival.wait)
