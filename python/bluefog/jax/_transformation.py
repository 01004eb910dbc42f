"""`gossip`, the Optax transformation. Its arithmetic runs in JAX, and `_runs` has its exchanges."""

from __future__ import annotations

from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bluefog._default_group import as_group
from bluefog._gossip.drift import BOOST
from bluefog._gossip.drift_arrays import tracked
from bluefog._gossip.needs import Needs, check_needs
from bluefog._gossip.routing import Routing
from bluefog._group import Group
from bluefog._tensors.numpy import Array
from bluefog.jax import _internals
from bluefog.jax._host import check_context, on_host
from bluefog.jax._parameters import Trained, is_float
from bluefog.jax._runs import Position, Settings, runs_of
from bluefog.topology import Schedule, base_k

if TYPE_CHECKING:
    import networkx as nx

__all__ = ["GossipState", "gossip"]


class GossipState(NamedTuple):
    """The state of `gossip`: a pytree of arrays, which differs from rank to rank."""

    #: That of the wrapped optimizer.
    inner_state: Any
    #: Drift correction's trackers: a pytree like the parameters, in at least float32.
    tracker: Any
    #: Its corrections, likewise.
    correction: Any
    #: Four integers. `position.round` is the place in the schedule.
    position: Position


def gossip(
    optax_optimizer: Any,
    topology: Schedule | nx.Graph | None = None,
    *,
    drift_correction: bool = True,
    check_start: bool = True,
    group: Group | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an Optax optimizer, so that each step also mixes the parameters with the neighbours'.

    This is `drift_corrected`, the default of `bluefog.torch.GossipOptimizer`. Its `update` needs
    `params`, and its updates must be applied as they are: they hold the mixing.

    Args:
        optax_optimizer: Any transformation, such as `optax.adam(1e-3)` or a chain.
        topology: A `Schedule` or a networkx graph. By default the graph given to `set_topology`,
            or else `base_k(size())`.
        drift_correction: Whether the optimizer gets an estimate of the mean gradient of all ranks.
            Without it this is plain adapt-then-combine.
        check_start: Whether the first step refuses parameters that differ between the ranks.
        group: The ranks that gossip, from `new_group`. By default all.

    Raises:
        ValueError: If the topology has another size, or does not bring the ranks together.
        MismatchError: In the first step, if the ranks differ in their settings or parameters.
        FloatingPointError: In a step that has put a NaN or an infinity in a parameter.
    """
    if not all(callable(getattr(optax_optimizer, it, None)) for it in ("init", "update")):
        raise TypeError(
            "expected an Optax transformation such as optax.adam(1e-3), not "
            f"{type(optax_optimizer).__name__}"
        )
    if isinstance(optax_optimizer, optax.MultiSteps):
        # Its `update` takes extra arguments, but Optax tells that by the class.
        optax_optimizer = optax.GradientTransformationExtraArgs(
            optax_optimizer.init, optax_optimizer.update
        )
    own = as_group(group)
    routing = Routing(own, topology=topology, default=base_k(own.size))
    check_needs("bf.gossip", Needs.AVERAGES | Needs.CONNECTED, routing, drift_correction)
    settings = Settings(routing, bool(drift_correction), bool(check_start))
    it = _Transformation(optax.with_extra_args_support(optax_optimizer), own, settings)
    return optax.GradientTransformationExtraArgs(it.init, it.update)


def _zeros(leaf: Any) -> jax.Array | None:
    if not is_float(leaf):
        return None
    dtype = jnp.result_type(leaf)
    return jnp.zeros_like(leaf, dtype if dtype.itemsize >= 4 else jnp.float32)


def _is_spoilt(old: jax.Array, new: jax.Array) -> jax.Array:
    """A parameter may hold infinities by design, as a mask does."""
    return jnp.any(jnp.isnan(new) | (jnp.isinf(new) & jnp.isfinite(old)))


def _update_to(new: Any, old: Any, inner_update: Any) -> jax.Array:
    """In the precision of the inner optimizer's update. An infinity that stays gives no NaN."""
    return jnp.where(new == old, 0, jnp.asarray(new, jnp.result_type(old, inner_update)) - old)


class _Transformation:
    def __init__(self, inner: Any, group: Group, settings: Settings) -> None:
        self._inner, self._group, self._settings = inner, group, settings
        self._runs = runs_of(group)

    def init(self, params: Any) -> GossipState:
        # Each array is a new one, since a program that donates its state cannot give one twice.
        tracker, correction = (
            jax.tree.map(_zeros, params) if self._settings.corrects_drift else None
            for _ in range(2)
        )
        position = Position(*(jnp.zeros((), jnp.int32) for _ in Position._fields))
        return GossipState(self._inner.init(params), tracker, correction, position)

    def update(
        self, updates: Any, state: GossipState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, GossipState]:
        if params is None:
            raise ValueError(
                "bf.gossip mixes the parameters, and so needs them; "
                "call optimizer.update(grads, state, params)"
            )
        if "value_fn" in extra_args and self._settings.corrects_drift:
            raise ValueError(
                "a line search would test the corrected gradient on this rank's own loss; use "
                "bf.allreduce on the loss and the gradients, or pass drift_correction=False"
            )
        check_context((updates, params))
        trained = Trained(updates, params)
        step = partial(self._step, trained, updates, state, params, extra_args)
        if not (conditions := _internals.conditions_of_callers()):
            return step()

        def idle() -> tuple[Any, GossipState]:
            # `MultiSteps` drops both. The inner optimizer gives them the types of a real step's.
            shaped, inner_state = self._inner.update(
                updates, state.inner_state, params, **extra_args
            )
            old = trained.of(params, "parameters")
            zeros = list(map(_update_to, old, old, trained.of(shaped, "updates")))
            return trained.replaced(shaped, zeros), state._replace(inner_state=inner_state)

        result: tuple[Any, GossipState] = jax.lax.cond(
            reduce(jnp.logical_and, conditions), step, idle
        )
        return result

    def _step(
        self, trained: Trained, grads: Any, state: GossipState, params: Any, extra_args: Any
    ) -> tuple[Any, GossipState]:
        paths, old = trained.paths, list(map(jnp.asarray, trained.of(params, "parameters")))
        if self._settings.corrects_drift:
            grads, state = self._corrected(trained, grads, state, old)
        else:
            state = state._replace(position=self._begin(state.position, paths, old, [])[0])
        updates, inner_state = self._inner.update(grads, state.inner_state, params, **extra_args)
        steps = trained.of(updates, "updates")
        adapted = optax.apply_updates(old, steps)
        spoilt = jnp.array(list(map(_is_spoilt, old, adapted)), bool)
        at = state.position
        mixed = on_host(partial(self._mix, paths), [at, adapted, spoilt], old)
        steps = list(map(_update_to, mixed, old, steps))
        state = state._replace(inner_state=inner_state, position=at._replace(round=at.round + 1))
        return trained.replaced(updates, steps), state

    def _corrected(
        self, trained: Trained, grads: Any, state: GossipState, old: list[jax.Array]
    ) -> tuple[Any, GossipState]:
        """Steps 1 to 3 of docs/drift.md."""
        gradients = trained.of(grads, "gradients")
        trackers = trained.of(state.tracker, "a state from optimizer.init")
        corrections = trained.of(state.correction, "a state from optimizer.init")
        # One bad gradient, which the inner optimizer may skip, must not stay in the tracker.
        trackers = [
            jnp.nan_to_num(tracked(t, c, jnp.asarray(g, t.dtype)), nan=0, posinf=0, neginf=0)
            for t, c, g in zip(trackers, corrections, gradients, strict=True)
        ]
        at, changes, is_added = self._begin(state.position, trained.paths, old, trackers)
        # A new epoch also zeroes the corrections of parameters that are frozen for now.
        is_kept = at.epoch == state.position.epoch
        kept = jax.tree.map(lambda c: jnp.where(is_kept, c, 0), state.correction)
        corrections = [
            jnp.where(is_added, c + d, c)
            for c, d in zip(trained.of(kept, "a state"), changes, strict=True)
        ]
        gradients = [
            (jnp.asarray(g, c.dtype) + (c + BOOST * d)).astype(jnp.result_type(g))
            for g, c, d in zip(gradients, corrections, changes, strict=True)
        ]
        return trained.replaced(grads, gradients), GossipState(
            state.inner_state,
            trained.replaced(state.tracker, list(map(jnp.add, trackers, changes))),
            trained.replaced(kept, corrections),
            at,
        )

    def _begin(self, at: Position, paths: list[str], params: Any, trackers: list[Any]) -> Any:
        """The position for this step, the trackers' changes, and whether corrections get those."""

        def run(given: Position, arrays: list[Array], trackers: list[Array]) -> Any:
            group, named = as_group(self._group), dict(zip(paths, arrays, strict=True))
            at = self._runs.resume(group, self._settings, Position(*map(int, given)), named)
            changes: list[Array] = []
            is_added = False
            if self._settings.corrects_drift:
                changes, epoch, is_added = self._runs[at.run].exchange_trackers(trackers)
                at = at._replace(epoch=epoch)
            return Position(*map(np.int32, at)), changes, np.bool_(is_added)

        at = Position(*(jnp.asarray(it, jnp.int32) for it in at))
        return on_host(run, [at, params, trackers], (at, trackers, np.False_))

    def _mix(
        self, paths: list[str], at: Position, adapted: list[Array], spoilt: Array
    ) -> list[Array]:
        if bad := [path for path, is_bad in zip(paths, spoilt, strict=True) if is_bad]:
            raise FloatingPointError(
                f"bf.gossip on rank {self._group.rank}: its own step has put a NaN or an infinity "
                f"in params{bad[0]}; look at that rank's last batch and its loss, lower the "
                "learning rate, or skip such steps with bf.gossip(optax.apply_if_finite(...))"
            )
        return self._runs[int(at.run)].mix(adapted)
