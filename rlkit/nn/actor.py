"""Everything that acting needs, and nothing that only learning does."""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.distributions import Distribution
from rlkit.nn.mapping import Action, LeafMapping, action_features, action_size
from rlkit.nn.mlp import output_size
from rlkit.nn.picking import candidates_in
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.torch_distributions import adapted, masked
from rlkit.nn.trunk import Trunk, View
from rlkit.spaces import ActionCodec, nest, pick


class Actor(KeepsSettings):
    """Raw observations in; a distribution, and through `to_env` env actions, out.

    `trunk` normalises, encodes and remembers, `body` holds the hidden layers, and `head` makes the
    distribution. `BasePolicy.make_actor` builds one.

    A head may return one of `torch.distributions`. With `adapts`, which the built-in algorithms
    set, it comes out with the methods of rlkit's; otherwise as it is. Either way it obeys the mask.
    """

    _unsaved = ("leaves", "adapts")
    _setting_names = ("paths",)
    per_learner = ("trained_with_masks", "masks_are_joint")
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

    @property
    def body_size(self) -> int:
        """The number of features that `body` gives, and `head` reads."""
        example = next(self.parameters()).new_zeros(2, self.trunk.actor_size)
        return output_size(self.body, example, "The body", "")

    @property
    def action_size(self) -> int:
        """The number of features that `action_features` gives."""
        return action_size(self.leaves)

    def forward(self, view: View) -> Any:
        trunk = self.trunk
        features = trunk.advance(view)[0] if trunk.has_critic_only else trunk(view)
        return self.distribution(features, view)

    def distribution(self, features: Tensor, view: View) -> Any:
        """For a caller that has the trunk's features of `view` already."""
        mask = view.get("mask")
        picks = self.trunk.picks
        picked = [candidates_in(features, picks, view["obs"])] if picks else []
        if picks or self.trunk.has_critic_only:
            features = features[:, : self.trunk.actor_size].contiguous()
        output = self.head(self.body(features), mask, *picked)
        if isinstance(output, Distribution):
            return output
        return (adapted if self.adapts else masked)(output, self.leaves, mask)

    def note_masks(self, width: int) -> None:
        """Remember any masks of so many flags that it has learnt under, for `act` and export."""
        if not width:
            return
        vars(self)["trained_with_masks"] = True
        if width != sum(leaf.mask_size for leaf in self.leaves):
            vars(self)["masks_are_joint"] = True

    def action_features(self, act: Action) -> Tensor:
        """Own actions as a network's input, `[rows, features]`, with choices one-hot."""
        return torch.cat(action_features(self.mappings, self.paths, act), dim=1)

    def to_env(self, act: Action) -> Any:
        """The env's actions for the policy's own."""
        pairs = zip(self.mappings, self.paths, strict=True)
        return nest(self.paths, [mapping(pick(act, path)) for mapping, path in pairs])
