"""Conservative Q-learning, CQL(H) (Kumar et al. 2020, arXiv:2006.04779), on a soft actor-critic.

The penalty has a fixed weight, and targets have no entropy term. For a Box, its log-sum-exp is
estimated from uniform actions and the actor's. For a Discrete action it is exact, and there is an
actor too, where the paper builds on QR-DQN. Actor and critics step at once. Encoders and memory
are shared, and trained by the critics alone.

The squared error is halved, as in the paper's eq. 4. The authors' code leaves out the half, so a
`penalty_weight` of 5 is its `min_q_weight` of 10, one of the two that they advise for MuJoCo. That
code also samples the actor at the next state, which estimates the same integral at more cost.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, Squashed, Target, uniform_like
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, soft_actor_loss, temperature_loss
from rlkit.policy.registry import Supports, register


@register("cql")
class CQL(BasePolicy):
    """Conservative Q-learning: from a dataset, for bounded Box and for Discrete actions."""

    needs_dataset = True
    supports = Supports(actions=("Box", "Discrete"), value_settings={"penalty_weight": 0.0})
    includes = (shared.ACTOR_CRITIC, shared.TARGETS, shared.ENTROPY, shared.CRITIC_OPTIMIZER)

    penalty_weight = hyperparameter(5.0, "How hard values of actions outside the data are lowered")
    penalty_samples = hyperparameter(
        10, "Uniform actions in the penalty, and as many of the actor's", low=1, for_actions="Box"
    )

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead, squash=True)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.log_factor = nn.Parameter(torch.zeros(()))
        self.target_trunk = Target(self, "actor.trunk")
        self.target_critics = Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head", "log_factor")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def alpha(self) -> Tensor:
        """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
        return self.temperature * self.log_factor.detach().exp()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        act, probability, _ = self.actor(batch.next).outcomes()
        q = self.target_critics(self.target_trunk(batch.next), act).amin(0)
        return bellman_target(batch, (probability * q).sum(1))

    def soft_maximum(self, features: Tensor, distribution: Any) -> Tensor:
        """The log of the sum, or integral, of exp(Q) over legal actions: `[critic, sample]`."""
        if self.critics.discrete:
            q = self.critics(features).unsqueeze(2)
            return distribution.restricted(q, -1e30).squeeze(2).logsumexp(2)
        count, (rows, size) = self.penalty_samples, distribution.mean.shape
        with torch.no_grad():
            mean, log_std = (x.repeat(count, 1) for x in (distribution.mean, distribution.log_std))
            own, _, log_prob = Squashed(mean, log_std, (size,)).outcomes()
            act = torch.cat([own, 2 * uniform_like(own) - 1])
            log_density = torch.cat([log_prob, torch.full_like(log_prob, -size * math.log(2))])
        # Importance sampling (appendix F): each action counts inversely to its density.
        q = self.critics(features.repeat(2 * count, 1), act) - log_density
        return q.reshape(-1, 2 * count, rows).logsumexp(1) - math.log(2 * count)

    def critic_loss(self, q: Tensor, target: Tensor, soft_maximum: Tensor) -> Tensor:
        """Eq. 4, one value per entry of `q`, which is `[critic, sample]`."""
        return 0.5 * (q - target).square() + self.penalty_weight * (soft_maximum - q)

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """One value per entry of `[sample, outcome]`."""
        return self.alpha() * log_prob - q

    def temperature_loss(self, entropy: Tensor, distribution: Distribution) -> Tensor:
        return temperature_loss(
            self.log_factor, entropy, self.target_entropy, distribution, self.coordinate_entropy
        )

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        target, features = self.td_target(batch), self.actor.trunk(batch)
        distribution = self.actor.distribution(features.detach(), batch)
        q = self.critics(features, batch.act).squeeze(2)
        soft_maximum = self.soft_maximum(features, distribution)
        losses = self.critic_loss(q, target, soft_maximum).sum(0)
        metrics = critic_metrics(batch, losses, q - target)

        act, probability, log_prob = distribution.outcomes()
        losses = self.actor_loss(self.critics(features.detach(), act).amin(0), log_prob)
        losses, entropy = (probability * losses).sum(1), -(probability * log_prob).sum(1)
        tuning = self.temperature_loss(entropy, distribution) if self.tune_temperature else None
        loss, of_actor = soft_actor_loss(batch, losses, entropy, tuning)

        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        self.critic_optimizer.step(gradient, self.lr)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        metrics.update(temperature=self.alpha(), penalty=(soft_maximum - q).mean(), q=q.mean())
        return metrics | of_actor

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
