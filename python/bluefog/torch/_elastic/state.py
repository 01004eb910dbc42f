"""All that a loop of `bf.steps` trains: how ranks compare it, average it, and copy it."""

import gc
import io
import pickle
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from bluefog._gossip.models import agreed_parts, named_tensors
from bluefog._group import Group
from bluefog.errors import MismatchError
from bluefog.torch._checkpoint._optimizers import as_optimizers
from bluefog.torch._checkpoint._training import Training
from bluefog.torch._checkpoint._values import is_function
from bluefog.torch._elastic.sampler import ElasticSampler, share_of
from bluefog.torch._optimizer.model_mean import average_as_trained, shared_tensors
from bluefog.torch._optimizer.peers import by_peers
from bluefog.torch._optimizer.registry import local_among
from bluefog.torch._step.parameter_set import Models, as_models
from bluefog.torch._tensors.shards import shard_of

#: On a newcomer, the parameters of the loops that it has skipped.
_untrained = WeakIdKeyDictionary()


def _state_of(owner: Any) -> Any:
    """A scheduler's state is its attributes. Each rank keeps those that are functions."""
    state = owner.state_dict()
    if isinstance(owner, LRScheduler):
        return {name: it for name, it in state.items() if not is_function(it)}
    return state


class LoopState:
    """The arguments of `bf.steps` that hold state."""

    def __init__(
        self,
        group: Group,
        model: Models,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        objects: dict[str, Any],
    ) -> None:
        self._group, self._models, self._optimizers = (
            group,
            as_models(model),
            as_optimizers(optimizer),
        )
        self.objects = {name: it for name, it in sorted(objects.items()) if it is not None}
        for name, it in self.objects.items():
            if not (hasattr(it, "state_dict") and hasattr(it, "load_state_dict")):
                raise TypeError(
                    f"{name} is a {type(it).__name__}, but bf.steps can keep only objects with "
                    "state_dict() and load_state_dict()"
                )
        self.steppers = self.training().steppers
        samplers = [name for name, it in self.objects.items() if isinstance(it, ElasticSampler)]
        if samplers[1:]:
            raise ValueError(
                f"bf.steps takes one ElasticSampler, but {' and '.join(samplers)} are each one; "
                "join their datasets, as with torch.utils.data.StackDataset"
            )
        self.sampler_name = samplers[0] if samplers else None
        self.share = share_of(self.objects[samplers[0]]) if samplers else None

    def training(self) -> Training:
        """A new one each time, since the program may have changed its models."""
        return Training(self._models, self._optimizers)

    def settings(self) -> list[str]:
        """The facts that all ranks must share, apart from the forms of their tensors."""
        facts = self._group.facts()
        for stepper in self.steppers:
            routing, algorithm = stepper.gossip.routing, stepper.algorithm
            facts += [f"the optimizer's name is {stepper.gossip.name}", *stepper.choices.facts()]
            facts += [f"the topology is {routing.describe_family()}"] * algorithm.uses_topology
            facts.append(f"the optimizer mixes by {routing.options.communication_type}")
        kinds = (
            f"{name}={it if name == self.sampler_name else type(it).__name__}"
            for name, it in self.objects.items()
        )
        return [*facts, f"the state is ({', '.join(kinds)})"]

    def of_objects(self) -> dict[str, Any]:
        """The state of each object but the sampler."""
        others = (item for item in self.objects.items() if item[0] != self.sampler_name)
        return {name: _state_of(it) for name, it in others}

    def by_peers(self) -> list[tuple[Group, dict[str, Tensor]]]:
        """Collective. The tensors that have a mean, with the ranks over which they have it."""
        training = self.training()
        loose = set(training.loose) - local_among(training.loose)
        shared = shared_tensors(self._models, with_buffers=True)
        # A buffer that is not in the state, such as a cache, is neither compared nor handed over.
        entries = (it for m in self._models for it in m.state_dict(keep_vars=True).values())
        held = {id(shard_of(it)) for it in (*entries, *self._parameters())}
        tensors = {name: it for name, it in shared.items() if id(it) in held}
        tensors |= {
            f"parameter {i}": shard_of(p) for i, p in enumerate(training.loose) if p in loose
        }
        return by_peers(self._models, dict(named_tensors(tensors)))

    def average(self) -> None:
        """Collective, while no rank steps. Give all ranks the mean of the models. Call
        `go_on_from_mean` before the next step."""
        self.training().settle()
        with torch.no_grad(), ExitStack() as stack:
            for stepper in self.steppers:
                stack.enter_context(stepper.following())
            for peers, tensors in self.by_peers():
                parts = agreed_parts(peers, "bf.steps", tensors, to_average=True)
                by_tensor = dict(zip(tensors.values(), parts, strict=True))
                average_as_trained(peers, by_tensor, list(tensors))

    def go_on_from_mean(self) -> None:
        for stepper in self.steppers:
            stepper.go_on_from_mean()

    def _parameters(self) -> list[Tensor]:
        return [*(p for model in self._models for p in model.parameters()), *self.training().loose]

    def skip(self) -> None:
        """This newcomer has missed the loop, so its models have not had that training."""
        _untrained.update(dict.fromkeys(p for p in self._parameters() if p.requires_grad))

    def refuse_untrained(self) -> None:
        """A newcomer must get every model that it has skipped a loop of, and may still use."""
        modules = (it for it in self.objects.values() if isinstance(it, nn.Module))
        given = {*self._parameters(), *(p for module in modules for p in module.parameters())}
        if not given.issuperset(_untrained):
            gc.collect()
        if not given.issuperset(_untrained):
            raise MismatchError(
                f"rank {self._group.rank} cannot join the job: it has missed a loop that trained "
                "a model which this loop is not given; pass that model as a keyword, or delete it"
            )

    def _inner_state(self) -> dict[tuple[int, str, int], Tensor]:
        """An optimizer may rebuild the weights from state that its `state_dict()` lacks."""
        return {
            (index, name, place): column[p]
            for index, stepper in enumerate(self.steppers)
            if (state := stepper.inner.state) and (shared := stepper.inner.parameters.candidates())
            for name, column in state.columns(shared).items()
            for place, p in enumerate(shared)
            if p in column
        }

    def pack(self, extra: object) -> bytes:
        """For a newcomer's `unpack`. An error is sent too, so that it costs only the newcomer."""
        file = io.BytesIO()
        try:
            contents = {
                "settings": self.settings(),
                "training": self.training().state(),
                "inner": self._inner_state(),
                "trainable": [p.requires_grad for p in self._parameters()],
                "objects": self.of_objects(),
                "extra": extra,
            }
            torch.save(contents, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            file = io.BytesIO()
            torch.save(f"rank {self._group.rank} cannot send its state: {error!r}", file)
        return file.getvalue()

    def unpack(self, data: bytes) -> Any:
        """Take a member's state, but for what is each rank's own. Returns its `extra`."""
        training = self.training()
        devices = {f"cuda:{index}": str(training.gpu or "cpu") for index in range(128)}
        contents = torch.load(io.BytesIO(data), devices, weights_only=False)
        if isinstance(contents, str):
            raise RuntimeError(f"rank {self._group.rank} cannot join the job: {contents}")
        # The members may have changed a setting since their loop began.
        self._group.check_facts(self.settings(), contents["settings"])
        state, own = contents["training"], training.state()
        training.keep_own(state, own, training.local)
        training.load(state | {"random": own["random"]})
        for parameter, is_trainable in zip(self._parameters(), contents["trainable"], strict=True):
            parameter.requires_grad_(is_trainable)
        for key, tensor in self._inner_state().items():
            tensor.detach().copy_(contents["inner"].get(key, tensor))
        records = (record for record in state["optimizers"] if "step" in record)
        for stepper, record in zip(self.steppers, records, strict=True):
            stepper.current.backward_runs = record["step"]["backward_runs"]
        for name, saved in contents["objects"].items():
            self.objects[name].load_state_dict(saved)
        return contents["extra"]
