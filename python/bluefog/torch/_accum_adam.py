"""AccumAdam, a variant of Adam for the noisy gradients of a single rank's small batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bluefog._arguments import as_count, as_number

__all__ = ["AccumAdam"]


class AccumAdam(Optimizer):
    """Adam whose moments take in the mean gradient of each `window` steps, arXiv 2410.11998.

    A rank's own gradient is noisier than the mean over ranks, which would inflate the second moment
    and so shorten the steps. The paper runs it under `adapt_with_combine`.

    Args:
        params: As for `torch.optim.Adam`, and so are `lr`, `betas`, `eps` and `weight_decay`.
        window: With 1 this is Adam.
        decoupled_weight_decay: Whether the decay is AdamW's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        window: int = 4,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"betas must be a pair, not {betas!r}")
        defaults = {
            "lr": as_number("lr", lr, "[0, inf)"),
            "betas": tuple(as_number("each of betas", beta, "[0, 1)") for beta in betas),
            "eps": as_number("eps", eps, "[0, inf)"),
            "weight_decay": as_number("weight_decay", weight_decay, "[0, inf)"),
            "window": as_count("window", window),
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.to_dense(), group)
        return loss

    def _update(self, x: Tensor, g: Tensor, group: dict[str, Any]) -> None:
        state, lr, window = self.state[x], group["lr"], group["window"]
        beta1, beta2 = group["betas"]
        names = "exp_avg", "exp_avg_sq", "window_mean"
        if not state:
            state.update(step=0, **{name: torch.zeros_like(x) for name in names})
        if group["decoupled_weight_decay"]:
            x.mul_(1 - lr * group["weight_decay"])
        else:
            g = g.add(x, alpha=group["weight_decay"])
        x, g, first, second, mean = (
            torch.view_as_real(t) if t.is_complex() else t for t in (x, g, *map(state.get, names))
        )
        state["step"] += 1
        windows = -(-state["step"] // window)
        scale = second.lerp(g.square(), 1 - beta2).div_(1 - beta2**windows).sqrt_()
        x.addcdiv_(
            first.lerp(g, 1 - beta1), scale.add_(group["eps"]), value=-lr / (1 - beta1**windows)
        )
        mean.add_(g, alpha=1 / window)
        if state["step"] % window == 0:
            first.lerp_(mean, 1 - beta1)
            second.lerp_(mean.square_(), 1 - beta2)
            mean.zero_()
