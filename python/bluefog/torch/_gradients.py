"""The mean of the gradients, overlapped with backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bluefog import _native
from bluefog._api.collectives import allreduce_
from bluefog._session import current
from bluefog.torch._buckets import Bucket, Buckets, wait_for_all


class GradientMean:
    """Averages each bucket as soon as backward has reached all its parameters."""

    def __init__(self, name: str, parameters: Sequence[Tensor]) -> None:
        self._name = name
        # The stand-ins hold gradients, which backward may still add to while a bucket travels.
        self.buckets = Buckets(name, parameters, staged=True)
        self._bucket_of = {id(p): bucket for bucket in self.buckets for p in bucket.tensors}
        self._reset()

    def _reset(self) -> None:
        self._awaited = {bucket: set(map(id, bucket.tensors)) for bucket in self.buckets}
        self._started: dict[Bucket, _native.Pending] = {}
        self._outdated: set[Bucket] = set()

    def _start(self, bucket: Bucket) -> _native.Pending:
        for parameter, dense in zip(bucket.tensors, bucket.dense, strict=True):
            if parameter.grad is None:
                dense.zero_()
            else:
                dense.copy_(parameter.grad.detach().to_dense())
        operation = _native.Operation.allreduce((bucket.view, None), True, None)
        return current().job.start(operation, bucket.name)

    def note(self, parameter: Tensor) -> None:
        """Backward has added to this parameter's gradient."""
        if (bucket := self._bucket_of.get(id(parameter))) is None:
            return
        self._awaited[bucket].discard(id(parameter))
        if bucket in self._started:
            self._outdated.add(bucket)
        elif not self._awaited[bucket]:
            self._started[bucket] = self._start(bucket)

    def finish(self) -> None:
        """Overwrite the gradients. One that is None on every rank stays None, as under DDP."""
        started, outdated, buckets = self._started, self._outdated, list(self.buckets)
        self._reset()
        wait_for_all([started.get(bucket) or self._start(bucket) for bucket in buckets])
        pairs = [pair for b in buckets for pair in zip(b.tensors, b.dense, strict=True)]
        facts = [bucket in outdated for bucket in buckets] + [p.grad is not None for p, _ in pairs]
        flags = torch.tensor(facts, dtype=torch.int32, device="cpu")
        counts = allreduce_(flags, average=False, name=f"{self._name}.flags").tolist()
        wait_for_all([self._start(b) for b, count in zip(buckets, counts, strict=False) if count])
        for (parameter, mean), count in zip(pairs, counts[len(buckets) :], strict=True):
            if (gradient := parameter.grad) is not None and gradient.layout is torch.strided:
                gradient.detach().copy_(mean)
            elif gradient is not None:
                parameter.grad = mean.to_sparse(gradient.sparse_dim())
            elif count:
                parameter.grad = mean.clone()
