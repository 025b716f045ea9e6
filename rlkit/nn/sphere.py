"""Layers whose features and weights stay on the unit sphere (Lee et al. 2025, arXiv:2502.15280)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_SHIFT = 3.0


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-16).rsqrt()


class SphereLinear(nn.Linear):
    """No bias, and each unit's incoming weights have length 1. `gain` starts a factor for each."""

    def __init__(self, in_features: int, out_features: int, gain: float | None = None) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.gain = None if gain is None else nn.Parameter(torch.full((out_features,), gain))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(_unit(nn.init.orthogonal_(self.weight)))

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        return output if self.gain is None else output * self.gain


@torch.no_grad()
def to_sphere(module: nn.Module) -> None:
    """After an optimiser's step: bring the weights of each `SphereLinear` back to length 1."""
    for layer in module.modules():
        if isinstance(layer, SphereLinear) and layer.weight.requires_grad:
            layer.weight.copy_(_unit(layer.weight))


class _Block(nn.Module):
    """Moves its input towards what two layers make of it, by a learnt share of the way."""

    def __init__(self, width: int, share: float, between: Sequence[nn.Module]) -> None:
        super().__init__()
        self.widen = nn.Sequential(SphereLinear(width, 4 * width, (2 * width) ** -0.5), *between)
        self.narrow = SphereLinear(4 * width, width)
        # Stored at the size of the other weights, so that one step size suits them all.
        self.share = nn.Parameter(torch.full((width,), width**-0.5))
        self.factor = share * math.sqrt(width)

    def forward(self, x: Tensor) -> Tensor:
        y = _unit(self.narrow(self.widen(x) + 1e-8))
        return _unit(x + self.factor * self.share * (y - x))


class Sphere(nn.Module):
    """SimbaV2's hidden layers. `between` makes those in the middle of a block, for their width."""

    def __init__(
        self, in_features: int, width: int, blocks: int, between: Callable[[int], list[nn.Module]]
    ) -> None:
        super().__init__()
        self.embed = SphereLinear(in_features + 1, width, math.sqrt(2 / width))
        share = 1 / (blocks + 1)
        self.blocks = nn.Sequential(
            *(_Block(width, share, between(4 * width)) for _ in range(blocks))
        )

    def forward(self, x: Tensor) -> Tensor:
        # With a constant beside them, inputs that differ only in length stay apart.
        x = torch.cat([x, torch.full_like(x[..., :1], _SHIFT)], -1)
        return self.blocks(_unit(self.embed(_unit(x))))


class SphereOutput(nn.Module):
    """SimbaV2's output layers: two linear ones with a gain between them, and a bias."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.mix = SphereLinear(in_features, in_features, 1.0)
        self.output = SphereLinear(in_features, out_features)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.mix(x)) + self.bias
