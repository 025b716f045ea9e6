"""Generative adversarial imitation learning (Ho and Ermon 2016, arXiv:1606.03476).

A discriminator learns to tell the demonstrations from the latest rollout, and its confusion is the
reward. The policy learns by PPO's clipped objective, where the paper uses TRPO. The discriminator
has encoders of its own, and sees one observation and its action.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlkit.capture import across
from rlkit.data import Batch, Mixture, ReplayBuffer
from rlkit.nn import Adam, Discriminator, Distribution, Normalizer, PolicyHead, ValueNetwork, View
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import (
    actor_critic_loss,
    advantages_and_returns,
    clipped_surrogate,
    mean_metrics,
    standardize,
)
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


@register("gail")
class GAIL(BasePolicy):
    """Adversarial imitation: on-policy, from demonstrations and an env, for any action space."""

    learner: RolloutLearner
    on_policy = needs_dataset = corrects_lag = True
    supports = Supports(value_settings={"imitation_weight": 0.0, "reward_weight": 1.0})
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.GAUSSIAN),
        shared.CRITIC_OPTIMIZER,
    )

    activation = "tanh"
    max_grad_norm = 0.5
    epochs = hyperparameter(10, "Passes of the policy over each rollout", low=1)
    clip = hyperparameter(0.2, "How far from 1 the probability ratio is rewarded for moving")
    value_weight = hyperparameter(0.5, "Of the critic's loss")
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    discriminator_lr = hyperparameter(1e-3, "Adam's step size for the discriminator")
    discriminator_steps = hyperparameter(4, "Its gradient steps on each rollout", low=1)
    imitation_weight = hyperparameter(1.0, "Of the discriminator's reward")
    reward_weight = hyperparameter(0.0, "Of the env's own reward")

    def build(self) -> None:
        if not self.reward_weight:
            self.keep_env_units("with reward_weight=0 the env's reward is not used")
        self.actor, bodies = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.discriminator = Discriminator(self.observation_codec, self.action_codec, bodies)
        self.return_statistics = Normalizer()
        self.optimizer = self.make_optimizer("actor", critics=["critic"], eps=1e-5)
        self.discriminator_optimizer = Adam(self, "discriminator")

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critic(features).squeeze(1) * self.return_statistics.root_mean_square()

    def discriminator_loss(self, own: Tensor, shown: Tensor) -> Tensor:
        """Cross-entropy, one value per pair of logits. The demonstrations are class 1."""
        return F.softplus(own) + F.softplus(-shown)

    def imitation_reward(self, logit: Tensor) -> Tensor:
        """-log(1 - D). It is positive, so it also pays the policy to keep an episode going."""
        return F.softplus(logit)

    def actor_loss(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        """Clipped surrogate objective, one value per sample."""
        return -clipped_surrogate(ratio, advantage, self.clip)

    def discriminator_step(self, batch: Batch) -> dict[str, Tensor]:
        own, shown = self.discriminator(batch.own), self.discriminator(batch.shown)
        loss = self.discriminator_loss(own, shown).mean()
        self.discriminator_optimizer.minimize(loss, self.discriminator_lr)
        right = (own < 0).float() + (shown > 0).float()
        return {"discriminator_loss": loss, "discriminator_accuracy": right.mean() / 2}

    @torch.no_grad()
    def judge(self, batch: Batch) -> dict[str, Tensor]:
        return {"reward": self.imitation_reward(self.discriminator(batch))}

    def update(self, buffer: object) -> dict[str, float]:
        if not isinstance(buffer, Mixture) or buffer.own is None:
            raise ValueError("GAIL needs demonstrations and an env. Train it with a dataset.")

        def sample(source: ReplayBuffer) -> View:
            slots = source.sample_indices(across.share(self.batch_size))
            obs = self.learner.inputs.frames(source, slots)
            return {"obs": obs, "act": source.gather(slots, "act")}

        step, records = self.captured(self.discriminator_step), []
        for number in range(self.discriminator_steps):
            pair = {"own": sample(buffer.own), "shown": sample(buffer.dataset)}
            if not number:
                self.discriminator.observe(*pair.values())
            records.append(step(pair))
        return mean_metrics(records) | super().update(buffer.own)

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        pairs = {"obs": batch.obs, "act": batch.act}
        batch.imitation = self.learner.evaluate(self.judge, pairs)["reward"]
        of_env = buffer.gather(indices, "rew").reshape(-1) / self.learner.reward_unit
        bonus = batch.rew - of_env  # for curiosity, if that is on
        batch.rew = self.imitation_weight * batch.imitation + self.reward_weight * of_env + bonus
        value, value_next, log_prob = self.learner.assess(batch)
        batch.log_prob = batch.get("log_prob", log_prob)  # stored, if other weights may have acted
        batch.advantage, batch.returns = advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda
        )
        return batch

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        distribution = self.actor.distribution(features, batch)
        ratio = (distribution.log_prob(batch.act) - batch.log_prob).exp()
        actor = self.actor_loss(ratio, standardize(batch.advantage))
        # The discriminator sets the scale of the returns, so values are learnt in units of it.
        target = batch.returns / self.return_statistics.root_mean_square()
        critic = (self.critic(features).squeeze(1) - target).square()
        weights = self.value_weight, self.entropy_weight
        loss, metrics = actor_critic_loss(batch, actor, critic, distribution.entropy(), *weights)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return metrics

    def learn(self, batch: Batch) -> dict[str, float]:
        self.return_statistics.record(batch.returns)
        self.return_statistics.merge()
        columns = "log_prob", "advantage", "returns"
        parts = self.learner.minibatches(batch, *columns, epochs=self.epochs)
        metrics = self.learner.fit(self.gradient_step, parts)
        return {**metrics, "imitation_reward": float(batch.imitation.mean())}
