"""Advantage actor-critic, the synchronous form of Mnih et al. 2016 (arXiv:1602.01783).

Beyond the paper: Adam in place of RMSProp, and generalised advantage estimates, which at the
default `gae_lambda` of 1 are the paper's n-step returns. A gradient can be computed by one copy of
the policy and applied by another, which is all that the asynchronous form adds.
"""

from typing import Any

import numpy as np
from torch import Tensor

from rlkit.data import Batch
from rlkit.errors import NonFiniteError
from rlkit.nn import Adam, ValueNetwork
from rlkit.policy import shared, units
from rlkit.policy.base import BasePolicy
from rlkit.policy.families import policy_gradients
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.learner import mean_metrics
from rlkit.policy.losses import policy_gradient_loss, standardize
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import assess_rollout, one_pass, read_rollout, whole_rollout
from rlkit.policy.views import check_learnable


@register("a2c")
class A2C(BasePolicy):
    """Advantage actor-critic: on-policy, for any action space."""

    on_policy = True
    supports = Supports()
    includes = (shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.ONE_PASS)

    activation = "tanh"
    lr = 7e-4
    max_grad_norm = 0.5
    rollout_steps = 16
    gae_lambda = 1.0
    value_weight = hyperparameter(0.5, "Of the critic's loss")
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    normalize_advantage = hyperparameter(False, "Standardise the advantages of each rollout")

    def build(self) -> None:
        self.actor, bodies = policy_gradients.make_actor(self)
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.optimizer = Adam(self, "actor", "critic", eps=1e-5)

    def value(self, features: Tensor, distribution: Any) -> Tensor:
        return self.critic(features).squeeze(1)

    def process_fn(self, batch: Batch, buffer: Any, indices: np.ndarray) -> Batch:
        value, value_next, _ = assess_rollout(self, batch)
        advantage, batch.returns = policy_gradients.advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda
        )
        batch.advantage = standardize(advantage) if self.normalize_advantage else advantage
        return batch

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """One value per sample."""
        return policy_gradient_loss(log_prob, advantage)

    def critic_loss(self, value: Tensor, returns: Tensor) -> Tensor:
        """Squared error, one value per sample."""
        return (value - returns).square()

    def differentiate(self, batch: Batch) -> dict[str, Tensor]:
        """The clipped `gradient`, and metrics."""
        loss, metrics = policy_gradients.actor_critic_loss(self, batch)
        return {"gradient": self.optimizer.gradient(loss, self.max_grad_norm), **metrics}

    def descend(self, batch: Any) -> None:
        self.optimizer.step(batch["gradient"], self.lr)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        metrics = self.differentiate(batch)
        self.descend({"gradient": metrics.pop("gradient")})
        return metrics

    def learn(self, batch: Batch) -> dict[str, float]:
        step = self.captured(self.gradient_step)
        records = [step(part) for part in one_pass(self, batch, "advantage", "returns")]
        self.gradient_steps += len(records)
        return mean_metrics(records)

    def compute_gradient(self, buffer: Any) -> tuple[np.ndarray, dict[str, float]]:
        """The flat, clipped gradient for the rollout in `buffer`, and metrics. Nothing changes."""
        check_learnable(self, buffer)
        if self.batch_size is not None:
            raise ValueError("batch_size has no effect on the gradient of a whole rollout.")
        if self.curiosity:
            raise ValueError(
                "curiosity learns from transitions, which a gradient does not hold. Use update, "
                "and in a run with workers, worker_gradients=False."
            )
        batch, slots = read_rollout(self, buffer)
        units.scale_rewards(self, batch, observe=False)
        view = whole_rollout(self, self.process_fn(batch, buffer, slots), "advantage", "returns")
        metrics = self.captured(self.differentiate)(view)
        return metrics.pop("gradient"), metrics

    def apply_gradient(self, gradient: np.ndarray) -> None:
        """One step of the optimiser along what `compute_gradient` gave, here or in a copy."""
        gradient, shape = np.asarray(gradient, np.float32), tuple(self.optimizer.first.shape)
        if gradient.shape != shape:
            raise ValueError(f"This policy's gradient has shape {shape}, not {gradient.shape}.")
        if not np.isfinite(gradient).all():
            raise NonFiniteError("The gradient holds NaN or infinity. No weights were changed.")
        self.captured(self.descend)({"gradient": gradient})
        self.gradient_steps += 1
