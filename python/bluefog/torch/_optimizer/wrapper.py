"""`GossipOptimizer`, which looks to the program like the optimizer that it wraps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import torch
from torch.optim import Optimizer

from bluefog._caller import warn
from bluefog._default_group import as_group, default_group
from bluefog._gossip.routing import Routing
from bluefog._gossip.routing_options import RoutingOptions
from bluefog._group import Group
from bluefog.torch._optimizer.activities import Activities
from bluefog.torch._optimizer.choices import Choices
from bluefog.torch._optimizer.distributed_checkpoint import guard_models, guarded_optimizer_state
from bluefog.torch._optimizer.guards import refuse_leftovers_of_ddp
from bluefog.torch._optimizer.own_methods import refusing_steps
from bluefog.torch._optimizer.peers import holders_of_shards, note_group
from bluefog.torch._optimizer.registry import register
from bluefog.torch._optimizer.resync import OptimizerResync
from bluefog.torch._optimizer.stepper import SETUP, Stepper
from bluefog.torch._step.inner import InnerOptimizer, StepFunction
from bluefog.torch._step.parameter_set import Models, ParameterSet, Part, as_models, as_optimizer
from bluefog.torch._tensors.private_api import has_foreign_step, not_compiled
from bluefog.torch.algorithms import Algorithm
from bluefog.torch.compression import Compression

if TYPE_CHECKING:
    import networkx as nx

    from bluefog.topology import Schedule


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


def _member(theirs: Any, name: str) -> Any:
    """A method or property that forwards to the member `name` of the inner optimizer."""
    method = inspect.getattr_static(theirs, name)
    if hasattr(Optimizer, name) or not inspect.isfunction(method):
        return _forwarded(name)

    @wraps(method)
    def call(self: GossipOptimizer, *args: Any, **kwargs: Any) -> Any:
        return self._call_inner(name, *args, **kwargs)

    return call


@cache
def _wrapper_class(ours: Any, theirs: Any) -> type[GossipOptimizer]:
    """A subclass of both, in which whatever we do not define acts on the inner optimizer."""
    defined = {
        name for base in ours.__mro__ if not issubclass(Optimizer, base) for name in vars(base)
    }
    members = {
        name: _member(theirs, name)
        for name in dir(theirs)
        if name[0] != "_" and name not in defined
    }
    bases = (ours,) if theirs is Optimizer else (ours, theirs)
    return type(
        theirs.__name__, bases, members | {"__module__": ours.__module__, "__doc__": ours.__doc__}
    )


class GossipOptimizer(RoutingOptions, Optimizer):
    """Wraps a `torch.optim` optimizer, so that each `step()` also mixes with the neighbours.

    The result is an instance of the inner optimizer's class, and shares its groups and state.
    Every rank makes its wrappers in the same order, and steps each equally often. Making one
    is collective: the ranks compare their models and settings.

    Args:
        optimizer: Any optimizer. It runs its own update rule.
        model: The module or modules being trained. Buffers are not mixed.
        algorithm: A name from `bluefog.torch.algorithms.ALGORITHMS`, or an `Algorithm`.
            `win_put`, `noloco` and `one_bit_gossip` are not for data split by class.
        topology: A `Schedule` or a networkx graph. By default the graph given to `set_topology`,
            or else `base_k(size())`, unless the algorithm or compression needs another. Where
            several machines each have several GPU ranks, `hierarchical(base_k(machine_size()))`.
        compression: A name from `bluefog.torch.compression.COMPRESSIONS`, or a `Compression`.
        num_steps_per_communication: Exchange once in this many passes. A pass is one backward
            run, or a `step()` after none.
        drift_correction: Whether the inner optimizer gets an estimate of the mean gradient. By
            default it does under `drift_corrected`, and wherever an adaptive optimizer needs it.
            With SGD and another algorithm, turn it on if the ranks' data differ.
        broadcast: Whether all ranks start from rank 0's parameters and buffers.
        exclude: What stays each rank's own: parameters, buffers, modules, or their names in the
            model. DDP's ignore list is added to it.
        group: The ranks that train this model; `topology` is then for their number. By default
            all, or for a sharded model those that hold the same shard.

    Raises:
        ValueError: If the topology, algorithm and compression do not go together.
        MismatchError: If the ranks differ, or another has rejected its arguments.
    """

    #: So that `GradScaler` always calls `step`, and a rank with an overflow still exchanges.
    _step_supports_amp_scaling = True

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")

    #: False in Bluefog's wrappers; see `Choices`.
    _is_checked = True
    _name: str
    _has_passed_guards = False

    def __new__(cls, optimizer: Optimizer, *_: Any, **options: Any) -> GossipOptimizer:
        # Take a name even if the arguments are refused, so that later names agree on all ranks.
        group = as_group(options.get("group"))
        name = group.new_name("optimizer")
        with group.preparing(SETUP) if cls._is_checked else nullcontext():
            if isinstance(as_optimizer(optimizer), GossipOptimizer):
                raise ValueError("this optimizer is wrapped already; wrap a plain one")
        classes: tuple[Any, Any] = cls, type(optimizer)
        self = object.__new__(_wrapper_class(*classes))
        self._name = name
        return self

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        *,
        algorithm: str | Algorithm = "drift_corrected",
        topology: Schedule | nx.Graph | None = None,
        compression: str | torch.dtype | Compression | None = None,
        num_steps_per_communication: SupportsIndex = 1,
        drift_correction: bool | None = None,
        broadcast: bool = True,
        exclude: Part | Iterable[Part] = (),
        group: Group | None = None,
    ) -> None:
        self._inner, is_given, group = optimizer, group is not None, as_group(group)
        with group.preparing(SETUP) if self._is_checked else nullcontext():
            parameters = ParameterSet(optimizer, as_models(model), exclude)
            if parameters.has_shards and not self._is_checked:
                raise TypeError("Bluefog's wrappers take no sharded model; use GossipOptimizer")
        if parameters.has_shards and not is_given:
            group = holders_of_shards(parameters.candidates(), SETUP)
            if group.size == 1 < default_group().size:
                warn(
                    "the model is sharded over all ranks, so it has no replica to gossip with; "
                    'give fully_shard the mesh of one replica, such as mesh["shard"]'
                )
        with group.preparing(SETUP) if self._is_checked else nullcontext():
            choices = Choices(
                optimizer,
                algorithm,
                compression,
                num_steps_per_communication,
                drift_correction,
                broadcast,
                self._is_checked,
            )
            routing = Routing(group, self, topology, choices.default_topology(group.size, topology))
            inner = InnerOptimizer(optimizer, self, parameters)
            self._stepper = Stepper(group, self._name, inner, routing, choices)
        self._stepper.start()
        register(self._stepper)
        is_apart = is_given and group.size < default_group().size
        note_group(parameters, group if is_apart else None)
        are_replicas = choices.algorithm.keeps_replicas and choices.period == 1
        #: Whether this rank's state comes to differ from that of other ranks with the same part.
        self._has_own_state = is_apart or (group.size > 1 and not are_replicas)
        if is_apart or not broadcast:
            self._guard_models()
        self._resync = group.participants[self._name] = OptimizerResync(self._stepper)
        self._activities = Activities(group, self._name, parameters.models)

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        """Take the inner optimizer's step and exchange, in the algorithm's order."""
        self._activities.end()
        if not self._has_passed_guards:
            refuse_leftovers_of_ddp(self._stepper.group, self._stepper.inner)
            self._has_passed_guards = True
        self._guard_models()
        return self._stepper.step(closure, arguments)

    def backward_and_step(self, loss: torch.Tensor) -> None:
        """`loss.backward()` and then `step()`, with the same result. Under `overlap=True` each part
        of the model steps, and starts its mix, as soon as backward has passed it. If one rank calls
        this in a step, all must."""
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}")
        # Another `step` may count on the gradients.
        is_ours = type(self).step is GossipOptimizer.step and not has_foreign_step(self)
        if is_ours and self._stepper.can_step_in_backward(loss):
            self._stepper.loss = loss
        else:
            loss.backward()
        try:
            self.step()
        finally:
            self._stepper.loss = None

    def _guard_models(self) -> None:
        if self._has_own_state:
            guard_models(self._stepper.inner.parameters.models)

    def _call_inner(self, name: str, *args: Any, **kwargs: Any) -> Any:
        call, step = partial(getattr(self._inner, name), *args, **kwargs), self._stepper.current
        # An algorithm that keeps replicas has exchanged during backward, so any method is safe.
        if self._stepper.algorithm.keeps_replicas or not step.communicates:
            return call()
        return refusing_steps(name, step.trainable(), call)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and under "gossip" the algorithm's and the place in the
        schedule. As in torch, the tensors are not copied."""
        gossip = self._stepper.state_dict()
        state = {**self._inner.state_dict(), "gossip": gossip}
        return guarded_optimizer_state(state) if self._has_own_state else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of a wrapped optimizer, or of a plain one."""
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != "gossip"})
        if gossip := state_dict.get("gossip"):
            self._stepper.load_state_dict(gossip)
            self._guard_models()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for the inner optimizer. The new parameters are mixed too."""
        self._inner.add_param_group(param_group)
        self._stepper.attach_hooks()

    def synchronize(self) -> None:
        """Complete the exchange that runs in the background, if any; `step` does this anyway.
        On a GPU, also wait for the last exchange, and raise if it has failed."""
        self._stepper.synchronize()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, for gradient accumulation: forward and backward passes in the block start no
        exchange, and do not count towards `num_steps_per_communication`."""
        was_muted, self._stepper.is_muted = self._stepper.is_muted, True
        try:
            yield
        finally:
            self._stepper.is_muted = was_muted

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Has no effect, since `step` never repeats what `synchronize` has done."""
        yield

    def register_step_function(self, step_function: StepFunction) -> None:
        """Replace the inner step by `step_function(optimizer, parameter, gradient, group)`."""
        self._stepper.inner.step_function = step_function

    def unregister_window(self) -> None:
        """Free the windows of an asynchronous algorithm. All ranks call it."""
        self._stepper.algorithm.end(self._stepper.current)

    def turn_on_timeline(self) -> None:
        """Add the model's forward and backward passes to the timeline, if one is being written."""
        self._activities.turn_on()

    def turn_off_timeline(self) -> None:
        """Stop adding the model's passes to the timeline."""
        self._activities.turn_off()

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler replaces `step` on the object that it was given, and must find ours there.
        is_setting = name[0] != "_" and not hasattr(type(self), name) and name in vars(self._inner)
        object.__setattr__(self._inner if is_setting else self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError("a wrapped optimizer cannot be pickled or copied; save its state_dict()")
