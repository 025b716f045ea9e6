"""Heads that take the best action among those that a dataset makes likely, as BCQ does."""

import torch
from torch import Tensor, nn

from rlkit.nn.critics import QEnsemble, ValueNetwork
from rlkit.nn.deterministic import Point
from rlkit.nn.distributions import ActionValues, Categorical
from rlkit.nn.heads import PolicyHead, QHead
from rlkit.nn.mlp import Bodies
from rlkit.nn.noise import normal_like
from rlkit.nn.picking import Picked
from rlkit.spaces import ActionCodec

_LATENT_LIMIT = 0.5
_LOG_STD_RANGE = (-4.0, 15.0)
# Candidates often have values that differ by rounding alone, which each runtime does its own way.
# So each must beat the one before it by this share of its value.
_MARGIN = 1e-5


class LikelyValues(ActionValues):
    """Q-values whose greedy action is one that is likely under `behaviour`. Any may be explored."""

    def __init__(self, values: ActionValues, behaviour: Categorical, threshold: float) -> None:
        super().__init__(values.parts, values.legal, values.shape)
        self.behaviour, probs = behaviour, behaviour.log_probs().exp()
        is_unlikely = probs < threshold * probs.amax(-1, keepdim=True)
        self.scores = self.scores.masked_fill(is_unlikely, -torch.inf)

    def mean_square_logit(self) -> Tensor:
        """Of `behaviour`, over the legal options; `[rows]`."""
        logits = self.restricted(self.behaviour.scores, 0)
        return (logits.square().sum(2) / self.count_legal()).squeeze(1)


class SideBySide(nn.ModuleList):
    """Joins the features that several bodies give for one input."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([body(features) for body in self], dim=1)


class LikelyQHead(nn.Module):
    """For one Discrete action: Q-values, and a model of the data's choice that restricts them.

    It reads two bodies `SideBySide`, each of which gives `in_features`.

    Args:
        threshold: An option is likely if it has at least this share of the likeliest's probability.
    """

    _setting_names = ("threshold",)

    def __init__(self, in_features: int, actions: ActionCodec, threshold: float) -> None:
        super().__init__()
        self.size, self.threshold = in_features, threshold
        self.values, self.behaviour = QHead(in_features, actions), PolicyHead(in_features, actions)

    def forward(
        self, features: Tensor, mask: Tensor | None = None, picked: Picked | None = None
    ) -> LikelyValues:
        values = self.values(features[:, : self.size].contiguous(), mask, picked)
        behaviour = self.behaviour(features[:, self.size :].contiguous(), mask, picked)
        return LikelyValues(values, behaviour, self.threshold)


class ProposalHead(nn.Module):
    """For one bounded Box: a variational autoencoder proposes actions, and a critic picks one.

    It makes its own hidden layers, so it reads the trunk's features. Actions are `[rows, size]`.
    It acts from latents that are drawn once and saved, so its action is a function of the features.

    Args:
        candidates: How many actions are proposed for each row.
        max_perturbation: How far a learnt correction may move each coordinate of a proposal.
    """

    _setting_names = ("max_perturbation",)
    latents: Tensor
    margins: Tensor

    def __init__(
        self,
        in_features: int,
        actions: ActionCodec,
        bodies: Bodies,
        candidates: int,
        max_perturbation: float,
    ) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.shape, self.max_perturbation, latent = leaf.shape, max_perturbation, 2 * leaf.size
        self.critics = QEnsemble(in_features, actions, bodies)
        self.encoder = ValueNetwork(in_features + leaf.size, bodies, 2 * latent)
        self.decoder = ValueNetwork(in_features + latent, bodies, leaf.size)
        self.perturbation = ValueNetwork(in_features + leaf.size, bodies, leaf.size)
        self.register_buffer("latents", _clipped_noise(torch.empty(candidates, latent)))
        self.register_buffer("margins", _MARGIN * torch.arange(candidates), persistent=False)

    def encode(self, features: Tensor, act: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log spread of each action's latent."""
        mean, log_std = self.encoder(torch.cat([features, act], dim=1)).chunk(2, dim=1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)

    def decode(self, features: Tensor, latents: Tensor | None = None) -> Tensor:
        """The actions of those latents; by default, of new ones near the middle of the prior."""
        if latents is None:
            latents = _clipped_noise(self.latents[:1].expand(features.shape[0], -1))
        return self.decoder(torch.cat([features, latents], dim=1)).tanh()

    def perturb(self, features: Tensor, act: Tensor) -> Tensor:
        """The actions after their learnt correction."""
        move = self.perturbation(torch.cat([features, act], dim=1)).tanh()
        return (act + self.max_perturbation * move).clamp(-1, 1)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Point:
        count, latents = self.latents.shape[0], self.latents.expand(features.shape[0], -1, -1)
        each = features.unsqueeze(1).expand(-1, count, -1).flatten(0, 1)
        act = self.perturb(each, self.decode(each, latents.flatten(0, 1)))
        q = self.critics.first_value(each, act).reshape(-1, count)
        best, size = (q - self.margins * q.abs()).argmax(1), act.shape[1]
        act = act.reshape(-1, count, size).gather(1, best.reshape(-1, 1, 1).expand(-1, 1, size))
        return Point(act.squeeze(1), self.shape)


def _clipped_noise(like: Tensor) -> Tensor:
    return normal_like(like).clamp(-_LATENT_LIMIT, _LATENT_LIMIT)
