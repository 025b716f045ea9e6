"""Advantage actor-critic, the synchronous form of Mnih et al. 2016 (arXiv:1602.01783).

Beyond the paper: Adam in place of RMSProp, and generalised advantage estimates, which at the
default `gae_lambda` of 1 are the paper's n-step returns. A gradient can be computed by one copy of
the policy and applied by another, which is all that the asynchronous form adds.
"""

import numpy as np
from torch import Tensor

from rlkit.data import Batch, ReplayBuffer
from rlkit.errors import NonFiniteError
from rlkit.nn import Distribution, PolicyHead, ValueNetwork, View
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families import gradients
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import actor_critic_loss, advantages_and_returns
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


@register("a2c")
class A2C(BasePolicy):
    """Advantage actor-critic: on-policy, for any action space."""

    learner: RolloutLearner
    on_policy = True
    supports = Supports()
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.ONE_PASS),
        shared.CRITIC_OPTIMIZER,
    )

    activation = "tanh"
    lr = 7e-4
    max_grad_norm = 0.5
    rollout_steps = 16
    gae_lambda = 1.0
    value_weight = hyperparameter(0.5, "Of the critic's loss")
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    normalize_advantage = hyperparameter(False, "Standardise the advantages of each rollout")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.optimizer = self.make_optimizer("actor", critics=["critic"], eps=1e-5)

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critic(features).squeeze(1)

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        value, value_next, _ = self.learner.assess(batch)
        batch.advantage, batch.returns = advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda, self.normalize_advantage
        )
        return batch

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """One value per sample."""
        return -log_prob * advantage

    def critic_loss(self, value: Tensor, returns: Tensor) -> Tensor:
        """Squared error, one value per sample."""
        return (value - returns).square()

    def differentiate(self, batch: Batch) -> dict[str, Tensor]:
        """The clipped `gradient`, and metrics."""
        features = self.actor.trunk(batch)
        distribution = self.actor.distribution(features, batch)
        log_prob, value = distribution.log_prob(batch.act), self.value(features, distribution)
        losses = self.actor_loss(log_prob, batch.advantage), self.critic_loss(value, batch.returns)
        weights = self.value_weight, self.entropy_weight
        loss, metrics = actor_critic_loss(batch, *losses, distribution.entropy(), *weights)
        return {"gradient": self.optimizer.gradient(loss, self.max_grad_norm), **metrics}

    def descend(self, batch: View) -> None:
        self.optimizer.step(batch["gradient"], self.lr)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        metrics = self.differentiate(batch)
        self.descend({"gradient": metrics.pop("gradient")})
        return metrics

    def learn(self, batch: Batch) -> dict[str, float]:
        parts = self.learner.minibatches(batch, "advantage", "returns")
        return self.learner.fit(self.gradient_step, parts)

    def compute_gradient(self, buffer: ReplayBuffer) -> tuple[np.ndarray, dict[str, float]]:
        """The flat, clipped gradient for the rollout in `buffer`, and metrics. Nothing changes.

        The array also carries the rollout's statistics of units, for `apply_gradient`.
        """
        if self.batch_size is not None:
            raise ValueError("batch_size has no effect on the gradient of a whole rollout.")
        if self.curiosity:
            raise ValueError(
                "curiosity learns from transitions, which a gradient does not hold. Use update, "
                "and in a run with workers, worker_gradients=False."
            )
        view = self.learner.whole(self.learner.preview(buffer), "advantage", "returns")
        metrics = self.captured(self.differentiate)(view)
        statistics = gradients.statistics_of(self, buffer)
        return gradients.Gradient(metrics.pop("gradient"), statistics), metrics

    def apply_gradient(self, gradient: np.ndarray, buffer: ReplayBuffer | None = None) -> None:
        """One step of the optimiser along what `compute_gradient` gave, here or in a copy.

        The statistics of units come with the gradient, or else from `buffer`, its rollout.

        Raises:
            ValueError: It has another shape, or the policy needs statistics and has had none.
            NonFiniteError: It holds NaN or infinity.
        """
        statistics = getattr(gradient, "statistics", None)
        gradient, shape = np.asarray(gradient, np.float32), (sum(self.optimizer.sizes.values()),)
        if gradient.shape != shape:
            raise ValueError(f"This policy's gradient has shape {shape}, not {gradient.shape}.")
        if not np.isfinite(gradient).all():
            raise NonFiniteError("The gradient holds NaN or infinity. No weights were changed.")
        if buffer is not None:
            statistics = gradients.statistics_of(self, buffer)
        elif statistics is None:
            gradients.check_knows_units(self)
        self.captured(self.descend)({"gradient": gradient})
        self.gradient_steps += 1
        gradients.absorb(self, statistics or gradients.RolloutStatistics())
