"""Noisy layers (Fortunato et al. 2018, arXiv:1706.10295): exploration by noise on the weights.

A layer keeps no noise between calls, so there is none to reset, save or copy.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit.nn.context import set_to
from rlkit.nn.noise import normal_like

_exploring = ContextVar("exploring", default=False)


def exploring(on: bool) -> AbstractContextManager[None]:
    """While on, noisy layers give each row noise of its own, even in evaluation mode."""
    return set_to(_exploring, on)


class NoisyLinear(nn.Module):
    """Factorised Gaussian noise of learned spread, around the weights of `layer`.

    In training mode all rows of a call share one draw. In evaluation mode there is no noise,
    unless `exploring`.
    """

    def __init__(self, layer: nn.Linear, std: float) -> None:
        super().__init__()
        self.sizes = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        spread = std / layer.in_features**0.5
        self.weight_std = nn.Parameter(torch.full_like(layer.weight, spread))
        self.bias_std = nn.Parameter(torch.full_like(layer.bias, spread))

    def forward(self, x: Tensor) -> Tensor:
        if _exploring.get():
            before, after = self._factors(x.shape[0], *[1] * (x.ndim - 2))
            # The same as noise on the weights, without a matrix for each row.
            noise = after * F.linear(x * before, self.weight_std, self.bias_std)
            return F.linear(x, self.weight, self.bias) + noise
        if not self.training:
            return F.linear(x, self.weight, self.bias)
        before, after = self._factors()
        weight = self.weight + self.weight_std * after.unsqueeze(1) * before
        return F.linear(x, weight, self.bias + self.bias_std * after)

    def _factors(self, *rows: int) -> tuple[Tensor, ...]:
        noise = normal_like(self.bias.new_zeros(*rows, sum(self.sizes)))
        return (noise.sign() * noise.abs().sqrt()).split(list(self.sizes), -1)


def make_noisy(parents: list[nn.Module], std: float) -> None:
    """Replace the linear layers among the direct children of these modules."""
    for parent in parents:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, NoisyLinear(child, std))


def noise_per_row(module: nn.Module) -> int:
    """How many normal numbers one exploring pass through `module` takes."""
    return sum(sum(layer.sizes) for layer in module.modules() if isinstance(layer, NoisyLinear))
