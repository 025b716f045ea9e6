"""Truncated quantile critics (Kuznetsov et al. 2020, arXiv:2005.04269).

SAC whose critics learn quantiles of the return. Targets pool those of all critics and drop the
highest, against overestimation. Unlike the paper, there are by default two critics of 256-256, not
five of 512-512-512, and actor and critics step at once, so a fault in either loss changes neither.
Encoders and memory are shared, and trained by the critics alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import (
    bellman_target,
    critic_metrics,
    quantile_huber_loss,
    soft_actor_loss,
    temperature_loss,
)
from rlkit.policy.registry import Supports, register


def truncate(quantiles: Tensor, dropped: int) -> Tensor:
    """Pools `[critic, sample, quantile]`, sorts, and drops the highest `dropped` per critic."""
    critics, _, count = quantiles.shape
    pooled = quantiles.transpose(0, 1).flatten(1)
    return pooled.sort(dim=1).values[:, : critics * (count - dropped)]


@register("tqc")
class TQC(BasePolicy):
    """Truncated quantile critics: off-policy, for bounded Box actions."""

    supports = Supports(actions=("Box",), masks=False, value_settings=shared.WITHOUT_ENTROPY)
    includes = (
        *(shared.ACTOR_CRITIC, shared.TARGETS, shared.ENTROPY, shared.CRITICS),
        shared.CRITIC_OPTIMIZER,
    )

    num_quantiles = hyperparameter(25, "Of the return, in each critic", low=1, fixed=True)
    dropped_quantiles = hyperparameter(2, "How many per critic the targets leave out", fixed=True)

    def build(self) -> None:
        if self.dropped_quantiles >= self.num_quantiles:
            raise ValueError(
                f"dropped_quantiles={self.dropped_quantiles} leaves none of the "
                f"num_quantiles={self.num_quantiles} to learn from. Drop fewer."
            )
        self.actor, bodies = self.make_actor(PolicyHead, squash=True)
        bodies = bodies.varied(self.critic_hidden, self.critic_dropout, self.critic_layer_norm)
        size, outputs = self.actor.trunk.size, self.num_quantiles
        self.critics = QEnsemble(size, self.action_codec, bodies, self.num_critics, outputs)
        self.log_factor = nn.Parameter(torch.zeros(()))
        self.target_trunk = Target(self, "actor.trunk")
        self.target_critics = Target(self, "critics", dropout=self.critic_dropout > 0)
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head", "log_factor")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def alpha(self) -> Tensor:
        """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
        return self.temperature * self.log_factor.detach().exp()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, distribution.mode()).mean((0, 2))

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """`[sample, kept quantile]`."""
        act, _, log_prob = self.actor(batch.next).outcomes()
        quantiles = self.target_critics(self.target_trunk(batch.next), act)
        soft_values = truncate(quantiles, self.dropped_quantiles) - self.alpha() * log_prob
        return bellman_target(batch, soft_values)

    def critic_loss(self, quantiles: Tensor, target: Tensor) -> Tensor:
        """`[critic, sample]`, from `quantiles`, `[critic, sample, quantile]`."""
        return quantile_huber_loss(quantiles, target)

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """One value per sample. `q` is the mean of all quantiles, with none dropped."""
        return self.alpha() * log_prob - q

    def temperature_loss(self, entropy: Tensor, distribution: Distribution) -> Tensor:
        return temperature_loss(
            self.log_factor, entropy, self.target_entropy, distribution, self.coordinate_entropy
        )

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        target = self.td_target(batch)
        features = self.actor.trunk(batch)
        quantiles = self.critics(features, batch.act)
        error = quantiles.mean(2) - target.mean(1)
        metrics = critic_metrics(batch, self.critic_loss(quantiles, target).mean(0), error)
        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        if with_actor:
            metrics |= self.improve_actor(batch, features.detach())
        self.critic_optimizer.step(gradient, self.lr)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        return metrics

    def improve_actor(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        distribution = self.actor.distribution(features, batch)
        act, _, log_prob = distribution.outcomes()
        q, entropy = self.critics(features, act).mean((0, 2)), -log_prob.squeeze(1)
        losses = self.actor_loss(q, -entropy)
        tuning = self.temperature_loss(entropy, distribution) if self.tune_temperature else None
        loss, metrics = soft_actor_loss(batch, losses, entropy, tuning)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {**metrics, "temperature": self.alpha()}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
