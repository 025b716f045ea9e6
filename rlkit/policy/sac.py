"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905).

For a Discrete action, expectations are sums over the options (Christodoulou 2019). Unlike the
paper, actor and critics step at once, so a fault in either loss changes neither. Encoders and
memory are shared, and trained by the critics alone (Yarats et al. 2021).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import Adam, PolicyHead, QEnsemble, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import weighted_mean
from rlkit.policy.registry import Supports, register


@register("sac")
class SAC(BasePolicy):
    """Soft actor-critic: off-policy, for bounded Box and for Discrete actions."""

    supports = Supports(
        actions=("Box", "Discrete"), value_settings={"temperature": 0.0, "tune_temperature": False}
    )
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY)

    hidden = (256, 256)
    batch_size = 256
    buffer_size = 1_000_000
    tau = hyperparameter(0.005, "How far the targets move to the critics in each step", high=1)
    temperature = hyperparameter(1.0, "Weight of entropy; tuning learns a factor on it")
    tune_temperature = hyperparameter(True, "Steer the entropy towards target_entropy")
    target_entropy = hyperparameter(
        None,
        "By default -1 for each Box coordinate, or 0.4 of a uniform choice's",
        kind=float,
        low=-math.inf,
        needs="tune_temperature",
    )

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead, squash=True)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.log_factor = nn.Parameter(torch.zeros(()))
        self.target_trunk, self.target_critics = (
            Target(self, "actor.trunk"),
            Target(self, "critics"),
        )
        self.actor_optimizer = Adam(self, "actor.body", "actor.head", "log_factor")
        self.critic_optimizer = Adam(self, "actor.trunk", "critics")

    def alpha(self) -> Tensor:
        return self.temperature * self.log_factor.detach().exp()

    def value(self, features: Tensor, distribution: Any) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        act, probability, log_prob = self.actor(batch.next).outcomes()
        q = self.target_critics(self.target_trunk(batch.next), act).amin(0)
        # `discount` is 0 after a termination only: a truncated episode still has a future.
        return batch.rew + batch.discount * (probability * (q - self.alpha() * log_prob)).sum(1)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Soft Bellman residual (eq. 5), one value per entry of `q`, `[critic, sample]`."""
        return 0.5 * (q - target).square()

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """Eq. 7, one value per entry of `[sample, outcome]`."""
        return self.alpha() * log_prob - q

    def temperature_loss(self, entropy: Tensor, distribution: Any) -> Tensor:
        """Eq. 18 in the logarithm of the temperature, one value per sample."""
        target: Any = self.target_entropy
        if target is None and self.critics.discrete:
            target = 0.4 * distribution.count_legal().squeeze(1).log()
        elif target is None:
            target = -math.prod(distribution.shape)
        return self.log_factor * (entropy.detach() - target)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        target = self.td_target(batch)
        features = self.actor.trunk(batch)
        q = self.critics(features, batch.act).squeeze(2)
        critic_loss = weighted_mean(self.critic_loss(q, target).sum(0), batch)

        features = features.detach()
        distribution = self.actor.distribution(features, batch)
        act, probability, log_prob = distribution.outcomes()
        losses = self.actor_loss(self.critics(features, act).amin(0), log_prob)
        actor_loss = total = weighted_mean((probability * losses).sum(1), batch)
        entropy = -(probability * log_prob).sum(1)
        if self.tune_temperature:
            total = total + weighted_mean(self.temperature_loss(entropy, distribution), batch)

        critic_gradient = self.critic_optimizer.gradient(critic_loss, self.max_grad_norm)
        self.actor_optimizer.minimize(total, self.lr, self.max_grad_norm)
        self.critic_optimizer.step(critic_gradient, self.lr)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "entropy": entropy.mean(),
            "temperature": self.alpha(),
            "priority": (q - target).abs().mean(0),
        }

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
