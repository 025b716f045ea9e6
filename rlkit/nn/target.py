"""Target networks."""

import copy
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlkit.nn.derived import Derived


def _structure(module: nn.Module) -> list[Any]:
    shapes = [tensor.shape for tensor in (*module.parameters(), *module.buffers())]
    return [*((type(layer), layer.extra_repr()) for layer in module.modules()), *shapes]


class Target(Derived):
    """A frozen copy of a network, in evaluation mode. A call of it takes no gradients.

    Args:
        owner: The policy.
        name: The network's dotted path in it, such as "actor.trunk".
        dropout: Its `nn.Dropout` layers still drop units.
    """

    module: Any
    """The copy. Call this for gradients to flow through it to its inputs."""

    def __init__(self, owner: nn.Module, name: str, dropout: bool = False) -> None:
        super().__init__(owner, name)
        self.module, self.dropout = nn.Module(), dropout
        self.refresh()

    def _source(self) -> nn.Module:
        return attrgetter(self.names[0])(self._owner)

    def refresh(self) -> None:
        source = self._source()
        if _structure(source) != _structure(self.module):
            self.module = copy.deepcopy(source).requires_grad_(False)
            self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.eval()
        for layer in self.module.modules() if self.dropout else ():
            if isinstance(layer, nn.Dropout):
                layer.train()
        return self

    @torch.no_grad()
    def forward(self, *args: object) -> Any:
        return self.module(*args)

    @torch.no_grad()
    def follow(self, tau: float | None = None) -> None:
        """Move the weights by the fraction `tau`, or all the way. Statistics are always copied."""
        source = self._source()
        for own, new in zip(self.module.parameters(), source.parameters(), strict=True):
            own.copy_(new if tau is None else own + tau * (new - own))
        for statistic, value in zip(self.module.buffers(), source.buffers(), strict=True):
            statistic.copy_(value)

    @torch.no_grad()
    def restart(self, weights: set[Tensor]) -> None:
        for own, new in zip(self.module.parameters(), self._source().parameters(), strict=True):
            if new in weights:
                own.copy_(new)
