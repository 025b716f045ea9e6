"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905).

For a Discrete action, expectations are sums over the options (Christodoulou 2019). Unlike the
paper, actor and critics step at once, so a fault in either loss changes neither. Encoders and
memory are shared, and trained by the critics alone (Yarats et al. 2021). With a `cost_limit`, the
actor maximises a Lagrangian whose multipliers a PID controller tunes (Stooke et al. 2020).

REDQ (Chen et al. 2021, arXiv:2101.05982) and DroQ (Hiraoka et al. 2022, arXiv:2110.02034) are
presets of it: many `updates`, with a large ensemble or with dropout.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import CostActionValues, Distribution, PolicyHead, QEnsemble, Target, uniform_like
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, soft_actor_loss, temperature_loss
from rlkit.policy.registry import Supports, register


@register("sac")
class SAC(BasePolicy):
    """Soft actor-critic: off-policy, for bounded Box and for Discrete actions."""

    supports = Supports(actions=("Box", "Discrete"), value_settings=shared.WITHOUT_ENTROPY)
    includes = (
        *(shared.ACTOR_CRITIC, shared.TARGETS, shared.ENTROPY, shared.CRITICS),
        *(shared.CRITIC_OPTIMIZER, shared.COSTS),
    )

    critic_subset = hyperparameter(
        None, "Critics drawn for each target; by default all", kind=int, low=1, fixed=True
    )
    actor_value = hyperparameter(
        "min", "Of the critics' values, what the actor maximises", choices=("min", "mean")
    )

    def build(self) -> None:
        if (self.critic_subset or 0) > self.num_critics:
            raise ValueError(
                f"critic_subset={self.critic_subset} is more than num_critics={self.num_critics}. "
                "Lower it too."
            )
        self.actor, bodies = self.make_actor(PolicyHead, squash=True)
        bodies = bodies.varied(self.critic_hidden, self.critic_dropout, self.critic_layer_norm)
        size = self.actor.trunk.size
        self.critics = QEnsemble(size, self.action_codec, bodies, self.num_critics)
        self.log_factor = nn.Parameter(torch.zeros(()))
        self.target_trunk = Target(self, "actor.trunk")
        self.target_critics = Target(self, "critics", dropout=self.critic_dropout > 0)
        critics = ["actor.trunk", "critics"]
        if self.limited_costs:
            self.costs = CostActionValues(self.limited_costs, size, self.action_codec, bodies)
            self.target_costs = Target(self, "costs.critics", dropout=self.critic_dropout > 0)
            critics.append("costs")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head", "log_factor")
        self.critic_optimizer = self.make_optimizer(critics=critics)

    def pooled(self, q: Tensor) -> Tensor:
        return q.amin(0) if self.actor_value == "min" else q.mean(0)

    def alpha(self) -> Tensor:
        """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
        return self.temperature * self.log_factor.detach().exp()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.pooled(self.critics(features, distribution.mode())).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        act, probability, log_prob = self.actor(batch.next).outcomes()
        q = self.target_critics(self.target_trunk(batch.next), act)
        if self.critic_subset:
            q = q.index_select(0, uniform_like(q[:, 0, 0]).topk(self.critic_subset).indices)
        soft_values = q.amin(0) - self.alpha() * log_prob
        return bellman_target(batch, (probability * soft_values).sum(1))

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Soft Bellman residual (eq. 5), one value per entry of `q`, `[critic, sample]`."""
        return 0.5 * (q - target).square()

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """Eq. 7, one value per entry of `[sample, outcome]`."""
        return self.alpha() * log_prob - q

    def temperature_loss(self, entropy: Tensor, distribution: Distribution) -> Tensor:
        """Eq. 18 in the logarithm of the temperature, one value per sample."""
        return temperature_loss(
            self.log_factor, entropy, self.target_entropy, distribution, self.coordinate_entropy
        )

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        target = self.td_target(batch)
        features = self.actor.trunk(batch)
        q = self.critics(features, batch.act).squeeze(2)
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)
        loss = metrics["critic_loss"]
        if self.limited_costs:
            target = self.costs.td_target(batch, self.actor, self.target_trunk, self.target_costs)
            metrics |= self.costs.losses(features, batch, target)
            loss = loss + metrics["cost_critic_loss"]
        gradient = self.critic_optimizer.gradient(loss, self.max_grad_norm)
        if with_actor:
            metrics |= self.improve_actor(batch, features.detach())
        self.critic_optimizer.step(gradient, self.lr)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        if self.limited_costs:
            self.target_costs.follow(self.tau)
        return metrics

    def improve_actor(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        distribution = self.actor.distribution(features, batch)
        act, probability, log_prob = distribution.outcomes()
        q = self.pooled(self.critics(features, act))
        if self.limited_costs:
            q = self.costs.penalized(q, self.costs(features, act))
        losses = self.actor_loss(q, log_prob)
        losses, entropy = (probability * losses).sum(1), -(probability * log_prob).sum(1)
        tuning = self.temperature_loss(entropy, distribution) if self.tune_temperature else None
        loss, metrics = soft_actor_loss(batch, losses, entropy, tuning)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {**metrics, "temperature": self.alpha()}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
