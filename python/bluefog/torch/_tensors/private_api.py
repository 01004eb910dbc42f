"""Every use of a private name of torch, for which it has no public one.

Checked against torch 2.16. No class of torch is changed, here or elsewhere.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._compile import _disable_dynamo
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

from bluefog._tensors.adapter import WindowFinder

#: As `torch.compiler.disable`, which takes seconds to import the compiler.
not_compiled = _disable_dynamo
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
foreach_add, foreach_copy = torch._foreach_add_, torch._foreach_copy_
foreach_norm = torch._foreach_norm
#: Unlike the public ones, these also take a sparse tensor that is not coalesced.
sparse_indices, sparse_values = Tensor._indices, Tensor._values
is_view = Tensor._is_view
#: The memory of a DTensor on this rank. `to_local()` makes a new view each time.
local_part: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
#: How often a tensor has been written in place.
version_of: Callable[[Tensor], int] = attrgetter("_version")
#: A number for the backward run that this thread is in.
current_backward = torch._C._current_graph_task_id
current_autograd_node = torch._C._current_autograd_node
#: The attribute of a module's `state_dict()` that holds the versions of its submodules.
METADATA = "_metadata"


def at_end_of_backward(action: Callable[[], None]) -> None:
    """Run `action` when this backward run ends, after all that has been asked for so far."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model in which names are the same with and without `torch.compile`."""
    return getattr(model, "_orig_mod", model)


def has_been_compiled(parameter: Tensor) -> bool:
    """Whether a graph of `torch.compile` has it as an input."""
    return hasattr(parameter, "_dynamo_static_input_type")


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Its own, or those for all optimizers."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))


def has_foreign_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but a scheduler has replaced this one object's `step`."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    # `functools.wraps` copies the scheduler's mark, and a scheduler wraps any step that it finds.
    is_marked = hasattr(step, "_wrapped_by_lr_sched")
    return not (is_marked and getattr(step, "__wrapped__", None) is type(optimizer).step)


def stages_of(scheduler: object) -> Iterable[LRScheduler]:
    """The stages of a `SequentialLR` or `ChainedScheduler`, whose state includes theirs."""
    return getattr(scheduler, "_schedulers", ())


def after_state_dict(module: nn.Module, hook: Callable[..., Any]) -> RemovableHandle:
    """Before torch 2.5 this hook has no public form."""
    handle: RemovableHandle = module._register_state_dict_hook(hook)
    return handle


def is_ignored_by_ddp(tensor: Tensor) -> bool:
    return getattr(tensor, "_ddp_ignored", False)


def ddp_ignore_list(module: nn.Module) -> Iterable[str]:
    names: Iterable[str] = vars(module).get("_ddp_params_and_buffers_to_ignore", ())
    return names


def guard_storage(tensor: Tensor, find_window: WindowFinder) -> None:
    """Have this one storage refuse to move into shared memory while a window is on it.

    `share_memory_()` and `torch.multiprocessing` free the old memory, which nothing can pin against
    them, and a neighbour's get would then read it.
    """
    storage = tensor.untyped_storage()
    for method in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage, method, partial(_share, weakref.ref(storage), method, find_window))


def _share(
    reference: weakref.ref[UntypedStorage], method: str, find_window: WindowFinder, *args: Any
) -> Any:
    storage = reference()
    assert storage is not None
    window = find_window(storage.data_ptr(), storage.nbytes())
    if window is not None and not storage.is_shared():
        raise RuntimeError(
            f"cannot move the memory of window {window!r}; call share_memory_() "
            "before making the window or wrapping the optimizer, or share a clone()"
        )
    return getattr(UntypedStorage, method)(storage, *args)
