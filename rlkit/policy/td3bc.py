"""TD3+BC (Fujimoto and Gu 2021, arXiv:2106.06860): TD3 whose actor stays near the data's actions.

Unlike the paper, actor and critics step at once, so a fault in either loss changes neither.
Encoders and memory are shared, and trained by the critics alone.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import Adam, QEnsemble, Target
from rlkit.nn.deterministic import DeterministicHead
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import weighted_mean
from rlkit.policy.registry import Supports, register


@register("td3bc")
class TD3BC(BasePolicy):
    """TD3 with behavioural cloning: from a dataset, for bounded Box actions."""

    needs_dataset = True
    supports = Supports(actions=("Box",), masks=False)
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY)

    hidden = (256, 256)
    batch_size = 256
    buffer_size = 1_000_000
    normalize_obs = True
    q_weight = hyperparameter(2.5, "Of value against cloning; the paper's alpha")
    tau = hyperparameter(0.005, "How far the targets move in each step of the actor", high=1)
    action_noise = hyperparameter(0.1, "Spread of exploration, for actions scaled to [-1, 1]")
    actor_every = hyperparameter(2, "Gradient steps of the critics for each of the actor", low=1)
    target_noise = hyperparameter(0.2, "Spread of the noise that smooths the target's action")
    target_noise_clip = hyperparameter(0.5, "Bound on that noise", needs="target_noise")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(DeterministicHead)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies)
        self.target_actor, self.target_critics = Target(self, "actor"), Target(self, "critics")
        self.actor_optimizer = Adam(self, "actor.body", "actor.head")
        self.critic_optimizer = Adam(self, "actor.trunk", "critics")

    def explore(self, distribution: Any) -> Tensor:
        return distribution.sample(self.action_noise)

    def log_prob(self, distribution: Any, act: Tensor) -> Tensor:
        return distribution.log_prob(act, self.action_noise)

    def value(self, features: Tensor, distribution: Any) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        actor: Any = self.target_actor.module
        features = actor.trunk(batch.next)
        distribution = actor.distribution(features, batch.next)
        act = distribution.sample(self.target_noise, self.target_noise_clip)
        return batch.rew + batch.discount * self.target_critics(features, act).amin(0).squeeze(1)

    def critic_loss(self, error: Tensor) -> Tensor:
        """Squared error, one value per entry of `error`, which is `[critic, sample]`."""
        return error.square()

    def actor_loss(self, q: Tensor, act: Tensor, data_act: Tensor) -> Tensor:
        """One value per sample. Actions are `[sample, coordinate]`, and `q` values `act`."""
        # In units of the batch's typical value, so that one weight suits any scale of reward.
        weight = self.q_weight / q.detach().abs().mean().clamp_min(1e-6)
        return (act - data_act).square().mean(1) - weight * q

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        error = self.critics(features, batch.act).squeeze(2) - self.td_target(batch)
        critic_loss = weighted_mean(self.critic_loss(error).sum(0), batch)
        metrics = {"critic_loss": critic_loss, "priority": error.abs().mean(0)}
        critic_gradient = self.critic_optimizer.gradient(critic_loss, self.max_grad_norm)
        if with_actor:
            features = features.detach()
            act = self.actor.distribution(features, batch).mode().reshape(len(features), -1)
            q = self.critics.members[0](torch.cat([features, act], dim=1)).squeeze(1)
            losses = self.actor_loss(q, act, batch.act.reshape(act.shape))
            metrics.update(actor_loss=weighted_mean(losses, batch), q=q.mean())
            self.actor_optimizer.minimize(metrics["actor_loss"], self.lr, self.max_grad_norm)
        self.critic_optimizer.step(critic_gradient, self.lr)
        if with_actor:
            self.target_actor.follow(self.tau)
            self.target_critics.follow(self.tau)
        return metrics

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
