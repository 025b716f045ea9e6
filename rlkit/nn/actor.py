"""Everything that acting needs, and nothing that only learning does."""

from typing import Any

from torch import Tensor, nn

from rlkit.nn.distributions import Distribution
from rlkit.nn.mapping import LeafMapping
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.torch_distributions import adapted, masked
from rlkit.nn.trunk import Trunk
from rlkit.spaces import ActionCodec
from rlkit.spaces.columns import nest, pick


class Actor(KeepsSettings):
    """Raw observations in; a distribution, and through `to_env` env actions, out.

    `trunk` normalises, encodes and remembers, `body` holds the hidden layers, and `head` makes the
    distribution. A view, as `rlkit.nn.trunk` describes it, may also hold the rows' `mask`.

    A head may return one of `torch.distributions`. With `adapts`, which the built-in algorithms
    set, it comes out with the methods of rlkit's; otherwise as it is. Either way it obeys the mask.
    """

    _unsaved = ("leaves", "adapts")
    _decisive = ("paths",)
    masks_are_joint = False

    def __init__(
        self, trunk: Trunk, body: nn.Module, head: nn.Module, actions: ActionCodec
    ) -> None:
        super().__init__()
        self.trunk, self.body, self.head = trunk, body, head
        self.paths = tuple(actions.paths)
        self.mappings = nn.ModuleList(LeafMapping(leaf) for leaf in actions.leaves)
        self.leaves, self.adapts = tuple(actions.leaves), False
        self.trained_with_masks = False

    def forward(self, view: Any) -> Any:
        return self.distribution(self.trunk(view), view)

    def distribution(self, features: Tensor, view: Any) -> Any:
        """For a caller that has the trunk's features of `view` already."""
        mask = view.get("mask")
        output = self.head(self.body(features), mask)
        if isinstance(output, Distribution):
            return output
        return (adapted if self.adapts else masked)(output, self.leaves, mask)

    def note_masks(self, width: int) -> None:
        """Remember that it has learnt under masks of so many flags, for `act` and export."""
        vars(self)["trained_with_masks"] = True
        if width != sum(leaf.mask_size for leaf in self.leaves):
            vars(self)["masks_are_joint"] = True

    def to_env(self, act: Any) -> Any:
        pairs = zip(self.mappings, self.paths, strict=True)
        return nest(self.paths, [mapping(pick(act, path)) for mapping, path in pairs])
