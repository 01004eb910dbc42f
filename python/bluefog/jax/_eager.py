"""The calls that take no array, but that must come after those which JAX has yet to run."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from bluefog import _api
from bluefog.jax._host import is_tracing, wait_for_dispatched

__all__ = [
    "allgather_object",
    "barrier",
    "broadcast_object",
    "bytes_sent",
    "join",
    "set_machine_topology",
    "set_skip_negotiate_stage",
    "set_topology",
    "shutdown",
    "stats",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def _in_order(function: Function) -> Function:
    @wraps(function)
    def ordered(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            raise RuntimeError(
                f"call {function.__name__} outside jax.jit: there it would run at each trace, "
                "rather than at each call"
            )
        wait_for_dispatched()
        return function(*args, **kwargs)

    return cast(Function, ordered)


allgather_object = _in_order(_api.allgather_object)
barrier = _in_order(_api.barrier)
broadcast_object = _in_order(_api.broadcast_object)
bytes_sent = _in_order(_api.bytes_sent)
join = _in_order(_api.join)
set_machine_topology = _in_order(_api.set_machine_topology)
set_skip_negotiate_stage = _in_order(_api.set_skip_negotiate_stage)
set_topology = _in_order(_api.set_topology)
shutdown = _in_order(_api.shutdown)
stats = _in_order(_api.stats)
