"""One rank's step under each algorithm, as published, in terms of a `SimulatedOptimizer`."""

import contextlib
import math

import numpy as np
import torch

from training.equations_of_signs import Gain, every


def precise(tensor):
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64), copy=True)


def assign(parameter, value):
    parameter.detach().copy_(value)


def everyone(size, round=0):
    return np.full((size, size), 1 / size)


def adapt_then_combine(simulated):
    simulated.adapt()
    simulated.combine()


def adapt_with_combine(simulated):
    simulated.evaluate()
    simulated.combine()
    simulated.adapt()


def adapt_to_mean_loss(simulated):
    if closure := simulated.closure:

        def mean_loss():
            loss = closure().detach()
            return torch.stack(simulated.job.gather(loss)).mean() if simulated.is_due else loss

        simulated.closure = mean_loss
    simulated.adapt()


def push_sum(simulated):
    """Gossip with weights that follow p, which starts again with other parameters or layouts."""
    simulated.evaluate()
    if simulated.is_due:
        shares = simulated.matrix()
        held = [(id(p), p.stride()) for p in simulated.parameters()]
        if getattr(simulated, "layouts", held) != held:
            simulated.first_round = simulated.round
        simulated.layouts = held
        rounds = simulated.round - getattr(simulated, "first_round", 0)
        p = np.linalg.matrix_power(shares, rounds).sum(axis=1)
        simulated.combine(shares * p / (shares @ p)[:, None])
        simulated.p = dict.fromkeys(simulated.parameters(), (shares @ p)[simulated.job.rank])
    starts = {x: x.detach().clone() for x in getattr(simulated, "p", ())}
    simulated.adapt()
    for x, start in starts.items():
        x.detach().copy_(start.double() + (x.double() - start.double()) / simulated.p[x])


def exact_diffusion(simulated):
    simulated.adapt()
    lazy = (np.eye(simulated.job.size) + simulated.matrix()) / 2
    for x in simulated.distinct() if simulated.is_due else ():
        rate = simulated.rate(x)
        kept = simulated.kept(x, c=0, rate=rate)
        p = precise(x)
        mixed = simulated.mixed(p + kept.c * min(rate / kept.rate, 1), lazy)
        kept.c, kept.rate = mixed - p, rate
        assign(x, mixed)


def gradient_tracking(simulated):
    """Between exchanges y still follows the own gradient. An overflow counts as a zero one."""
    simulated.evaluate()
    if simulated.scaler:
        with contextlib.suppress(RuntimeError):  # The loop has done it.
            simulated.scaler.unscale_(simulated.inner)
    own = {x: x.grad for x in simulated.distinct() if x in set(simulated.held())}

    def gradient(x):
        return 0 * precise(x) if x.grad is None else precise(x.grad.to_dense())

    is_finite, offsets, heights = all(gradient(x).isfinite().all() for x in own), {}, []
    for x in own:
        kept, g = simulated.kept(x, y=0 * precise(x), g=0), gradient(x).nan_to_num() * is_finite
        if simulated.is_due:
            kept.y, kept.g = simulated.mixed(kept.y - kept.g + g), g
        offsets[x] = kept.y - kept.g

    def track():
        for x, offset in offsets.items():
            if x.grad is None and not offset.any():
                continue
            y = torch.empty_like(x).copy_(offset + gradient(x))
            x.grad = y.to_sparse(1) if isinstance(simulated.inner, torch.optim.SparseAdam) else y

    def tracked(closure=simulated.closure):
        loss = closure()
        track()
        heights.append(sum((offset * x.detach()).sum() for x, offset in offsets.items()))
        return loss + (heights[-1] - heights[0])

    if simulated.closure:
        simulated.closure = tracked
    else:
        track()
    simulated.adapt()
    for x, g in own.items():
        x.grad = g
    simulated.combine()


def gradient_push(simulated, delay):
    """The mass u = w x goes in shares, which are added `delay` rounds later. Those in flight
    take the values that the loop writes."""
    simulated.evaluate()
    flying = simulated.flying = getattr(simulated, "flying", [])
    for x in simulated.overwritten():
        for weight, masses in flying:
            masses[x] = weight * precise(x)
    w, starts = getattr(simulated, "w", 1), {x: precise(x) for x in simulated.distinct()}
    simulated.adapt()
    for x, start in starts.items():
        assign(x, start + (precise(x) - start) / w)
    if not simulated.is_due:
        return
    shares, rank = simulated.matrix(), simulated.job.rank
    given = shares - np.diag(shares.diagonal())
    masses = {x: simulated.mixed(w * precise(x), given) for x in starts}
    flying.append((float(given[rank] @ simulated.job.gather(w)), masses))
    w *= shares[rank, rank]
    weight, masses = flying.pop(0) if len(flying) > delay else (0, {})
    for x in starts.keys() & masses.keys():
        assign(x, (w * precise(x) + masses[x]) / (w + weight))
    simulated.w = w + weight


def quasi_global_momentum(simulated):
    simulated.evaluate()
    inner, is_sgd = simulated.inner, isinstance(simulated.inner, torch.optim.SGD)
    starts = {x: precise(x) for x in simulated.distinct() if x in set(simulated.held())}
    beta = (inner.param_groups[0]["momentum"] or 0.9) if is_sgd else 0.5
    momenta = [group.get("momentum") for group in inner.param_groups]
    for group in inner.param_groups if is_sgd else ():
        group["momentum"] = 0
    simulated.adapt()
    for group, momentum in zip(inner.param_groups, momenta, strict=True) if is_sgd else ():
        group["momentum"] = momentum
    for x, start in starts.items():
        rate = simulated.rate(x)
        kept = simulated.kept(x, m=0, rate=rate)
        m = kept.m = kept.m * min(kept.rate / rate, 1)
        kept.rate = rate
        g = (start - precise(x)) / rate * (1 if is_sgd else 1 - beta)
        d = g + beta * (g + beta * m if is_sgd and inner.param_groups[0]["nesterov"] else m)
        assign(x, start - rate * d)
    simulated.combine()
    for x, start in starts.items():
        kept = simulated.kept(x)
        kept.m = beta * kept.m + (1 - beta) * (start - precise(x)) / simulated.rate(x)


def _anchored(simulated):
    """Take the inner step, and give the parameters that are due for an outer one. What the loop
    writes to a parameter between steps moves its anchor too."""
    simulated.evaluate()
    pairs = [(x, simulated.kept(x, z=precise(x), m=0)) for x in simulated.distinct()]
    for x, kept in pairs:
        kept.z = kept.z + precise(x) - precise(simulated.left.get(x, x))
    simulated.adapt()
    return pairs if simulated.is_due else []


def diloco(simulated):
    for x, kept in _anchored(simulated):
        kept.z = kept.z if simulated.round else simulated.mixed(kept.z)
        d = kept.z - simulated.mixed(precise(x))
        kept.m = 0.9 * kept.m + d
        kept.z = kept.z - 0.7 * (d + 0.9 * kept.m)
        assign(x, kept.z)


def noloco(simulated):
    for x, kept in _anchored(simulated):
        progress, pull = simulated.mixed(precise(x) - kept.z), simulated.mixed(kept.z) - kept.z
        kept.m = 0.5 * kept.m + 0.7 * progress + 0.7 * pull
        kept.z = kept.z + kept.m
        assign(x, kept.z)


def clipped_gossip(simulated, radius):
    simulated.adapt()
    if not simulated.is_due:
        return
    xs = simulated.distinct()
    own = list(map(precise, xs))
    sums = list(own)
    for weight, theirs in zip(
        simulated.matrix()[simulated.job.rank], simulated.job.gather(own), strict=True
    ):
        differences = [b - a for a, b in zip(own, theirs, strict=True)]
        distance = math.sqrt(sum(each.abs().square().sum() for each in differences))
        factor = weight * radius / max(distance, radius)
        sums = [total + factor * each for total, each in zip(sums, differences, strict=True)]
    for x, total in zip(xs, sums, strict=True):
        assign(x, total)


def _compressed(function, tensor):
    """Complex numbers count as two."""
    if not tensor.is_complex():
        return function(tensor.flatten()).view(tensor.shape)
    return torch.view_as_complex(_compressed(function, torch.view_as_real(tensor)))


def combine_in_bfloat16_and_adapt(simulated):
    simulated.evaluate()
    for x in simulated.distinct() if simulated.is_due else ():
        sent = precise(x)
        if x.element_size() > 2:
            sent = _compressed(lambda v: v.float().bfloat16().double(), sent)
        assign(x, precise(x) + simulated.mixed(sent) - sent)
    simulated.adapt()


def _top_half(v):
    kept = v.abs().sort(descending=True, stable=True).indices[: (len(v) + 1) // 2]
    return torch.zeros_like(v).index_copy(0, kept, v[kept])


def choco_with_top_half(simulated, step_size):
    """It starts with an exact message, and starts again whenever a parameter is new. A write moves
    the public copy, and all start again at the next membership check."""
    for x in simulated.overwritten() & simulated.state_of.keys():
        kept, simulated.is_in_doubt = simulated.kept(x), True
        kept.h, kept.s = precise(x), kept.s + precise(x) - kept.h
    simulated.adapt()
    xs, is_start = simulated.distinct() if simulated.is_due else [], False
    if simulated.is_due and simulated.round % 16 == 0:
        is_start = any(simulated.job.gather(vars(simulated).pop("is_in_doubt", False)))
    if is_start := is_start or any(x not in simulated.state_of for x in xs):
        simulated.state_of.clear()
    for x in xs:
        kept = simulated.kept(x, h=0, s=0)
        q = precise(x) - kept.h
        q = q if is_start else _compressed(_top_half, q)
        kept.h, kept.s = kept.h + q, kept.s + simulated.mixed(q)
        assign(x, precise(x) + step_size * (kept.s - kept.h))


def _in_four_bits(v):
    blocks = torch.nn.functional.pad(v, (0, -len(v) % 64)).view(-1, 64)
    largest = blocks.abs().amax(1, keepdim=True).clamp(min=1e-36)
    scale = (largest.float().view(torch.int32) >> 16 << 16).view(torch.float32) / 49
    levels = (blocks.abs() * 49 / largest).sqrt().round().square().copysign(blocks)
    return (levels * scale).flatten()[: len(v)]


def drift_corrected(simulated):
    """The tracker takes in the first gradient of a step, unless that has overflowed."""
    job, own, slopes, starts = simulated.job, {}, {}, []
    gain = vars(simulated).setdefault("gain", Gain(simulated))
    if simulated.scaler:
        with contextlib.suppress(RuntimeError):  # The loop has done it.
            simulated.scaler.unscale_(simulated.inner)

    def track():
        xs = [x for x in simulated.parameters() if x in set(simulated.held())]
        is_finite = all(x.grad is None or x.grad.to_dense().isfinite().all() for x in xs)
        rate = 1 - 0.8 ** min(max(simulated.backward_runs, 1) / simulated.every, 1)
        weights = simulated.matrix()
        is_peer = weights[job.rank] > 0
        # Each rank has at most one peer, with which it takes the plain mean.
        matrix = (weights > 0) / (weights > 0).sum(axis=1, keepdims=True)
        slabs = {}
        for x in xs:
            kept = simulated.kept(x, t=0 * precise(x), c=0 * precise(x), is_used=False)
            faded = 0.8 * kept.t
            if is_finite:
                g = 0 if x.grad is None else precise(x.grad.to_dense())
                kept.t = kept.t + rate * (g + kept.c - kept.t)
                kept.is_used |= x.grad is not None
            d = 0
            if simulated.is_due:
                sent = _compressed(_in_four_bits, kept.t)
                d = simulated.mixed(sent, matrix) - sent
                kept.is_used = any(np.array(job.gather(kept.is_used))[is_peer])
            kept.t, kept.c = kept.t + d, kept.c + d
            if kept.is_used:
                slopes[x] = kept.c + 4 * d * (not isinstance(simulated.inner, torch.optim.LBFGS))
            given = (kept.t - faded).flatten()
            given = torch.view_as_real(given).flatten() if x.is_complex() else given
            slab = slabs.setdefault(x.dtype.to_real() is torch.float64, [])
            slab.append(torch.nn.functional.pad(given, (0, -len(given) % 64)))
        if simulated.is_due:
            for peer, signs in enumerate(job.gather(gain.signs)):
                if is_peer[peer] and peer != job.rank:
                    gain.compare(gain.signs, signs, 1 / (job.size - 1))
            if gain.applies and is_finite and rate > 0.199 and slabs:
                samples = (every(torch.cat(slab), 1024) for slab in slabs.values())
                gain.signs = max(samples, key=len).sign()

    def tilt():
        for x, slope in slopes.items():
            own[x] = x.grad
            y = torch.empty_like(x).copy_(slope + (0 if x.grad is None else x.grad.to_dense()))
            x.grad = y.to_sparse(1) if isinstance(simulated.inner, torch.optim.SparseAdam) else y

    def untilt():
        while own:
            x, gradient = own.popitem()
            x.grad = gradient

    def tilted(closure=simulated.closure):
        untilt()
        loss = closure()
        if not starts:
            track()
        tilt()
        starts.append(sum((slope * x.detach()).sum() for x, slope in slopes.items()))
        return loss + (starts[-1] - starts[0])

    with gain.applied():
        if job.size > 1 and simulated.closure:
            simulated.closure = tilted
        elif job.size > 1:
            track()
            tilt()
        simulated.adapt()
    untilt()
    simulated.combine()
