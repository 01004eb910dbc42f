"""Loaders of an `IterableDataset`.

By default Accelerate has rank 0 read the stream and broadcast every batch, which would make every
step wait for all ranks. So for training, each rank reads the stream and keeps its share.
"""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from torch.utils.data import DataLoader


class _Stream(DataLoaderShard):  # type: ignore[misc]
    dispatched: Any
    is_for_training: Callable[[], bool]

    def __iter__(self) -> Iterator[Any]:
        # The last shares are filled up with repeats. Only a loader that dispatches tells
        # `gather_for_metrics` how many those are.
        yield from super().__iter__() if self.is_for_training() else self.dispatched


def share_evenly(prepared: Any, loader: DataLoader[Any]) -> None:
    """Accelerate would share out a stream of `datasets` by its files, which gives the ranks
    different numbers of batches, and it fails on a stream of whole batches."""
    state = PartialState()
    vars(prepared.base_dataloader)["dataset"] = IterableDatasetShard(
        loader.dataset,
        loader.batch_size or 1,
        loader.drop_last,
        state.num_processes,
        state.process_index,
    )


def dispatch_unless(is_for_training: Callable[[], bool], prepared: Any, dispatched: Any) -> None:
    """Have the prepared loader give the batches of the other, except in training."""
    vars(prepared).update(is_for_training=is_for_training, dispatched=dispatched)
    # Accelerate hides `__class__` behind a property.
    vars(object)["__class__"].__set__(prepared, _Stream)
