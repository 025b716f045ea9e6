"""`ActionCodec`'s mapping in PyTorch, so that it is captured and exported with the network."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn.precision import KeepsFloat64, beside, in_float64
from rlkit.nn.readers import OneHot
from rlkit.spaces import ActionLeaf, Path, pick
from rlkit.spaces.tensors import torch_dtype

Action = Tensor | Batch | dict[str, Any]
"""A policy's own actions, `[rows, *shape]`, nested as their space is."""
_CONSTANTS = {"choice": ("start",), "bits": (), "box": ("center", "scale", "low", "high")}


class LeafMapping(KeepsFloat64):
    """From a policy's own action to the env's, for one leaf."""

    _setting_names = ("kind", "start", "low", "high")
    start: Tensor
    center: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, leaf: ActionLeaf) -> None:
        super().__init__()
        self.kind, self.size = leaf.kind, leaf.mask_size or leaf.size
        self.dtype = torch_dtype(leaf.dtype)  # callers cast to a wide unsigned one at the end
        if leaf.kind == "choice":
            self.one_hot = OneHot(leaf.counts)
        elif leaf.kind == "box":
            self.integer = leaf.integer
        for name in _CONSTANTS[leaf.kind]:
            self.register_buffer(name, torch.tensor(getattr(leaf, name)), persistent=False)

    def forward(self, act: Tensor) -> Tensor:
        if self.kind == "choice":
            act = act + self.start
        elif self.kind == "box":
            act = self._scaled(act)
        return act.to(self.dtype)

    def _scaled(self, act: Tensor) -> Tensor:
        act = self.center + self.scale * in_float64(act)
        act = act.round() if self.integer else act
        return torch.minimum(torch.maximum(act, self.low), self.high)

    def beyond_bounds(self, act: Tensor) -> Tensor:
        """What the bounds of a Box cut off an own action."""
        scale = torch.where(self.scale == 0, 1, self.scale)
        low, high = (
            beside(((x - self.center) / scale).float(), act) for x in (self.low, self.high)
        )
        return (act - high).relu() - (low - act).relu()

    def features(self, act: Tensor) -> Tensor:
        """An action as a network's input. Own actions that the env cannot tell apart are equal."""
        if self.kind == "box":
            own = (self._scaled(act) - self.center) / torch.where(self.scale == 0, 1, self.scale)
            act = beside(own.float(), act)
        act = act.unsqueeze(1) if act.ndim == 1 else act.flatten(1)
        return self.one_hot(act) if self.kind == "choice" else act.float()


def action_size(leaves: Iterable[ActionLeaf]) -> int:
    """The total width of what `action_features` gives."""
    return sum(leaf.mask_size or leaf.size for leaf in leaves)


def action_features(mappings: Iterable[Any], paths: Iterable[Path], act: Action) -> list[Tensor]:
    """Each leaf of `act` as a network's input, by its `LeafMapping`."""
    return [each.features(pick(act, path)) for each, path in zip(mappings, paths, strict=True)]
