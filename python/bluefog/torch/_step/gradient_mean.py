"""Allreduces the gradients bucket by bucket during backward, for `gradient_allreduce`."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from bluefog import _native
from bluefog._gossip.buckets import Bucket
from bluefog._gossip.exchanges import wait_for_all
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.routing import mean
from bluefog._group.calls import Handle
from bluefog.torch._step.finite import not_finite
from bluefog.torch._tensors.adapter import cannot_overlap
from bluefog.torch._tensors.private_api import not_compiled, sparse_values, version_of


def _stamps(bucket: Bucket) -> list[object]:
    """Changes when one of the bucket's gradients is written or replaced."""
    gradients = (parameter.grad for parameter in bucket.tensors)
    return [None if g is None else (WeakIdRef(g), version_of(g)) for g in gradients]


class GradientMean:
    """Averages each bucket as soon as backward has reached all its parameters."""

    def __init__(self, gossip: Gossip) -> None:
        self._name, self._group = gossip.name, gossip.group
        # The staging buffers hold gradients, since backward may add to them while a bucket travels.
        self.buckets = gossip.buckets("gradients", staged=True)
        self._pairs = [pair for b in self.buckets for pair in zip(b.tensors, b.dense, strict=True)]
        self._bucket_of = {id(p): bucket for bucket in self.buckets for p in bucket.tensors}
        self._reset()

    def _reset(self) -> None:
        self._awaited = {bucket: set(map(id, bucket.tensors)) for bucket in self.buckets}
        self._started: dict[Bucket, _native.Pending] = {}
        self._sent: dict[Bucket, list[object]] = {}

    def _start(self, bucket: Bucket, is_awaited: bool = True) -> _native.Pending:
        for parameter, dense in zip(bucket.tensors, bucket.dense, strict=True):
            if parameter.grad is None:
                dense.zero_()
            else:
                dense.copy_(parameter.grad.detach().to_dense())
        return self._group.job.start(mean((bucket.view, None)), bucket.name, is_awaited)

    def note(self, parameter: Tensor) -> None:
        """Backward has added to this parameter's gradient."""
        if (bucket := self._bucket_of.get(id(parameter))) is None:
            return
        self._awaited[bucket].discard(id(parameter))
        if not (self._awaited[bucket] or bucket in self._started or cannot_overlap(parameter)):
            self._started[bucket] = self._start(bucket, is_awaited=False)
            self._sent[bucket] = _stamps(bucket)

    def send_rest(self) -> tuple[list[_native.Pending], Handle[Tensor]]:
        """Start the other buckets and a count of who has each gradient. Pass both to `finish`."""
        started, sent = self._started, self._sent
        self._reset()
        operations = [started.get(bucket) or self._start(bucket) for bucket in self.buckets]
        gradients = [parameter.grad for parameter, _ in self._pairs]
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        spoilt = not_finite(
            [sparse_values(g) if g.is_sparse else g for g in gradients if g is not None]
        )
        blame = [0] * self._group.size
        blame[self._group.rank] = places[spoilt[0]] + 1 if spoilt else 0
        facts = [
            *(bucket in sent and sent[bucket] != _stamps(bucket) for bucket in self.buckets),
            *(gradient is not None for gradient in gradients),
            *(0 if gradient is None else gradient.sparse_dim() for gradient in gradients),
            *blame,
        ]
        counts = torch.tensor(facts, dtype=torch.int32, device="cpu")
        return operations, self._group.allreduce_nonblocking_(
            counts, False, name=f"{self._name}.counts"
        )

    @not_compiled
    def finish(
        self, operations: list[_native.Pending], counts: Handle[Tensor]
    ) -> tuple[int, Tensor] | None:
        """Overwrite the gradients. One that is None on every rank stays None, as under DDP.

        Returns the first rank and parameter whose own gradient was not finite, if there is one.
        """
        wait_for_all(operations)
        sizes = [len(operations), len(self._pairs), len(self._pairs), self._group.size]
        outdated, holders, sparse_dims, blame = (
            part.tolist() for part in counts.wait().split(sizes)
        )
        # Buckets whose gradients have changed on some rank since they were sent go again.
        wait_for_all([self._start(b) for b, n in zip(self.buckets, outdated, strict=True) if n])
        for (parameter, value), count, dims in zip(self._pairs, holders, sparse_dims, strict=True):
            if (gradient := parameter.grad) is not None and not gradient.is_sparse:
                gradient.detach().copy_(value)
            elif count:
                parameter.grad = value.to_sparse(dims // count) if dims >= count else value.clone()
        return next(((r, self._pairs[n - 1][0]) for r, n in enumerate(blame) if n), None)
