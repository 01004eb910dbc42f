"""Averages gradients over all ranks, for a `tf.GradientTape` or a Keras optimizer."""

from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from bluefog._default_group import default_group
from bluefog._gossip.routing import mean, total
from bluefog._tensors.numpy import Array
from bluefog.errors import MismatchError
from bluefog.tensorflow import _keras_internals
from bluefog.tensorflow._arrays import exchange
from bluefog.tensorflow._host import Tensor, dense, on_host, unconverted

__all__ = ["DistributedGradientTape", "DistributedOptimizer"]

Optimizer = TypeVar("Optimizer")

_HINT = "all ranks must average the gradients of the same variables here"


def _held_anywhere(is_held: list[bool], is_eager: bool) -> list[bool]:
    """For each gradient, whether any rank has it (is not None there). All ranks call this."""
    held = np.array(is_held, np.int32)
    # A graph was traced without its missing gradients, so it cannot receive them from other ranks.
    rejected = (1 - held) * (not is_eager)
    holders, rejecters = exchange([held, rejected], total, _HINT, tag="held")
    for index in np.flatnonzero(holders * rejecters):
        raise MismatchError(
            f"the mean of the gradients on rank {default_group().rank}: gradient {index} is None "
            "on some ranks only, which a tf.function cannot make up for; pass "
            "unconnected_gradients='zero' to tape.gradient"
        )
    return [bool(count) for count in holders]


def _mean_gradients(gradients: Sequence[Any], sources: Sequence[Any]) -> list[Tensor | None]:
    """A gradient that is None on all ranks stays None. On only some, it counts as zero there."""
    with default_group().preparing():
        tensors = [None if gradient is None else dense(gradient) for gradient in gradients]
    is_held, is_eager = [tensor is not None for tensor in tensors], tf.executing_eagerly()
    if is_eager:
        for index, is_needed in enumerate(_held_anywhere(is_held, is_eager)):
            if is_needed and tensors[index] is None:
                tensors[index] = tf.zeros_like(sources[index])

    def run(*arrays: Array) -> list[Array]:
        if not is_eager:
            _held_anywhere(is_held, is_eager)
        return exchange(arrays, mean, _HINT)

    held = [tf.stop_gradient(tensor) for tensor in tensors if tensor is not None]
    means = iter(on_host(run, held, held))
    return [None if tensor is None else next(means) for tensor in tensors]


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` gives the mean over all ranks.

    Wrap the tape before or after recording. Other methods, such as `jacobian`, are not averaged.
    """

    def __init__(self, tape: Any) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(tape).__name__}")
        self._tape = tape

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
        with default_group().preparing():
            gradients = self._tape.gradient(target, sources, *args, **kwargs)
        means = _mean_gradients(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(gradients, means)


class _AveragingApply:
    """Replaces `apply` on one optimizer object. All of an optimizer's updates go through that."""

    def __init__(self, optimizer: Any) -> None:
        self._apply, self._optimizer = optimizer.apply, optimizer

    @unconverted
    def __call__(self, grads: Any, trainable_variables: Any = None) -> Any:
        with default_group().preparing():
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
        return self._apply(_mean_gradients(grads, sources), variables)


def _skip_steps_together(scaler: Any) -> None:
    """A `LossScaleOptimizer` skips its inner optimizer when a gradient overflows. If one rank did
    that alone, the others would wait for its gradients, so all ranks skip if any overflows."""

    def on_all_ranks(is_finite: Tensor) -> Tensor:
        own = [1 - tf.cast(is_finite, tf.int32)]
        [count] = on_host(lambda *own: exchange(own, total, _HINT, tag="overflows"), own, own)
        return tf.equal(count, 0)

    _keras_internals.share_overflows(scaler, on_all_ranks)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers inside a `LossScaleOptimizer` or a `MultiOptimizer`, or else `optimizer`."""
    if isinstance(optimizer, LossScaleOptimizer):
        return parts_of(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def averages(optimizer: Any) -> bool:
    """Whether `optimizer`, or an optimizer inside it, is a `DistributedOptimizer`."""
    whole = getattr(optimizer, "inner_optimizer", optimizer)
    return any(isinstance(each.apply, _AveragingApply) for each in (whole, *parts_of(optimizer)))


def check_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(f"Keras runs on {backend}; set KERAS_BACKEND=tensorflow")


def DistributedOptimizer(optimizer: Optimizer) -> Optimizer:
    """Make a Keras 3 optimizer use the mean of all ranks' gradients, and return it.

    The mean comes before clipping and accumulation. Under a loss scale, all ranks skip a step in
    which any rank's gradients overflow. The optimizer keeps its class and state, and is saved as a
    plain one: call this again after loading. Call it before `model.compile`, or before any
    `tf.function` that uses the optimizer is traced.
    """
    check_backend()
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise TypeError(f"expected a Keras 3 optimizer, not {kind.__module__}.{kind.__name__}")
    inner: Any = optimizer
    while isinstance(inner, LossScaleOptimizer):
        _skip_steps_together(inner)
        inner = inner.inner_optimizer
    if not isinstance(inner.apply, _AveragingApply):
        inner.apply = _AveragingApply(inner)
        _keras_internals.for_each_scaler(inner, _skip_steps_together)
    return optimizer
