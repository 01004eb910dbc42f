"""Adam's gain and one-bit gossip, in terms of a `SimulatedOptimizer`."""

import contextlib
import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import optim

ADAPTIVE = ["Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SparseAdam"]


def every(vector, count):
    stride = math.ceil(len(vector) / count)
    return vector[:: stride + 1 - stride % 2]


class Gain:
    def __init__(self, simulated):
        self.inner, self.applies = simulated.inner, type(simulated.inner).__name__ in ADAPTIVE
        self.correlation, self.share, self.signs = 1, 1, torch.zeros(0)

    def compare(self, own, theirs, share):
        theirs = torch.nn.functional.pad(theirs, (0, len(own) - len(theirs)))
        if own.any():
            agreement = ((own < 0) == (theirs < 0))[own != 0].double().mean().item()
            self.correlation += 0.05 * (-math.cos(math.pi * agreement) - self.correlation)
            self.share = share

    @contextlib.contextmanager
    def applied(self):
        common = max(self.correlation, 0)
        factor, before = (common + (1 - common) * self.share) ** -0.5, []
        for group in self.inner.param_groups if self.applies else ():
            before.append(dict(group))
            group.update(lr=group["lr"] * factor, eps=group["eps"] * factor)
            if group.get("decoupled_weight_decay"):
                group["weight_decay"] /= factor
        yield
        for group, old in zip(self.inner.param_groups, before, strict=False):
            group.update(old)


def wide(tensor):
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().to(dtype, copy=True).contiguous()


def _signs(tensor):
    numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    blocks = [
        torch.where(it < 0, -1, 1) * it.double().abs().mean().to(it.dtype)
        for it in numbers.flatten().split(1024)
    ]
    numbers = torch.cat(blocks).view(numbers.shape)
    return torch.view_as_complex(numbers) if tensor.is_complex() else numbers


def _norm(tensor):
    return float(torch.linalg.vector_norm(wide(tensor)))


def _is_far(it, moves, xs):
    move, size = (math.hypot(*map(_norm, each)) for each in (moves, xs))
    return move > max(32 * it.stride, size / 1000)


def _restart(simulated, it):
    job, xs = simulated.job, simulated.distinct()
    due = {peer: None for peer, tag in it.tags.items() if tag is None}
    it.references = {peer: list(map(wide, xs)) for peer in range(job.size)}
    it.tags = dict.fromkeys(it.references, repr([x.tolist() for x in xs])) | due
    it.corrections, it.pulls, it.must_restart = [0 * wide(x) for x in xs], [], False
    it.epoch += 1


def _adapt(simulated, it, pushes):
    """Returns the size of each gradient."""
    xs, own, slopes, sizes, heights = simulated.distinct(), {}, {}, {}, []

    def tilt():
        rows = zip(xs, it.corrections, pushes, strict=True)
        held = {x: c + 0.3 * push for x, c, push in rows if x in set(simulated.held())}
        if not heights:
            slopes.update({x: s for x, s in held.items() if x.grad is not None or s.any()})
        given = {x: slope + wide(x.grad) for x, slope in slopes.items() if x.grad is not None}
        if not heights and all(h.isfinite().all() for h in given.values()):
            sizes.update({x: min(_norm(x.grad), _norm(h)) for x, h in given.items()})
            if it.gain.applies and simulated.is_due and not simulated.passes:
                total = sum(h.numel() for h in held.values())
                parts = [
                    every(h.real.flatten(), math.ceil(1024 * h.numel() / total))
                    for h in (held | given).values()
                ]
                it.gain.signs = torch.cat(parts)[:1024].sign()
        for x, slope in slopes.items():
            own[x], y = x.grad, torch.empty_like(x).copy_(given.get(x, slope))
            x.grad = y.to_sparse(1) if isinstance(simulated.inner, optim.SparseAdam) else y
        heights.append(sum((slope * x.detach()).sum() for x, slope in slopes.items()))

    def tilted(closure=simulated.closure):
        loss = closure()
        tilt()
        return loss + (heights[-1] - heights[0])

    if simulated.closure:
        simulated.closure = tilted
    else:
        tilt()
    with it.gain.applied():
        simulated.adapt()
    for x, gradient in own.items():
        x.grad = gradient
    return [sizes.get(x, 0.0) for x in xs]


def _exchange(simulated, it, steps, sizes):
    job, xs, weights = simulated.job, simulated.distinct(), simulated.matrix()[simulated.job.rank]
    peer = next((r for r in np.flatnonzero(weights) if r != job.rank), job.rank)
    references, it.stride = it.references[peer], math.hypot(*map(_norm, steps))
    rests = [u + (x.detach() - r) for u, x, r in zip(steps, xs, references, strict=True)]
    distances = np.array(list(map(_norm, rests)))
    paces = np.minimum(8 * np.array(list(map(_norm, steps))) / np.maximum(distances, 1e-300), 1)
    own = SimpleNamespace(
        messages=list(map(_signs, rests)),
        sizes=np.float32(sizes * paces),
        distances=np.float32(distances),
        **{"tag": it.tags[peer], "epoch": it.epoch, "signs": it.gain.signs},
    )
    other, it.pulls = job.gather(own)[peer], []
    it.is_new_epoch, it.epoch = other.epoch > it.epoch, max(other.epoch, it.epoch)
    theirs = job.gather(list(map(wide, xs)))[peer]
    if peer == job.rank:
        return
    if other.tag != own.tag:
        it.tags[peer] = None
    elif own.tag is None:
        means = it.references[peer] = [(wide(x) + y) / 2 for x, y in zip(xs, theirs, strict=True)]
        gaps = [2 * (mean - x.detach()) for x, mean in zip(xs, means, strict=True)]
        for x, gap in zip(xs, gaps, strict=True):
            x.detach().add_(gap, alpha=weights[peer])
        if _is_far(it, [gap / 2 for gap in gaps], xs):
            it.tags = dict.fromkeys(it.tags)
        it.tags[peer] = simulated.round
    else:
        it.tags[peer] = own.tag, "met"
        it.gain.compare(own.signs, other.signs, 1 / job.size)
        for place, (a, b) in enumerate(zip(own.messages, other.messages, strict=True)):
            references[place] += (a + b) / 2
            distance = own.distances[place] + other.distances[place]
            scale = distance and (own.sizes[place] + other.sizes[place]) / distance
            pull = float(weights[peer]) * b - float(weights[peer]) * a
            it.pulls.append((pull, -float(scale) * (own.epoch == other.epoch) * pull))


def one_bit_gossip(simulated):
    """It starts again when the loop moves the parameters far, or trains other ones."""
    simulated.evaluate()
    if simulated.job.size == 1:
        return simulated.adapt()
    if simulated.scaler:
        with contextlib.suppress(RuntimeError):  # The loop has done it.
            simulated.scaler.unscale_(simulated.inner)
    xs = simulated.distinct()
    fresh = SimpleNamespace(gain=Gain(simulated), epoch=0, tags={}, ids=None)
    it = vars(simulated).setdefault("one_bit", fresh)
    written = simulated.overwritten()
    it.must_restart = it.ids != list(map(id, xs)) or it.must_restart
    if written and not it.must_restart:
        pairs = zip(xs, it.references[int(simulated.job.rank == 0)], strict=True)
        it.must_restart = _is_far(it, [x.detach() - r for x, r in pairs if x in written], xs)
    it.ids, pushes = list(map(id, xs)), [0] * len(xs)
    if it.must_restart and (simulated.is_due or not it.epoch):
        _restart(simulated, it)
        it.must_restart, it.epoch = not simulated.is_due, it.epoch - (not simulated.is_due)
    for place, (pull, push) in enumerate(it.pulls if simulated.is_due else ()):
        xs[place].detach().add_(pull)
        it.corrections[place].add_(push, alpha=0.1)
        pushes[place] = push
    if simulated.is_due and vars(it).pop("is_new_epoch", False):
        it.corrections = [0 * c for c in it.corrections]
    starts = list(map(wide, xs))
    sizes = _adapt(simulated, it, pushes)
    if simulated.is_due:
        _exchange(simulated, it, [x.detach() - s for x, s in zip(xs, starts, strict=True)], sizes)
