"""Refuses what is left over from a DDP program, and would make gossip silently wrong.

The checks run before an optimizer's first step. By then the program has converted and wrapped its
model, set up `torch.distributed`, and handed the optimizer to whatever steps it.
"""

import gc
import sys
import traceback

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bluefog._default_group import default_group
from bluefog._group import Group
from bluefog.torch._step.inner import InnerOptimizer
from bluefog.torch._step.parameter_set import ParameterSet

_OUR_TRAINERS = "bluefog._trainers."
_LIGHTNING = "pass strategy=bluefog.lightning.GossipStrategy()"
#: A trainer, the modules from which it steps an optimizer, and the line to change. Transformers
#: comes first, since it steps through Accelerate.
_STOCK_TRAINERS = [
    (
        "transformers.Trainer",
        ("transformers.trainer",),
        "write `from bluefog.transformers import Trainer`",
    ),
    (
        "accelerate.Accelerator",
        ("accelerate.optimizer",),
        "write `from bluefog.accelerate import Accelerator`",
    ),
    ("Lightning's Trainer", ("lightning.pytorch.loops.", "pytorch_lightning.loops."), _LIGHTNING),
    ("Fabric", ("lightning.fabric.wrappers", "lightning_fabric.wrappers"), _LIGHTNING),
]


def refuse_leftovers_of_ddp(group: Group, inner: InnerOptimizer) -> None:
    if group.size == 1 and not group.may_grow:
        return
    _refuse_stock_trainer()
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        _refuse_ddp(group, inner.parameters)
    else:
        _refuse_sync_batch_norm(inner.parameters)


def _refuse_stock_trainer() -> None:
    frames = traceback.walk_stack(sys._getframe())
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    if any(name.startswith(_OUR_TRAINERS) for name in modules):
        return
    for trainer, prefixes, change in _STOCK_TRAINERS:
        if any(name.startswith(prefixes) for name in modules):
            raise RuntimeError(
                f"{trainer} knows nothing of a GossipOptimizer: it gives all ranks the same "
                f"batches, or runs DDP underneath; {change}, and give it the plain optimizer"
            )


def _is_under_ddp(group: Group, parameters: ParameterSet) -> bool:
    """A module has no reference to the DDP around it, so only the garbage collector finds that."""
    trained = set(map(id, parameters.candidates()))
    return any(
        not trained.isdisjoint(map(id, it.parameters()))
        and set(group.ranks).issubset(dist.get_process_group_ranks(it.process_group))
        for it in gc.get_objects()
        if issubclass(type(it), DistributedDataParallel) and hasattr(it, "reducer")
    )


def _refuse_ddp(group: Group, parameters: ParameterSet) -> None:
    """DDP among fewer ranks, such as those of a host, leaves something for gossip to do."""
    if dist.get_world_size() != default_group().size or not _is_under_ddp(group, parameters):
        return
    # What was found may be garbage.
    gc.collect()
    if _is_under_ddp(group, parameters):
        raise RuntimeError(
            "the model is also in a DistributedDataParallel, which averages every gradient over "
            "all ranks, so gossip would only add to its traffic; remove the line that wraps the "
            "model, or give DDP a smaller process_group"
        )


def _is_frozen(norm: nn.Module) -> bool:
    """As in a pretrained backbone, where it uses its stored statistics and so needs no peer."""
    return not norm.training and not any(p.requires_grad for p in norm.parameters())


def _refuse_sync_batch_norm(parameters: ParameterSet) -> None:
    for model in parameters.models:
        for name, module in model.named_modules():
            if isinstance(module, nn.SyncBatchNorm) and not _is_frozen(module):
                raise RuntimeError(
                    f"{repr(name) if name else 'the model'} is a SyncBatchNorm, which does not "
                    "synchronize without torch.distributed; remove convert_sync_batchnorm, so that "
                    "each rank uses its own batch, or call torch.distributed.init_process_group()"
                )
