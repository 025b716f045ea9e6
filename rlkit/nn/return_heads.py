"""Output layers that give each action a distribution of returns, and act on its mean."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.distributions import ActionValues, Legal
from rlkit.nn.heads import layout_for
from rlkit.nn.picking import Picked
from rlkit.spaces import ActionCodec


class ActionReturns(ActionValues):
    """Q-values, with the `atoms` behind them: `[rows, choices, options, atoms]`."""

    def __init__(self, q: Tensor, legal: Legal, shape: tuple[int, ...], atoms: Tensor) -> None:
        super().__init__(q, legal, shape)
        self.atoms = atoms

    def atoms_of(self, act: Tensor) -> Tensor:
        """`[rows, choices, atoms]`."""
        return _chosen(self.atoms, self._flat(act))


class ImplicitReturns(ActionValues):
    """Q-values, with a function from fractions to the quantiles behind them."""

    def __init__(
        self, q: Tensor, legal: Legal, shape: tuple[int, ...], quantiles: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(q, legal, shape)
        self.quantiles = quantiles

    def quantiles_of(self, act: Tensor, fractions: Tensor) -> Tensor:
        """`[rows, choices, count]`, for `fractions` of `[rows, count]`."""
        return _chosen(self.quantiles(fractions), self._flat(act))


class ProposedReturns(ImplicitReturns):
    """Implicit returns, with the steps of the staircase that stands for them in each row.

    Attributes:
        widths: The steps' probabilities, `[rows, count]`; `log_widths` are their logarithms.
        ends: The fractions between the steps, `[rows, count - 1]`.
        midpoints: Those at which the steps take their quantiles, without gradients.
    """

    log_widths: Tensor
    widths: Tensor
    ends: Tensor
    midpoints: Tensor


def _chosen(atoms: Tensor, options: Tensor) -> Tensor:
    index = options.long()[:, :, None, None].expand(-1, -1, 1, atoms.shape[-1])
    return atoms.gather(2, index).squeeze(2)


class _AtomHead(nn.Module):
    """`count` outputs for each option. `dueling` is that of `QHead`, for each of them."""

    _setting_names = ("outputs", "grid")

    def __init__(self, in_features: int, actions: ActionCodec, count: int, dueling: bool) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.shape, self.layout, self.count = leaf.shape, layout_for(leaf, in_features), count
        self.output = self.layout.make_output(in_features, count)
        self.value = nn.Linear(in_features, count) if dueling else None

    def atoms(self, features: Tensor, picked: Picked | None = None) -> Tensor:
        """`[..., choices, options, count]`. It is given `picked` only where the action picks."""
        flat, layout = self.layout.score(self.output, features, picked)
        atoms = layout(flat.unflatten(-1, (-1, self.count)).transpose(-1, -2))
        if self.value is not None:
            atoms = layout.centered(atoms) + self.value(features)[..., None, None]
        return atoms.movedim(-3, -1)

    def _atoms(self, features: Tensor, picked: Picked | None) -> Tensor:
        return self.atoms(features) if picked is None else self.atoms(features, picked)

    def _legal(self, mask: Tensor | None, picked: Picked | None) -> Legal:
        layout: Any = self.layout
        return (layout if picked is None else picked[layout.among]).legal(mask)


class QuantileHead(_AtomHead):
    """`count` equally likely returns for each option, which `atoms_of(act)` gives."""

    outputs = "quantiles"

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> ActionReturns:
        quantiles = self._atoms(features, picked)
        return ActionReturns(quantiles.mean(-1), self._legal(mask, picked), self.shape, quantiles)


class CategoricalHead(_AtomHead):
    """For each option, the logits of the returns in `support`, which `atoms_of(act)` gives."""

    outputs = "logits"
    support: Tensor

    def __init__(
        self, in_features: int, actions: ActionCodec, support: Tensor, dueling: bool
    ) -> None:
        super().__init__(in_features, actions, len(support), dueling)
        self.register_buffer("support", support)

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> ActionReturns:
        logits = self._atoms(features, picked)
        q = (logits.softmax(-1) * self.support).sum(-1)
        return ActionReturns(q, self._legal(mask, picked), self.shape, logits)


class _CosineHead(_AtomHead):
    """Quantiles at any fractions, whose embedded cosines multiply the features."""

    frequencies: Tensor

    def __init__(self, in_features: int, actions: ActionCodec, cosines: int, dueling: bool) -> None:
        super().__init__(in_features, actions, 1, dueling)
        self.embedding = nn.Sequential(nn.Linear(cosines, in_features), nn.ReLU())
        self.register_buffer("frequencies", math.pi * torch.arange(cosines), persistent=False)

    def cosines(self, fractions: Tensor) -> Tensor:
        return (fractions.unsqueeze(-1) * self.frequencies).cos()

    def quantiles(
        self, features: Tensor, fractions: Tensor, picked: Picked | None = None
    ) -> Tensor:
        """`[rows, choices, options, count]`, for `fractions` of `[rows, count]`."""
        mixed = features.unsqueeze(1) * self.embedding(self.cosines(fractions))
        return self._atoms(mixed, picked).squeeze(-1).movedim(1, -1)


class ImplicitHead(_CosineHead):
    """Quantiles at any fractions, which `quantiles_of(act, fractions)` gives.

    A Q-value is the mean of the quantiles at the fractions `grid`.
    """

    outputs = "implicit quantiles"
    grid: Tensor

    def __init__(
        self, in_features: int, actions: ActionCodec, cosines: int, grid: Tensor, dueling: bool
    ) -> None:
        super().__init__(in_features, actions, cosines, dueling)
        self.register_buffer("grid", self.cosines(grid), persistent=False)

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> ImplicitReturns:
        if picked is None:
            # What follows the product is linear, so the mean embedding gives the mean quantile.
            q = self.atoms(features * self.embedding(self.grid).mean(0)).squeeze(-1)
            quantiles = partial(self.quantiles, features)
        else:
            mixed = features.unsqueeze(1) * self.embedding(self.grid)
            q = self.atoms(mixed, picked).mean(1).squeeze(-1)
            quantiles = partial(self.quantiles, features, picked=picked)
        return ImplicitReturns(q, self._legal(mask, picked), self.shape, quantiles)


class FractionHead(_CosineHead):
    """Quantiles as in `ImplicitHead`, and a layer `proposal` that cuts [0, 1] into `count` steps.

    A Q-value is the sum of the quantiles at the steps' `midpoints`, times their `widths`. The
    distribution has those, `log_widths`, and the `ends` between the steps, which start even. No
    gradient of theirs reaches the features.
    """

    outputs = "proposed quantiles"
    running_sum: Tensor

    def __init__(
        self, in_features: int, actions: ActionCodec, cosines: int, count: int, dueling: bool
    ) -> None:
        super().__init__(in_features, actions, cosines, dueling)
        self.proposal = nn.Sequential(nn.Linear(in_features, count), nn.LogSoftmax(1))
        for weight in self.proposal.parameters():
            nn.init.zeros_(weight)
        # A product is native for any count, and `cumsum` only for a small one.
        self.register_buffer("running_sum", torch.ones(count, count).triu(), persistent=False)

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> ProposedReturns:
        log_widths = self.proposal(features.detach())
        widths = log_widths.exp()
        ends = widths @ self.running_sum
        midpoints = (ends - widths / 2).detach()
        quantiles = partial(self.quantiles, features, picked=picked)
        q = (quantiles(midpoints) * widths[:, None, None]).sum(-1)
        returns = ProposedReturns(q, self._legal(mask, picked), self.shape, quantiles)
        returns.log_widths, returns.widths = log_widths, widths
        returns.ends, returns.midpoints = ends[:, :-1], midpoints
        return returns
