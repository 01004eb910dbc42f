"""ResNet-50 and GPT-2 with random weights, in plain torch: the kit for GPUs has no other library.

Each has a miniature for rehearsals on CPUs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from timing import WORLD
from trainers import Loss, MakeOptimizer


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        fits = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if fits else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x), inplace=True)


def resnet(depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> nn.Module:
    layers = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.before_attention(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        )
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.after_attention(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT2(nn.Module):
    def __init__(
        self, depth: int = 12, width: int = 768, words: int = 50257, context: int = 1024
    ) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, width))
        self.positions = nn.Parameter(0.01 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        """A row of logits for each token."""
        x = self.blocks(functional.embedding(tokens, self.words) + self.positions)
        return functional.linear(x.flatten(0, 1), self.words)


class Task(NamedTuple):
    #: The same on every rank.
    model: nn.Module
    make_optimizer: MakeOptimizer
    #: On a batch that differs from rank to rank.
    loss: Loss


def _cross_entropy(inputs: Tensor, labels: Tensor) -> Loss:
    """A GPU computes in bfloat16 if it can. The parameters are float32."""
    is_mixed = inputs.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)

    def loss(model: nn.Module) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=is_mixed):
            return functional.cross_entropy(model(inputs), labels)

    return loss


def images(device: torch.device) -> Task:
    is_small = device.type == "cpu"
    torch.manual_seed(0)
    with device:
        model = resnet((1, 1), 8) if is_small else resnet()
        torch.manual_seed(1 + WORLD.rank)
        inputs = torch.randn((4, 3, 32, 32) if is_small else (64, 3, 224, 224))
        labels = torch.randint(1000, (len(inputs),))
    model = model.to(memory_format=torch.channels_last)
    loss = _cross_entropy(inputs.contiguous(memory_format=torch.channels_last), labels)
    return Task(model, partial(torch.optim.SGD, lr=0.01, momentum=0.9), loss)


def text(device: torch.device) -> Task:
    is_small = device.type == "cpu"
    torch.manual_seed(0)
    with device:
        model = GPT2(2, 64, 1000, 16) if is_small else GPT2()
        torch.manual_seed(1 + WORLD.rank)
        tokens = torch.randint(len(model.words), (8, len(model.positions) + 1))
    loss = _cross_entropy(tokens[:, :-1], tokens[:, 1:].flatten())
    return Task(model, partial(torch.optim.AdamW, lr=1e-4), loss)


TASKS: dict[str, Callable[[torch.device], Task]] = {"GPT-2": text, "ResNet-50": images}
