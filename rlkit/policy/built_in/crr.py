"""Critic-regularised regression (Wang et al. 2020, arXiv:2006.15134).

Unlike the paper, the critic learns a mean, which needs no range of returns; the actor of a Box is
one Gaussian; and it acts without asking the critic. Encoders and memory are shared, and trained by
the critic alone.

For a Discrete action, expectations are sums over the options, and the critic can take CQL's
penalty, which has the weight 10 in Tianshou. Here it is off by default, as in the paper: where the
data takes all options alike, it divides small advantages by 1 + `penalty_weight`.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, Target
from rlkit.policy import losses, shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register


@register("crr")
class CRR(BasePolicy):
    """Critic-regularised regression: from a dataset, for bounded Box and for Discrete actions."""

    needs_dataset = True
    supports = Supports(actions=("Box", "Discrete"))
    includes = (shared.ACTOR_CRITIC, shared.CRITIC_OPTIMIZER)

    exponential = hyperparameter(True, "Weigh every action, or clone just those with an advantage")
    advantage_scale = hyperparameter(
        1.0, "An action is cloned with weight exp(this x advantage)", needs="exponential"
    )
    max_weight = hyperparameter(20.0, "Bound on that weight", low=1, needs="exponential")
    advantage_samples = hyperparameter(
        4, "The actor's actions that an advantage is measured against", low=1, for_actions="Box"
    )
    penalty_weight = hyperparameter(
        0.0, "How hard values of actions outside the data are lowered", for_actions="Discrete"
    )
    target_every = hyperparameter(100, "Gradient steps between copies to the targets", low=1)

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies, size=1)
        self.target_actor, self.target_critics = Target(self, "actor"), Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, self.critics.clipped(distribution.mode()))[0, :, 0]

    @torch.no_grad()
    def expected_q(
        self, critics: QEnsemble | Target, features: Tensor, distribution: Distribution, count: int
    ) -> Tensor:
        """Under the actor: exact for a Discrete action, and from `count` samples for a Box."""
        if self.critics.discrete:
            return (distribution.outcomes()[1] * critics(features)[0]).sum(1)
        act = self.critics.clipped(torch.cat([distribution.sample() for _ in range(count)]))
        return critics(features.repeat(count, 1), act).reshape(count, -1).mean(0)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        features = self.target_actor.module.trunk(batch.next)
        distribution = self.target_actor.module.distribution(features, batch.next)
        following = self.expected_q(self.target_critics, features, distribution, 1)
        return losses.bellman_target(batch, following)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Half the squared error, one value per entry of `q`, `[critic, sample]`."""
        return 0.5 * (q - target).square()

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """Cloning that the advantage filters (eqs. 3 and 4), one value per sample."""
        if not self.exponential:
            return -log_prob * (advantage > 0).float()
        scaled = self.advantage_scale * advantage
        return losses.advantage_weighted_loss(log_prob, scaled, self.max_weight)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features, act = self.actor.trunk(batch), self.critics.clipped(batch.act)
        distribution = self.actor.distribution(features.detach(), batch)
        q, target = self.critics(features, act).squeeze(2), self.td_target(batch)
        errors = self.critic_loss(q, target)[0]
        if self.critics.discrete and self.penalty_weight:
            legal = distribution.restricted(self.critics(features)[0].unsqueeze(1), -1e30)
            errors = errors + self.penalty_weight * (legal.squeeze(1).logsumexp(1) - q[0])
        metrics = losses.critic_metrics(batch, errors, q - target)

        baseline = self.expected_q(self.critics, features, distribution, self.advantage_samples)
        cloning = self.actor_loss(distribution.log_prob(act), q[0].detach() - baseline)
        metrics.update(actor_loss=losses.weighted_mean(cloning, batch), q=q.mean())

        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        self.actor_optimizer.minimize(metrics["actor_loss"], self.lr, self.max_grad_norm)
        self.critic_optimizer.step(gradient, self.lr)
        return metrics

    def update_target(self, batch: Batch) -> None:
        self.target_actor.follow()
        self.target_critics.follow()

    def learn(self, batch: Batch) -> dict[str, Any]:
        metrics = self.captured(self.gradient_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        return metrics
