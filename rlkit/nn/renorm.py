"""Batch renormalisation (Ioffe 2017, arXiv:1702.03275)."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from rlkit.capture import across
from rlkit.nn.context import set_to
from rlkit.nn.mlp import ACTIVATIONS, MLP, output_size

MAX_RATIO, MAX_SHIFT = 3.0, 5.0

_frozen: ContextVar[bool] = ContextVar("frozen", default=False)


def running_statistics() -> AbstractContextManager[None]:
    """Evaluation mode for every `BatchRenorm`. A captured step may not call `eval()` itself."""
    return set_to(_frozen, True)


class BatchRenorm(nn.Module):
    """Batch normalisation of `[rows, features]` for the first `warmup` batches.

    After them, a bounded correction that has no gradient brings the output to what the running
    statistics would give, so that training and evaluation agree.
    """

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(self, size: int, momentum: float, warmup: int, eps: float = 1e-3) -> None:
        super().__init__()
        self.momentum, self.warmup, self.eps = momentum, warmup, eps
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        running_scale = (self.running_var + self.eps).rsqrt()
        if not self.training or _frozen.get():
            return (x - self.running_mean) * (running_scale * self.weight) + self.bias
        mean = across.mean(x.mean(0))
        centred = x - mean
        var = across.mean((centred * centred).mean(0))
        scale = (var + self.eps).rsqrt()
        with torch.no_grad():
            warm = self.batches >= self.warmup
            ratio = (running_scale / scale).clamp(1 / MAX_RATIO, MAX_RATIO)
            shift = ((mean - self.running_mean) * running_scale).clamp(-MAX_SHIFT, MAX_SHIFT)
            ratio, shift = torch.where(warm, ratio, 1.0), torch.where(warm, shift, 0.0)
            # The optimiser refuses a batch that overflows, but only after this layer has seen it.
            for old, new in ((self.running_mean, mean), (self.running_var, var)):
                old.copy_(torch.where(var.isfinite(), old + self.momentum * (new - old), old))
            self.batches.add_(1)
        return centred * (scale * ratio * self.weight) + (shift * self.weight + self.bias)


def renormalized(body: nn.Module, in_features: int, momentum: float, warmup: int) -> nn.Sequential:
    """`body` with a `BatchRenorm` on its input and output and, if an MLP, after each activation."""
    layers, size = nn.Sequential(BatchRenorm(in_features, momentum, warmup)), in_features
    if not isinstance(body, MLP):
        size = output_size(body, torch.zeros(2, in_features), "`network`", "")
        return layers.extend([body, BatchRenorm(size, momentum, warmup)])
    for layer in body:
        layers.append(layer)
        size = getattr(layer, "out_features", size)
        if type(layer) in ACTIVATIONS.values():
            layers.append(BatchRenorm(size, momentum, warmup))
    return layers
