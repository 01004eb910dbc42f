"""Callbacks for `model.fit`. They run between the compiled steps, so they work under XLA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from bluefog._default_group import as_group
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.hints import hinting
from bluefog._gossip.needs import Needs, check_needs
from bluefog._gossip.routing import Routing
from bluefog._group import Group
from bluefog._tensors.numpy import NUMPY, Array
from bluefog.tensorflow import _host
from bluefog.tensorflow._drift import CorrectingApply
from bluefog.tensorflow._eager import drains
from bluefog.tensorflow._gradients import averaging_groups, check_backend, parts_of
from bluefog.tensorflow._host import dense, on_host
from bluefog.tensorflow._operations import broadcast_variables
from bluefog.topology import Schedule, base_k

if TYPE_CHECKING:
    import networkx as nx

__all__ = ["GossipCallback", "ReplicaCallback"]


class _Draining(keras.callbacks.Callback):
    """Calls `join` when an epoch's data has run out, so ranks may have any number of batches."""

    def __init__(self, group: Group | None) -> None:
        check_backend()
        super().__init__()
        self._chosen_group = group
        self._is_in_epoch = False

    @property
    def _group(self) -> Group:
        return as_group(self._chosen_group)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_in_epoch = True

    def on_test_begin(self, logs: Any = None) -> None:
        # An epoch's validation comes before its end, and may make calls of its own.
        self._drain()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._drain()

    def _drain(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            drains.wait(is_between_epochs=True)
            self._after_drain()

    def _after_drain(self) -> None:
        """Runs on all ranks that are in `fit`, once they have all finished the epoch."""

    def _optimizers(self) -> list[Any]:
        """A model with a `train_step` of its own may hold several, as a GAN does."""
        held = [self.model.optimizer, *vars(self.model).values()]
        return list({id(it): it for it in held if isinstance(it, keras.Optimizer)}.values())


class GossipCallback(_Draining):
    """After each batch, mixes the model's trainable variables with the neighbours'.

    This is `drift_corrected`, the default of `bluefog.torch.GossipOptimizer`, around any optimizer.
    Ranks may have different numbers of batches, and meet at the end of each epoch.

    Args:
        topology: A `Schedule` or a networkx graph. By default the graph given to `set_topology`,
            or else `base_k(size())`.
        drift_correction: Whether the optimizer gets an estimate of the mean gradient of all ranks.
            Without it this is plain adapt-then-combine.
        broadcast: Whether ranks whose optimizers have taken no step yet start from the lowest
            rank's weights.
        group: The ranks that gossip, from `new_group`. All of the job's still meet after an epoch.

    Raises:
        ValueError: If the topology has another size, or does not bring the ranks together.
        FloatingPointError: After a batch that has put a NaN or an infinity in a variable.
    """

    def __init__(
        self,
        topology: Schedule | nx.Graph | None = None,
        *,
        drift_correction: bool = True,
        broadcast: bool = True,
        group: Group | None = None,
    ) -> None:
        super().__init__(group)
        self._corrects_drift, self._broadcasts = bool(drift_correction), bool(broadcast)
        self._starts_apart = False
        self._corrections: list[CorrectingApply] = []
        #: The ids of the variables that hold infinities by design.
        self._unbounded: set[int] = set()
        #: Copies of the trainable variables, on the host. They are made anew after each batch.
        self._arrays: list[Array] = []
        group = self._group
        with group.preparing():
            routing = Routing(group, topology=topology, default=base_k(group.size))
            needs = Needs.AVERAGES | Needs.CONNECTED
            check_needs("GossipCallback", needs, routing, self._corrects_drift)
        self._gossip = Gossip(group, lambda: self._arrays, name="keras", routing=routing)

    @property
    def round(self) -> int:
        """The place in the schedule. Each epoch begins at the furthest rank's."""
        return self._gossip.round

    @round.setter
    def round(self, round: int) -> None:
        self._gossip.round = round

    def on_train_begin(self, logs: Any = None) -> None:
        digest = self._gossip.routing.digest()
        settings = f"drift_correction is {self._corrects_drift} and broadcast {self._broadcasts}"
        self._group.agree("GossipCallback", [f"the topology has digest {digest}", settings])
        is_new = not any(int(optimizer.iterations) for optimizer in self._optimizers())
        ranks = self._group.gather_by_rank((is_new, self.model.built))
        self._starts_apart = self._broadcasts and all(new for new, _ in ranks.values())
        if all(is_built for _, is_built in ranks.values()):
            self._start_alike()
        variables = self.model.trainable_variables
        self._unbounded = {id(each) for each in variables if np.isinf(dense(each)).any()}
        if self._corrects_drift and self._group.size > 1:
            self._correct_gradients()

    def _start_alike(self) -> None:
        """Broadcast the initial weights, once. An unbuilt model has none until its first batch."""
        if self._starts_apart:
            self._starts_apart = False
            broadcast_variables(self.model.weights, self._group.lowest_rank(), group=self._group)

    def _after_drain(self) -> None:
        # A rank with no batch has missed the broadcast, and must not make it alone later.
        self._starts_apart = False

    def _correct_gradients(self) -> None:
        # An optimizer that averages over only some of these ranks still drifts from the others.
        ranks = set(self._group.ranks)
        parts = [
            part
            for each in self._optimizers()
            if not any(ranks.issubset(group.ranks) for group in averaging_groups(each))
            for part in parts_of(each)
        ]
        for part in parts:
            if not isinstance(part.apply, CorrectingApply):
                part.apply = CorrectingApply(part.apply, part)
                self.model.make_train_function(force=True)
            part.apply.resume()
        self._corrections = [part.apply for part in parts]

    def on_train_end(self, logs: Any = None) -> None:
        for correction in self._corrections:
            correction.pause()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self.round = max(self._group.allgather_object(self.round))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._start_alike()
        variables = self.model.trainable_variables
        values = list(map(dense, variables))
        for variable, array in zip(variables, map(np.asarray, values), strict=True):
            is_bad = np.isnan(array) if id(variable) in self._unbounded else ~np.isfinite(array)
            if is_bad.any():
                raise FloatingPointError(
                    f"GossipCallback on rank {self._group.rank}: its own batch {batch} has put a "
                    f"NaN or an infinity in {variable.path!r}; look at it, or lower the "
                    "learning rate"
                )
        try:
            for variable, value in zip(
                variables, on_host(self._group, self._mixed, values, values), strict=True
            ):
                variable.assign(value)
            for index, correction in enumerate(self._corrections):
                correction.exchange(self._gossip, f"drift{index}.")
        finally:
            self.round += 1

    def _mixed(self, *values: Array) -> list[Array]:
        self._arrays = [NUMPY.empty_like(value, self._group.job) for value in values]
        NUMPY.copy(self._arrays, values)
        with hinting("the ranks' models must have the same trainable variables"):
            self._gossip.mix()
        self._group.update_view()
        return self._arrays


class ReplicaCallback(_Draining):
    """Keeps the weights and the state of a `DistributedOptimizer` the same on all ranks.

    At the start of `fit`, all ranks copy both from the lowest rank that takes part. Ranks may have
    different numbers of batches. After each epoch, all copy both from the rank that had the most,
    including its batch norms' statistics. Each epoch begins with the lowest rank's learning rates.
    Give it the same `group` as the optimizer.

    Raises:
        RuntimeError: After an epoch in which no gradients were averaged, or in which the ranks'
            learning rates came to differ.
    """

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__(group)
        #: This epoch's batches and bluefog calls. The calls break ties, since Keras rounds the
        #: batches up to a multiple of `steps_per_execution`.
        self._progress = 0, 0
        self._earlier_calls = 0

    def on_train_begin(self, logs: Any = None) -> None:
        with self._group.preparing():
            if not self.model.built:
                raise ValueError(
                    "ReplicaCallback needs the model's weights before the first batch; begin the "
                    "model with a keras.Input, or call model.build"
                )
            if self.model.optimizer and not self.model.optimizer.built:
                self.model.optimizer.build(self.model.trainable_variables)
            for group in (it for each in self._optimizers() for it in averaging_groups(each)):
                if group.ranks != self._group.ranks:
                    raise ValueError(
                        f"ReplicaCallback would copy a model among ranks {self._group.ranks}, but "
                        f"the optimizer averages over ranks {group.ranks}; give both the same group"
                    )
        self._copy_from(self._group.lowest_rank())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._progress, self._earlier_calls = (0, 0), _host.calls

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not in on_epoch_begin: callbacks listed after this one may still change the rates then.
        if batch == 0:
            rates = [rate for rate in self._rates() if isinstance(rate, keras.Variable)]
            values = self._group.gather_by_rank([rate.numpy() for rate in rates])
            for rate, value in zip(rates, values[min(values)], strict=True):
                rate.assign(value)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress = batch + 1, _host.calls - self._earlier_calls

    def _after_drain(self) -> None:
        states = self._group.gather_by_rank(
            (self._progress, [float(rate) for rate in self._rates()])
        )
        root = max(states, key=lambda rank: states[rank][0])
        furthest, root_rates = states[root]
        workers = [progress for progress, _ in states.values() if progress[0]]
        if len(workers) > 1 and not any(calls for _, calls in workers):
            raise RuntimeError(
                "no gradients were averaged in this epoch, so ReplicaCallback would discard the "
                "work of all ranks but one; pass the optimizer to DistributedOptimizer before "
                "model.compile, and do both again after loading a model"
            )
        for rank, (progress, rates) in states.items():
            # A rank with fewer batches may only be behind in a schedule.
            if progress == furthest and rates != root_rates:
                raise RuntimeError(
                    f"the replicas' learning rates differ, so they have drifted apart: rank {root} "
                    f"has {root_rates}, but rank {rank} has {rates}; within an epoch, change "
                    "them alike on all ranks"
                )
        self._copy_from(root)

    def _rates(self) -> list[Any]:
        """All learning rates. Each is a variable, or the present value of a schedule."""
        return [part.learning_rate for each in self._optimizers() for part in parts_of(each)]

    def _copy_from(self, root: int) -> None:
        state = [variable for each in self._optimizers() for variable in each.variables]
        broadcast_variables([*self.model.weights, *state], root, group=self._group)
