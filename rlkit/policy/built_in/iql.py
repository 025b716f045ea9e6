"""Implicit Q-learning (Kostrikov et al. 2021, arXiv:2110.06169).

No action outside the data is ever valued. Unlike the paper, all networks step at once, from the
same weights; the mean of a Box action is clipped, not squashed; and rewards are scaled by their
typical size, not by the range of returns.
Encoders and memory are shared, and trained by the critics alone.

The authors' offline runs lower the actor's rate to 0 along a cosine, and their fine-tuning does
not. Here it is constant, since any run may be resumed or go on online, where a rate of 0 would
leave the actor as it is. `lr="cosine:3e-4,0", critic_lr=3e-4` is their decay.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, Target, ValueNetwork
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


@register("iql")
class IQL(BasePolicy):
    """Implicit Q-learning: from a dataset, for bounded Box and for Discrete actions."""

    needs_dataset = True
    supports = Supports(actions=("Box", "Discrete"))
    includes = (shared.ACTOR_CRITIC, shared.TARGETS, shared.CRITIC_OPTIMIZER)

    expectile = hyperparameter(0.7, "From the data's mean action (0.5) to its best (1)", high=1)
    advantage_scale = hyperparameter(3.0, "An action is cloned with weight exp(this x advantage)")
    max_weight = hyperparameter(100.0, "Bound on that weight", low=1)

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.state_value = ValueNetwork(self.actor.trunk.size, bodies)
        self.target_critics = Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head")
        self.critic_optimizer = self.make_optimizer(
            critics=["actor.trunk", "critics", "state_value"]
        )

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.state_value(features).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        following = self.state_value(self.actor.trunk(batch.next)).squeeze(1)
        return bellman_target(batch, following)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Squared error, one value per entry of `q`, `[critic, sample]`."""
        return (q - target).square()

    def value_loss(self, advantage: Tensor) -> Tensor:
        """Expectile regression of the state value on Q, one value per sample."""
        return (self.expectile - (advantage < 0).float()).abs() * advantage.square()

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Advantage-weighted cloning, one value per sample."""
        return advantage_weighted_loss(log_prob, self.advantage_scale * advantage, self.max_weight)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features, act = self.actor.trunk(batch), self.critics.clipped(batch.act)
        q, target = self.critics(features, act).squeeze(2), self.td_target(batch)
        value = self.state_value(features).squeeze(1)
        advantage = self.target_critics(features, act).amin(0).squeeze(1) - value
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)
        value_loss = weighted_mean(self.value_loss(advantage), batch)
        log_prob = self.actor.distribution(features.detach(), batch).log_prob(act)
        actor_loss = weighted_mean(self.actor_loss(log_prob, advantage.detach()), batch)

        loss = metrics["critic_loss"] + value_loss
        gradient = self.critic_optimizer.gradient(loss, self.max_grad_norm)
        self.actor_optimizer.minimize(actor_loss, self.lr, self.max_grad_norm)
        self.critic_optimizer.step(gradient, self.lr)
        self.target_critics.follow(self.tau)
        return metrics | {"value_loss": value_loss, "actor_loss": actor_loss, "value": value.mean()}

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
