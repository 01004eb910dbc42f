"""All that we assume of Keras beyond its documentation. Checked against Keras 3.5 and 3.16.

Keras has no hook for changing gradients, so we replace methods on the user's optimizer objects,
never on their classes. Under mixed_float16, `model.compile` puts the optimizer inside a new
`LossScaleOptimizer` (a "scaler" below), and the optimizer gets no reference to that scaler.
"""

import gc
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from keras.optimizers import LossScaleOptimizer

from bluefog.tensorflow._host import Tensor, unconverted


def built_variables(optimizer: Any) -> list[Any]:
    """The variables that `optimizer.apply` updates when it is given only gradients."""
    return list(optimizer._trainable_variables)


def calling_scalers() -> list[Any]:
    """The scalers that have a method on this thread's call stack."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    module = LossScaleOptimizer.__module__
    owners = (it.f_locals.get("self") for it in frames if it.f_globals.get("__name__") == module)
    return [owner for owner in owners if isinstance(owner, LossScaleOptimizer)]


def for_each_scaler(optimizer: Any, visit: Callable[[Any], None]) -> None:
    """Calls `visit` on each present or future scaler around `optimizer`, before its next step.

    A scaler builds its inner optimizer before its first step, so it is then on the call stack.
    One that is built already can only be found among the objects that refer to the optimizer.
    """
    build = optimizer.build

    def build_and_visit(*args: Any, **kwargs: Any) -> Any:
        for scaler in calling_scalers():
            visit(scaler)
        return build(*args, **kwargs)

    optimizer.build = unconverted(build_and_visit)
    if optimizer.built:
        attributes = [each for each in gc.get_referrers(optimizer) if type(each) is dict]
        for owner in gc.get_referrers(optimizer, *attributes):
            if issubclass(type(owner), LossScaleOptimizer):
                visit(owner)


def shares_overflows(scaler: Any) -> bool:
    return "check_finite" in vars(scaler)


def share_overflows(scaler: Any, combine: Callable[[Tensor], Tensor]) -> None:
    """Makes `scaler` skip a step unless `combine(its own gradients are finite)` is true."""
    if not shares_overflows(scaler):
        check_finite = scaler.check_finite
        scaler.check_finite = unconverted(lambda grads: combine(check_finite(grads)))
