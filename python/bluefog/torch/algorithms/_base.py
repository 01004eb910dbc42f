"""`Algorithm`, the base class of all algorithms, with the hooks that `GossipOptimizer` calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, ClassVar

from torch import Tensor

from bluefog._gossip.needs import Drift, Needs
from bluefog.topology import Schedule, base_k
from bluefog.torch._step.step import Step
from bluefog.torch.compression import Cast, Choco, Compression


class Change(Enum):
    """Why `Algorithm.on_change` is called. In each case all exchanges in flight were dropped."""

    #: No other change: a notebook's cell has failed, or `join` found all ranks at the same step.
    EXCHANGES = auto()
    #: `bf.join()` has ended, and some ranks have taken fewer steps than others.
    MEMBERS = auto()
    #: All ranks have loaded a checkpoint's parameters. `load_state_dict` follows.
    PARAMETERS = auto()
    #: `bf.steps` has given all ranks the mean of the parameters, in which `weights` and `shares`
    #: have counted. Ranks may have left, and a newcomer has loaded a member's state.
    MEAN = auto()


class Algorithm(ABC):
    """How one optimizer steps and communicates. `step` must work even if no pass hook has run."""

    #: The conditions that the topology must meet.
    needs: Needs = Needs.AVERAGES | Needs.CONNECTED
    #: The kinds of compression that it accepts. `Choco` applies to `Step.combine` alone.
    compressions: tuple[type[Compression], ...] = (Cast, Choco)
    #: Whether it takes a `topology`.
    uses_topology: ClassVar[bool] = True
    #: Whether only `Step.combine` and `Step.mix` use the topology, which may then be hierarchical.
    only_mixes: bool = False
    #: When its gradients get drift correction.
    drift: ClassVar[Drift] = Drift.NEVER
    #: Multiplies the optimizer's `num_steps_per_communication`. If that is 1, it counts steps.
    inner_steps = 1
    #: Whether all ranks must hold the same parameters and state. `join` then restores that.
    keeps_replicas = False
    #: How many ranks with bad values it withstands. `averaged` then leaves out as many.
    attackers = 0

    @abstractmethod
    def step(self, step: Step) -> None:
        """The body of `optimizer.step()`. It runs under `torch.no_grad()`."""

    def default_topology(self, size: int) -> Schedule:
        """The schedule if the program passes none. It is replaced if a static one is needed."""
        return base_k(size)

    def check(self, step: Step) -> None:
        """The optimizer is being made, and has changed nothing yet. Refuse what cannot work."""

    def begin(self, step: Step) -> None:
        """The optimizer has been made."""

    def end(self, step: Step) -> None:
        """`optimizer.unregister_window()` has been called, on all ranks."""

    def before_forward(self, step: Step) -> None:
        """A forward pass that leads to an exchange is about to run."""

    def after_gradient(self, step: Step, parameter: Tensor) -> None:
        """Such a pass has added to a gradient. Called only if `after_backward` is overridden."""

    def after_backward(self, step: Step) -> None:
        """Such a pass has ended."""

    def on_change(self, step: Step, change: Change) -> None:
        """The members or the parameters have changed. Drop what no longer holds. All ranks call
        this. It may communicate, except under `Change.EXCHANGES`."""

    def state_dict(self) -> dict[str, Any]:
        """What to add to the optimizer's state, beside the tensors of `Step.state`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` returned. The state may come from another algorithm."""

    def settle(self, step: Step) -> None:
        """Apply the messages that have arrived. No rank is stepping; a save or a mean follows."""

    def weights(self, step: Step) -> Iterable[tuple[Tensor, float]]:
        """How much this rank's parameters count in the mean over ranks, where that is not 1."""
        return ()

    def shares(self, step: Step) -> Iterable[tuple[Tensor, Tensor, float]]:
        """What else counts in that mean: values that neighbours have given this rank, and that it
        has not yet added. Each is a parameter, values for it, and their weight."""
        return ()

    def steps_in_stages(self) -> bool:
        """Whether `backward_and_step` may adapt and combine stage by stage, in place of `step`."""
        return False

    def overrides(self, hook: str) -> bool:
        """Whether the subclass overrides `hook`. Hooks cost time, so only those are installed."""
        return getattr(type(self), hook) is not getattr(Algorithm, hook)
