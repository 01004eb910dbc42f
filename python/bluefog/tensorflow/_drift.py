"""Drift correction of a Keras optimizer's gradients. `bluefog._gossip.drift` has the exchange.

XLA cannot compile an exchange, so the exchange runs between two batches and corrects the next one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bluefog._gossip.drift import BOOST, Blocks, DriftExchange
from bluefog._gossip.drift_arrays import Layout, tracked
from bluefog._gossip.gossip import Gossip
from bluefog.tensorflow._host import Tensor, dense, unconverted
from bluefog.tensorflow._keras_internals import built_variables


class _Slots(NamedTuple):
    """The state of one variable. Each tensor is flat, and its last element counts gradients."""

    #: The sum of the gradients since the last exchange.
    total: Tensor
    #: The correction, and how many gradients may get it. That limit ends it soon after `fit` does.
    slope: Tensor


class CorrectingApply:
    """Replaces `apply` on one optimizer object, and holds its trackers and corrections."""

    def __init__(self, apply: Callable[..., Any], optimizer: Any) -> None:
        self.inner, self._optimizer = apply, optimizer
        #: By the id of the variable, in the order of first use.
        self._slots: dict[int, _Slots] = {}
        self._exchange: DriftExchange | None = None
        self._blocks = Layout([]).zeros(np.float32)

    @unconverted
    def __call__(self, grads: Any, trainable_variables: Any = None) -> Any:
        grads = list(grads)
        variables = None if trainable_variables is None else list(trainable_variables)
        sources = variables or built_variables(self._optimizer)
        if len(sources) == len(grads):
            grads = list(map(self._corrected, grads, sources))
        return self.inner(grads, variables)

    def _corrected(self, gradient: Any, variable: Any) -> Any:
        if id(variable) not in self._slots:
            with tf.init_scope():
                zeros = tf.zeros(1 + tf.TensorShape(variable.shape).num_elements())
                self._slots[id(variable)] = _Slots(*(tf.Variable(zeros, False) for _ in range(2)))
        # With overwrite_with_gradient, the "gradient" is the variable's new value.
        if gradient is None or getattr(variable, "overwrite_with_gradient", False):
            return gradient
        gradient, (total, slope) = dense(gradient), self._slots[id(variable)]
        flat = tf.cast(tf.reshape(gradient, [-1]), tf.float32)
        count = total.assign_add(tf.concat([flat, [1.0]], 0))[-1]
        addend = slope[:-1] * tf.cast(count <= slope[-1], tf.float32)
        return gradient + tf.reshape(tf.cast(addend, gradient.dtype), variable.shape)

    def exchange(self, gossip: Gossip, name: str) -> None:
        """Take in the gradients since the last call, and prepare the correction of the next."""
        slots = list(self._slots.values())
        totals = [each.total.numpy() for each in slots]
        layout = Layout(len(total) - 1 for total in totals)
        if self._exchange is None:
            self._exchange = DriftExchange(gossip.group, f"{gossip.name}.{name}")
        if more := layout.rows - len(self._blocks.tracker):
            self._blocks = Blocks(*(np.pad(each, [(0, more), (0, 0)]) for each in self._blocks))
        parts = list(zip(*map(layout.parts, self._blocks), strict=True))
        for total, (tracker, correction, _) in zip(totals, parts, strict=True):
            if count := total[-1]:
                tracker[:] = tracked(tracker, correction, total[:-1] / count)
        self._exchange.run(gossip, [self._blocks])
        for index, (total, slope) in enumerate(slots):
            (_, correction, change), count = parts[index], max(totals[index][-1], 1)
            slope.assign(np.append(correction + BOOST / count * change, count))
            total.assign(tf.zeros_like(total))

    def pause(self) -> None:
        """Leave the gradients alone until the next exchange."""
        for _, slope in self._slots.values():
            slope[-1].assign(0)

    def resume(self) -> None:
        """Forget the gradients of whatever training has come in between."""
        for total, _ in self._slots.values():
            total.assign(tf.zeros_like(total))
