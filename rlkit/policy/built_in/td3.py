"""TD3 (Fujimoto et al. 2018, arXiv:1802.09477), and DDPG (Lillicrap et al. 2016, arXiv:1509.02971).

TD3 is DDPG with three additions, each a hyperparameter here, so `DDPG` only turns them off. Its
noise is Gaussian unless `ou_noise` is set. Unlike the papers, actor and critics step at once, so a
fault in either loss changes neither. Encoders and memory are shared, and trained by the critics
alone (Yarats et al. 2021).
"""

import math
from typing import Any

from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import DeterministicHead, Distribution, OrnsteinUhlenbeck, QEnsemble, Target
from rlkit.nn.trunk import NOISE, View
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import smoothed_value
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, weighted_mean
from rlkit.policy.registry import Supports, register


@register("td3")
class TD3(BasePolicy):
    """Twin delayed deep deterministic policy gradient: off-policy, for bounded Box actions."""

    explores_with = "action_noise"
    supports = Supports(actions=("Box",), masks=False)
    includes = (
        *(shared.ACTOR_CRITIC, shared.TARGETS, shared.DELAYED_ACTOR, shared.ACTION_NOISE),
        shared.CRITIC_OPTIMIZER,
    )

    actor_every = 2
    ou_noise = hyperparameter(False, "Ornstein-Uhlenbeck noise: it lingers", fixed=True)
    ou_theta = hyperparameter(0.15, "Share of it that fades per step", high=1, needs="ou_noise")
    num_critics = hyperparameter(2, "Targets take the lowest of their values", low=1, fixed=True)

    def build(self) -> None:
        self.actor, bodies = self.make_actor(DeterministicHead)
        if self.ou_noise:
            self.actor.trunk.add_state(NOISE, (math.prod(self.action_space.shape or ()),))
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies, self.num_critics)
        self.target_actor, self.target_critics = Target(self, "actor"), Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def acting_distribution(self, features: Tensor, view: View) -> Distribution:
        point = self.actor.distribution(features, view)
        if not (self.ou_noise and NOISE in view.get("state", ())):
            return point
        return OrnsteinUhlenbeck(point, view["state"][NOISE], self.ou_theta)

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    def td_target(self, batch: Batch) -> Tensor:
        networks = self.target_actor.module, self.target_critics
        value = smoothed_value(*networks, batch.next, self.target_noise, self.target_noise_clip)
        return bellman_target(batch, value)

    def td_error(self, batch: Batch) -> Tensor:
        """`[sample, critic]`."""
        q = self.critics(self.actor.trunk(batch), batch.act).squeeze(2)
        return (q - self.td_target(batch)).T

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Squared error, one value per entry of `q`, `[critic, sample]`."""
        return (q - target).square()

    def actor_loss(self, q: Tensor) -> Tensor:
        """One value per sample, from the first critic's value of the actor's action."""
        return -q

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        q, target = self.critics(features, batch.act).squeeze(2), self.td_target(batch)
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)
        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        if with_actor:
            metrics |= self.improve_actor(batch, features.detach())
        self.critic_optimizer.step(gradient, self.lr)
        if with_actor:
            self.target_actor.follow(self.tau)
            self.target_critics.follow(self.tau)
        return metrics

    def improve_actor(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        act = self.actor.distribution(features, batch).mode().reshape(len(features), -1)
        loss = weighted_mean(self.actor_loss(self.critics.first_value(features, act)), batch)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"actor_loss": loss}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)


@register("ddpg")
class DDPG(TD3):
    """Deep deterministic policy gradient: off-policy, for bounded Box actions."""

    num_critics = 1
    actor_every = 1
    target_noise = 0.0
