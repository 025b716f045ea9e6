"""TD3+BC (Fujimoto and Gu 2021, arXiv:2106.06860): TD3 whose actor stays near the data's actions.

Unlike the paper, actor and critics step at once, so a fault in either loss changes neither.
Encoders and memory are shared, and trained by the critics alone.
"""

from typing import Any

from torch import Tensor

from rlkit.capture import across
from rlkit.data import Batch
from rlkit.nn import DeterministicHead, Distribution, QEnsemble, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import smoothed_value
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, weighted_mean
from rlkit.policy.registry import Supports, register


@register("td3bc")
class TD3BC(BasePolicy):
    """TD3 with behavioural cloning: from a dataset, for bounded Box actions."""

    needs_dataset = True
    explores_with = "action_noise"
    supports = Supports(actions=("Box",), masks=False)
    includes = (
        *(shared.ACTOR_CRITIC, shared.TARGETS, shared.DELAYED_ACTOR, shared.ACTION_NOISE),
        shared.CRITIC_OPTIMIZER,
    )

    actor_every = 2
    normalize_obs = True
    q_weight = hyperparameter(2.5, "Of value against cloning; the paper's alpha")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(DeterministicHead)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.target_actor, self.target_critics = Target(self, "actor"), Target(self, "critics")
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    def td_target(self, batch: Batch) -> Tensor:
        networks = self.target_actor.module, self.target_critics
        value = smoothed_value(*networks, batch.next, self.target_noise, self.target_noise_clip)
        return bellman_target(batch, value)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Squared error, one value per entry of `q`, `[critic, sample]`."""
        return (q - target).square()

    def actor_loss(self, q: Tensor, act: Tensor, data_act: Tensor) -> Tensor:
        """One value per sample. Actions are `[sample, coordinate]`, and `q` values `act`."""
        # In units of the batch's typical value, so that one weight suits any scale of reward.
        weight = self.q_weight / across.mean(q.detach().abs().mean()).clamp_min(1e-6)
        return (act - data_act).square().mean(1) - weight * q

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
        q = self.critics.first_value(features, act)
        loss = weighted_mean(self.actor_loss(q, act, batch.act.reshape(act.shape)), batch)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"actor_loss": loss, "q": q.mean()}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
