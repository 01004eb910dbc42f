"""`AccumAdam` by itself."""

import pytest
import torch

from bluefog.torch import AccumAdam


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_window_of_one_is_adam(kind, dtype):
    torch.manual_seed(0)
    theirs = torch.randn(5, dtype=dtype, requires_grad=True)
    ours = theirs.detach().clone().requires_grad_()
    options = {"lr": 0.1, "weight_decay": 0.2}
    optimizers = {
        theirs: kind([theirs], **options),
        ours: AccumAdam(
            [ours], **options, window=1, decoupled_weight_decay=kind is torch.optim.AdamW
        ),
    }
    for gradient in torch.randn(9, 5, dtype=dtype):
        for x, optimizer in optimizers.items():
            x.grad = gradient.clone()
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"window": 0}, "window must be at least 1, not 0"),
        ({"lr": -1}, r"lr must be in \[0, inf\), not -1"),
        ({"betas": (0.9, 1)}, r"betas must be in \[0, 1\), not 1"),
        ({"betas": (0.9,)}, "betas must be a pair"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(ValueError, match=message):
        AccumAdam([torch.zeros(1)], **setting)
