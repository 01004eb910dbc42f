"""All that we assume of JAX and Optax beyond their documentation.

Checked against JAX 0.10.2 and 0.12.2, and Optax 0.2.9. Optax does not tell a transformation what
will be done with its updates, so we look on the call stack for the transformations that call it.
"""

import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import FrameType
from typing import Any

import numpy as np

#: The functions of Optax that return their inner transformation's updates and state as they are.
_TRANSPARENT = {
    ("optax._src.base", "update"),
    ("optax.schedules._inject", "update_fn"),
    ("optax.transforms._masking", "update_fn"),
}


def forget_failed_calls() -> None:
    """After a failure in the background, JAX would fail all of this thread's later callbacks."""
    importlib.import_module("jax._src.dispatch").runtime_tokens.clear()


class OnNumpy:
    """Marks a function for `io_callback` that gets numpy arrays straight from the program.

    JAX would first copy them to new JAX arrays, on its pool of threads. If the process has one
    core, the pool's only thread is running the callback, and would wait for that copy forever.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        _pass_numpy_to_marked_callbacks()

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


@cache
def _pass_numpy_to_marked_callbacks() -> None:
    module: Any = importlib.import_module("jax._src.callback")
    original = module.io_callback_impl

    @wraps(original)
    def io_callback_impl(*arrays: Any, callback: Any, **options: Any) -> Any:
        if isinstance(getattr(callback, "callback_func", None), OnNumpy):
            # An operation that has failed may still read its input, after the callback.
            return callback(*(np.require(array, requirements="O") for array in arrays))
        return original(*arrays, callback=callback, **options)

    module.io_callback_impl = io_callback_impl


def _optax_frames() -> Iterator[tuple[str, FrameType]]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := str(frame.f_globals.get("__name__"))).startswith("optax."):
            yield module, frame


def conditions_of_callers() -> list[Any]:
    """For each `optax.MultiSteps` that is calling, whether it will keep this step's result.

    Raises:
        ValueError: If another transformation is calling that may change or skip the updates.
    """
    conditions = []
    for module, frame in _optax_frames():
        function, names = frame.f_code.co_name, frame.f_locals
        if module == "optax.transforms._combining":
            # `partition` has neither name. `chain` and `named_chain` collect the states so far.
            parts = names.get("update_fns") or names["transforms"]
            if "new_state" in names and len(names["new_state"]) + 1 < len(parts):
                raise ValueError(
                    "bf.gossip must come last in a chain, since its updates hold the mixing of the "
                    "parameters; write bf.gossip(optax.chain(...))"
                )
        elif type(names.get("self")).__name__ == "MultiSteps":
            if function == "_do_update":
                conditions.append(names["state"].mini_step == names["k_steps"] - 1)
        elif (module, function) not in _TRANSPARENT:
            wrapper = getattr(frame.f_code, "co_qualname", module).partition(".<")[0]
            raise ValueError(
                f"bf.gossip cannot run inside Optax's {wrapper}, which may change its updates or "
                "skip it on some ranks; put that inside instead, as in "
                "bf.gossip(optax.apply_if_finite(...))"
            )
    return conditions
