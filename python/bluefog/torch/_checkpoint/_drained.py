"""Collects the `extra` values of ranks that wait in `join`, and so write no file of their own."""

from typing import Any

from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._training import Training, spelled


def _is_scheduler_state(value: Any) -> bool:
    """`join` finds torch's schedulers by itself, so a program may pass only their state."""
    return isinstance(value, dict) and "last_epoch" in value


def extras_of_drained(
    together: Collective, training: Training, extra: dict[str, Any]
) -> dict[int, Any]:
    """Collective. By rank, the `extra` that each would have saved."""
    reports = together.gather(lambda: (together.group.job.draining(), list(extra))).values()
    drained = sorted({rank for ranks, _ in reports for rank in ranks}.difference(together.ranks))
    names = list(dict.fromkeys(name for _, names in reports for name in names))

    def refuse_local_tensors() -> None:
        for address in training.local:
            raise CheckpointError(
                f"{spelled(address)} is each rank's own, but ranks {drained} wait in join, and "
                "theirs would be lost; save after bf.join()"
            )

    def ask() -> dict[int, Any]:
        extras = {}
        for rank, (objects, values) in together.group.ask_drained(names).items():
            if missing := [name for name in names if name not in objects and name not in values]:
                raise CheckpointError(
                    f"rank {rank} waits in join, and has not given it {missing[0]!r}; "
                    f"call bf.join({missing[0]}=...), or save after bf.join()"
                )
            # `join` will give such an object the state of a rank that still works.
            copied = [*objects, *(name for name in values if _is_scheduler_state(values[name]))]
            own = values | {name: extra[name] for name in copied if name in extra}
            extras[rank] = {name: own[name] for name in names if name in own}
        return extras

    if not drained:
        return {}
    together.each(refuse_local_tensors)
    return together.each(ask) if names else {rank: {} for rank in drained}
