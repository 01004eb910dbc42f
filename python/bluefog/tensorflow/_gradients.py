"""Averages gradients over all ranks, for a `tf.GradientTape` or a Keras optimizer."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from bluefog._default_group import as_group
from bluefog._gossip.routing import mean, total
from bluefog._group import Group
from bluefog._tensors.numpy import Array
from bluefog.errors import MismatchError
from bluefog.tensorflow import _keras_internals
from bluefog.tensorflow._arrays import exchange
from bluefog.tensorflow._drift import CorrectingApply
from bluefog.tensorflow._host import Tensor, dense, on_host, unconverted

__all__ = ["DistributedGradientTape", "DistributedOptimizer"]

Optimizer = TypeVar("Optimizer")

_HINT = "all ranks must average the gradients of the same variables here"


def _held_anywhere(group: Group, is_held: list[bool], is_eager: bool) -> list[bool]:
    """For each gradient, whether any rank has it (is not None there). All ranks call this."""
    held = np.array(is_held, np.int32)
    # A graph was traced without its missing gradients, so it cannot receive them from other ranks.
    rejected = (1 - held) * (not is_eager)
    holders, rejecters = exchange(group, [held, rejected], total, _HINT, tag="held")
    for index in np.flatnonzero(holders * rejecters):
        raise MismatchError(
            f"the mean of the gradients on rank {group.rank}: gradient {index} is None "
            "on some ranks only, which a tf.function cannot make up for; pass "
            "unconnected_gradients='zero' to tape.gradient"
        )
    return [bool(count) for count in holders]


def _mean_gradients(
    group: Group, gradients: Sequence[Any], sources: Sequence[Any]
) -> list[Tensor | None]:
    """A gradient that is None on all ranks stays None. On only some, it counts as zero there."""
    with group.preparing():
        tensors = [None if gradient is None else dense(gradient) for gradient in gradients]
    is_held, is_eager = [tensor is not None for tensor in tensors], tf.executing_eagerly()
    if is_eager:
        for index, is_needed in enumerate(_held_anywhere(group, is_held, is_eager)):
            if is_needed and tensors[index] is None:
                tensors[index] = tf.zeros_like(sources[index])

    def run(*arrays: Array) -> list[Array]:
        if not is_eager:
            _held_anywhere(group, is_held, is_eager)
        return exchange(group, arrays, mean, _HINT)

    held = [tf.stop_gradient(tensor) for tensor in tensors if tensor is not None]
    means = iter(on_host(group, run, held, held))
    return [None if tensor is None else next(means) for tensor in tensors]


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` gives the mean over all ranks.

    Wrap the tape before or after recording. Other methods, such as `jacobian`, are not averaged.
    With `group`, the mean is over its ranks.
    """

    def __init__(self, tape: Any, *, group: Group | None = None) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(tape).__name__}")
        self._tape, self._group = tape, group

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        if name == "_tape":
            raise AttributeError(name)
        return getattr(self._tape, name)

    @unconverted
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        """The mean of all ranks' `tape.gradient`. It is dense, and cannot be differentiated."""
        group = as_group(self._group)
        with group.preparing():
            gradients = self._tape.gradient(target, sources, *args, **kwargs)
        means = _mean_gradients(group, tf.nest.flatten(gradients), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(gradients, means)


class _AveragingApply:
    """Replaces `apply` on one optimizer object. All of an optimizer's updates go through that."""

    def __init__(self, optimizer: Any, group: Group | None) -> None:
        self._apply, self._optimizer, self.group = optimizer.apply, optimizer, group

    @unconverted
    def __call__(self, grads: Any, trainable_variables: Any = None) -> Any:
        group = as_group(self.group)
        with group.preparing():
            # `for_each_scaler` misses a new scaler around a MultiOptimizer that is built already.
            if not all(map(_keras_internals.shares_overflows, _keras_internals.calling_scalers())):
                raise ValueError(
                    "under a loss scale, pass the MultiOptimizer itself to DistributedOptimizer; a "
                    "rank whose gradients overflow would skip its parts, and fall out of step"
                )
            grads = list(grads)
            variables = None if trainable_variables is None else list(trainable_variables)
            sources = variables or _keras_internals.built_variables(self._optimizer)
            if len(sources) != len(grads):
                raise ValueError(f"there are {len(grads)} gradients for {len(sources)} variables")
        return self._apply(_mean_gradients(group, grads, sources), variables)


def _averaging_of(optimizer: Any) -> _AveragingApply | None:
    apply = optimizer.apply
    while isinstance(apply, CorrectingApply):
        apply = apply.inner
    return apply if isinstance(apply, _AveragingApply) else None


def _skip_steps_together(scaler: Any, chosen: Group | None) -> None:
    """A `LossScaleOptimizer` skips its inner optimizer when a gradient overflows. If one rank did
    that alone, the others would wait for its gradients, so all ranks skip if any overflows."""

    def on_all_ranks(is_finite: Tensor) -> Tensor:
        group, own = as_group(chosen), [1 - tf.cast(is_finite, tf.int32)]
        [count] = on_host(
            group, lambda *own: exchange(group, own, total, _HINT, tag="overflows"), own, own
        )
        return tf.equal(count, 0)

    _keras_internals.share_overflows(scaler, on_all_ranks)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers inside a `LossScaleOptimizer` or a `MultiOptimizer`, or else `optimizer`."""
    if isinstance(optimizer, LossScaleOptimizer):
        return parts_of(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def averaging_groups(optimizer: Any) -> list[Group]:
    """The group of each `DistributedOptimizer` among `optimizer` and the optimizers inside it."""
    whole = getattr(optimizer, "inner_optimizer", optimizer)
    return [as_group(it.group) for it in map(_averaging_of, (whole, *parts_of(optimizer))) if it]


def check_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(f"Keras runs on {backend}; set KERAS_BACKEND=tensorflow")


def DistributedOptimizer(optimizer: Optimizer, *, group: Group | None = None) -> Optimizer:
    """Make a Keras 3 optimizer use the mean of all ranks' gradients, and return it.

    The mean comes before clipping and accumulation. Under a loss scale, all ranks skip a step in
    which any rank's gradients overflow. The optimizer keeps its class and state, and is saved as a
    plain one: call this again after loading. Call it before `model.compile`, or before any
    `tf.function` that uses the optimizer is traced. With `group`, the mean is over its ranks.
    """
    check_backend()
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise TypeError(f"expected a Keras 3 optimizer, not {kind.__module__}.{kind.__name__}")
    inner: Any = optimizer
    while isinstance(inner, LossScaleOptimizer):
        _skip_steps_together(inner, group)
        inner = inner.inner_optimizer
    if not (averaging := _averaging_of(inner)):
        inner.apply = _AveragingApply(inner, group)
        _keras_internals.for_each_scaler(inner, partial(_skip_steps_together, chosen=group))
    elif averaging.group is not group:
        raise ValueError("this optimizer averages over another group already; make a new one")
    return optimizer
