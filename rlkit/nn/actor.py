"""Everything that acting needs, and nothing that only learning does."""

from typing import Any

from torch import Tensor, nn

from rlkit.nn.mapping import LeafMapping
from rlkit.nn.trunk import Trunk
from rlkit.spaces import ActionCodec
from rlkit.spaces.columns import nest, pick


class Actor(nn.Module):
    """Raw observations in; a distribution, and through `to_env` env actions, out.

    `trunk` normalises, encodes and remembers, `body` holds the hidden layers, and `head` makes the
    distribution. A view, as `rlkit.nn.trunk` describes it, may also hold the rows' `mask`.
    """

    def __init__(
        self, trunk: Trunk, body: nn.Module, head: nn.Module, actions: ActionCodec
    ) -> None:
        super().__init__()
        self.trunk, self.body, self.head = trunk, body, head
        self.paths = tuple(actions.paths)
        self.mappings = nn.ModuleList(LeafMapping(leaf) for leaf in actions.leaves)
        self.trained_with_masks = False

    def forward(self, view: Any) -> Any:
        return self.distribution(self.trunk(view), view)

    def distribution(self, features: Tensor, view: Any) -> Any:
        """For a caller that has the trunk's features of `view` already."""
        return self.head(self.body(features), view.get("mask"))

    def to_env(self, act: Any) -> Any:
        pairs = zip(self.mappings, self.paths, strict=True)
        return nest(self.paths, [mapping(pick(act, path)) for mapping, path in pairs])
