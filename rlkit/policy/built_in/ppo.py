"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

Beyond the paper, each by a hyperparameter: value clipping, dual clipping (Ye et al. 2020),
advantages recomputed in each epoch (Andrychowicz et al. 2021), an early stop on KL divergence,
a critic that reads the global state of an env with many agents (MAPPO, Yu et al. 2022), values
that are learnt less their mean, gradients that are clipped for actor and critic apart, and limits
on costs (PID Lagrangian, Stooke et al. 2020).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.data import Batch, ReplayBuffer
from rlkit.nn import (
    CentralCritic,
    CostValues,
    Distribution,
    Normalizer,
    PolicyHead,
    ValueNetwork,
    View,
)
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import (
    actor_critic_loss,
    advantages_and_returns,
    clipped_surrogate,
    standardize,
)
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


@register("ppo")
class PPO(BasePolicy):
    """Proximal policy optimisation: on-policy, for any action space."""

    learner: RolloutLearner
    on_policy = corrects_lag = True
    supports = Supports()
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.GAUSSIAN),
        *(shared.CRITIC_OPTIMIZER, shared.COSTS),
    )
    _setting_names = ("center_returns",)  # it changes what the critic's weights mean

    activation = "tanh"
    max_grad_norm = 0.5
    epochs = hyperparameter(10, "Passes over each rollout", low=1)
    clip = hyperparameter(0.2, "How far from 1 the probability ratio is rewarded for moving")
    dual_clip = hyperparameter(None, "Largest ratio charged to a bad action", kind=float, low=1)
    value_clip = hyperparameter(None, "How far a value is rewarded for moving", kind=float)
    target_kl = hyperparameter(None, "An update stops at 1.5 times this divergence", kind=float)
    value_weight = hyperparameter(0.5, "Of the critic's loss")
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    normalize_advantage = hyperparameter(True, "Standardise advantages in each minibatch")
    recompute_advantage = hyperparameter(False, "Estimate advantages anew before each epoch")
    normalize_returns = hyperparameter(False, "Learn values in units of the returns", fixed=True)
    center_returns = hyperparameter(
        False, "Learn values less their mean", fixed=True, needs="normalize_returns"
    )
    clip_apart = hyperparameter(
        False, "max_grad_norm holds for actor and critic each", needs="max_grad_norm"
    )
    central_critic = hyperparameter(False, "The critic also reads the global state", fixed=True)
    state_space = hyperparameter(None, "Of that state; a run fills it in", needs="central_critic")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        size = self.actor.trunk.size
        if self.central_critic:
            self.critic: Any = CentralCritic(size, bodies, self.state_space, self.normalize_obs)
        else:
            self.critic = ValueNetwork(size, bodies)
        self.return_statistics = Normalizer()
        critics = ["critic"]
        if self.limited_costs:
            self.costs = CostValues(self.limited_costs, size, bodies)
            critics.append("costs")
        self.optimizer = self.make_optimizer("actor", critics=critics, eps=1e-5)

    def critic_units(self) -> tuple[Tensor, Tensor]:
        """The value that the critic's output 0 stands for, and the size of its unit."""
        mean, var = self.return_statistics.mean, self.return_statistics.var
        if not self.center_returns:
            return torch.zeros_like(mean).float(), self.return_statistics.root_mean_square()
        # Returns that hardly differ must not be blown up to a spread of 1.
        return mean.float(), (var + 1e-4 * mean.square() + 1e-30).sqrt().float()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        offset, scale = self.critic_units()
        return self.critic(features).squeeze(1) * scale + offset

    def critic_input(self, features: Tensor, view: View) -> Tensor | None:
        return self.critic.join(features, view) if self.central_critic else features

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        value, value_next, log_prob = self.learner.assess(batch)
        batch.log_prob = batch.get("log_prob", log_prob)  # stored, if other weights may have acted
        self.estimate_advantages(batch, value, value_next)
        offset, scale = map(float, self.critic_units())
        batch.value = (value - offset) / scale
        return batch

    def estimate_advantages(self, batch: Batch, value: np.ndarray, value_next: np.ndarray) -> None:
        batch.advantage, batch.returns = advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda
        )

    def actor_loss(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        """Clipped surrogate objective (eq. 7), one value per sample."""
        objective = clipped_surrogate(ratio, advantage, self.clip)
        if self.dual_clip is not None:
            floor = self.dual_clip * advantage
            objective = torch.where(advantage < 0, torch.maximum(objective, floor), objective)
        return -objective

    def critic_loss(self, value: Tensor, old_value: Tensor, returns: Tensor) -> Tensor:
        """Squared error, one value per sample."""
        loss = (value - returns).square()
        if self.value_clip is not None:
            clipped = old_value + (value - old_value).clamp(-self.value_clip, self.value_clip)
            loss = torch.maximum(loss, (clipped - returns).square())
        return loss

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        distribution = self.actor.distribution(features, batch)
        log_ratio = distribution.log_prob(batch.act) - batch.log_prob
        ratio = log_ratio.exp()
        offset, scale = self.critic_units()
        advantage = batch.advantage
        if self.limited_costs:
            advantage = self.costs.penalized(advantage, batch.cost_advantage)
        advantage = advantage / scale
        advantage = standardize(advantage) if self.normalize_advantage else advantage
        value = self.critic(self.critic_input(features, batch)).squeeze(1)

        actor = self.actor_loss(ratio, advantage)
        critic = self.critic_loss(value, batch.value, (batch.returns - offset) / scale)
        weights = self.value_weight, self.entropy_weight
        loss, metrics = actor_critic_loss(batch, actor, critic, distribution.entropy(), *weights)
        if self.limited_costs:
            metrics |= self.costs.losses(features, batch)
            loss = loss + self.value_weight * metrics["cost_critic_loss"]
            loss = loss + self.costs.range_loss(self.actor, distribution)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm, self.clip_apart)
        clipped = ((ratio - 1).abs() > self.clip).float().mean()
        return {**metrics, "kl": (ratio - 1 - log_ratio).mean(), "clip_fraction": clipped}

    def passes(self, batch: Batch) -> Iterator[View]:
        """The minibatches of all epochs."""
        columns = "log_prob", "value", "advantage", "returns"

        def recomputing() -> Iterator[View]:
            for epoch in range(self.epochs):
                if epoch:
                    self.estimate_advantages(batch, *self.learner.assess(batch)[:2])
                    self.learner.assess_costs(batch)
                yield from self.learner.minibatches(batch, *columns)

        if self.recompute_advantage:
            return recomputing()
        return self.learner.minibatches(batch, *columns, epochs=self.epochs)

    def learn(self, batch: Batch) -> dict[str, float]:
        if self.normalize_returns:
            self.return_statistics.record(batch.returns)
            self.return_statistics.merge()
        until = None if self.target_kl is None else lambda last: last["kl"] > 1.5 * self.target_kl
        metrics = self.learner.fit(self.gradient_step, self.passes(batch), until)
        if self.central_critic:  # only now, so that all of an update sees the same inputs
            self.critic.observe(batch)
        return metrics
