"""Output layers: from features and a mask to a distribution over actions."""

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.nn import distributions
from rlkit.nn.distributions import ActionValues, Combinations, Distribution, Legal, or_anything
from rlkit.nn.links import linked
from rlkit.nn.mlp import orthogonal
from rlkit.nn.picking import Picked, Pointer
from rlkit.spaces import ActionCodec, ActionLeaf

LOG_STD_RANGE = (-20.0, 2.0)


class ChoiceLayout(nn.Module):
    """Arranges a flat row of options as `[choices, options]`, padding the shorter choices."""

    _unsaved = ("counts",)
    _setting_names = ("counts",)
    index: Tensor
    exists: Tensor

    def __init__(self, leaf: ActionLeaf) -> None:
        super().__init__()
        self.counts, counts = tuple(leaf.counts), np.array(leaf.counts)
        self.grid, self.ragged = (len(counts), int(counts.max())), len(set(leaf.counts)) > 1
        options = np.arange(counts.max())
        exists = options < counts[:, None]
        index = np.where(exists, (counts.cumsum() - counts)[:, None] + options, 0)
        self.register_buffer("index", torch.tensor(index.ravel()), persistent=False)
        self.register_buffer("exists", torch.tensor(exists), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        """`[..., all options]` to `[..., choices, options]`."""
        return (flat.index_select(-1, self.index) if self.ragged else flat).unflatten(-1, self.grid)

    def make_output(self, in_features: int, count: int = 1) -> nn.Linear:
        """The layer that gives `count` numbers for each option."""
        return nn.Linear(in_features, sum(self.counts) * count)

    def score(
        self, output: nn.Module, features: Tensor, picked: Picked | None
    ) -> tuple[Tensor, "ChoiceLayout"]:
        """The flat row that this layer gives, and what arranges it."""
        return output(features), self

    def centered(self, grid: Tensor) -> Tensor:
        """`[..., choices, options]`, less the mean of each choice's options."""
        return grid - (grid * self.exists).sum(-1, keepdim=True) / self.exists.sum(-1, keepdim=True)

    def legal(self, mask: Tensor | None) -> Legal:
        if mask is None:
            return self.exists if self.ragged else None
        if mask.shape[-1] != sum(self.counts):
            return Combinations(mask.bool(), self.counts)
        return or_anything(self(mask.bool()) & self.exists) & self.exists


def layout_for(
    leaf: ActionLeaf, in_features: int, gain: float | None = None
) -> ChoiceLayout | Pointer:
    return ChoiceLayout(leaf) if leaf.among is None else Pointer(in_features, leaf.among, gain)


class _LeafHead(nn.Module):
    _setting_names = ("squash_box", "link")
    link: str | None = None

    def __init__(
        self, in_features: int, leaf: ActionLeaf, squash: bool, log_std: float, gain: float | None
    ) -> None:
        super().__init__()
        self.kind, self.shape, self.squash = leaf.kind, leaf.shape, squash
        if leaf.kind == "choice":
            layout = layout_for(leaf, in_features, gain)
            self.output, self.layout = orthogonal(layout.make_output(in_features), gain), layout
            return
        self.output = orthogonal(nn.Linear(in_features, leaf.size), gain)
        if leaf.kind == "box" and squash:
            self.spread = orthogonal(nn.Linear(in_features, leaf.size), gain)
        elif leaf.kind == "box":
            self.log_std = nn.Parameter(torch.full((leaf.size,), float(log_std)))

    @property
    def squash_box(self) -> bool:
        return self.squash and self.kind == "box"

    def forward(
        self, features: Tensor, mask: Tensor | None, picked: Picked | None = None
    ) -> Distribution:
        if self.kind == "choice":
            scores, layout = self.layout.score(self.output, features, picked)
            return distributions.Categorical(layout(scores), layout.legal(mask), self.shape)
        output = linked(self.output(features), self.link)
        if self.kind == "bits":
            return distributions.Bernoulli(output, self.shape)
        if self.squash:
            log_std = self.spread(features).clamp(*LOG_STD_RANGE)
            return distributions.Squashed(output, log_std, self.shape)
        return distributions.Gaussian(output, self.log_std, self.shape)


class PolicyHead(nn.Module):
    """A distribution for any action space: categorical, Bernoulli and Gaussian parts.

    Args:
        squash: Box actions are the tanh of a Gaussian whose spread depends on the features.
            Otherwise the spread is a free parameter, and the env's action is clipped.
        log_std: The first value of that parameter.
        gain: Of orthogonal initial weights. A small one starts the policy near uniform.
    """

    def __init__(
        self,
        in_features: int,
        actions: ActionCodec,
        squash: bool = False,
        log_std: float = 0.0,
        gain: float | None = None,
    ) -> None:
        super().__init__()
        if squash and log_std:
            raise ValueError("log_std has no effect with squash, whose spread is a layer's output.")
        self.paths, self.spans = tuple(actions.paths), tuple(actions.mask_spans)
        self.leaves = nn.ModuleList(
            _LeafHead(in_features, leaf, squash, log_std, gain) for leaf in actions.leaves
        )

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> Distribution:
        if not self.paths[0]:
            return self.leaves[0](features, mask, picked)
        parts = [
            leaf(features, None if mask is None else mask[:, start:end], picked)
            for leaf, (start, end) in zip(self.leaves, self.spans, strict=True)
        ]
        return distributions.Joint(self.paths, parts)


class QHead(nn.Module):
    """Q-values for each option of each choice (Tavakoli et al. 2018 where there are several).

    It returns `ActionValues`. `dueling` adds a state value to advantages that have mean zero
    (Wang et al. 2016).
    """

    _setting_names = ("outputs",)
    outputs = "values"

    def __init__(self, in_features: int, actions: ActionCodec, dueling: bool = False) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.shape, self.layout = leaf.shape, layout_for(leaf, in_features)
        self.output = self.layout.make_output(in_features)
        self.value = nn.Linear(in_features, 1) if dueling else None

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> ActionValues:
        scores, layout = self.layout.score(self.output, features, picked)
        q = layout(scores)
        if self.value is not None:
            q = layout.centered(q) + self.value(features).unsqueeze(1)
        return ActionValues(q, layout.legal(mask), self.shape)
