"""Advantage-weighted actor-critic (Nair et al. 2020, arXiv:2006.09359).

For a Discrete action, expectations are sums over the options. Unlike the paper, weights are
bounded, not normalised over the batch, and actor and critics step at once. Encoders and memory
are shared, and trained by the critics alone.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import (
    advantage_weighted_loss,
    bellman_target,
    critic_metrics,
    weighted_mean,
)
from rlkit.policy.registry import Supports, register


@register("awac")
class AWAC(BasePolicy):
    """Advantage-weighted actor-critic: from a dataset, for bounded Box and Discrete actions."""

    needs_dataset = True
    supports = Supports(actions=("Box", "Discrete"))
    includes = (shared.ACTOR_CRITIC, shared.TARGETS, shared.CRITIC_OPTIMIZER)

    advantage_scale = hyperparameter(1.0, "An action is cloned with weight exp(this x advantage)")
    max_weight = hyperparameter(100.0, "Bound on that weight", low=1)

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.target_trunk = Target(self, "actor.trunk")
        self.target_critics = Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        act = self.critics.clipped(distribution.mode())
        return self.critics(features, act).amin(0).squeeze(1)

    @torch.no_grad()
    def expected_q(
        self, critics: QEnsemble | Target, features: Tensor, distribution: Distribution
    ) -> Tensor:
        """Under the actor: exact for a Discrete action, and from one sample for a Box."""
        if self.critics.discrete:
            return (distribution.outcomes()[1] * critics(features).amin(0)).sum(1)
        act = self.critics.clipped(distribution.sample())
        return critics(features, act).amin(0).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        features, distribution = self.target_trunk(batch.next), self.actor(batch.next)
        following = self.expected_q(self.target_critics, features, distribution)
        return bellman_target(batch, following)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Squared error, one value per entry of `q`, `[critic, sample]`."""
        return (q - target).square()

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Advantage-weighted cloning, one value per sample."""
        return advantage_weighted_loss(log_prob, self.advantage_scale * advantage, self.max_weight)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features, act = self.actor.trunk(batch), self.critics.clipped(batch.act)
        q, target = self.critics(features, act).squeeze(2), self.td_target(batch)
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)

        features = features.detach()
        distribution = self.actor.distribution(features, batch)
        advantage = q.detach().amin(0) - self.expected_q(self.critics, features, distribution)
        actor_loss = weighted_mean(self.actor_loss(distribution.log_prob(act), advantage), batch)

        critic_gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        self.actor_optimizer.minimize(actor_loss, self.lr, self.max_grad_norm)
        self.critic_optimizer.step(critic_gradient, self.lr)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        return {**metrics, "actor_loss": actor_loss, "q": q.mean()}

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
