"""Quantile regression DQN (Dabney et al. 2018, arXiv:1710.10044).

The loss is the mean over quantiles, where the paper sums. Beyond the paper, by hyperparameters:
double Q-learning, a dueling head, noisy layers, n-step returns and prioritised replay. A
MultiDiscrete action has one branch for each choice, and all branches share one target, the mean of
their quantiles.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import QuantileHead, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, quantile_huber_loss, weighted_mean
from rlkit.policy.registry import Supports, register


@register("qrdqn")
class QRDQN(BasePolicy):
    """Quantile regression DQN: DQN that learns evenly spaced quantiles of the return."""

    explores_with = "epsilon"
    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING, shared.OPTIMIZER)

    num_quantiles = hyperparameter(32, "Quantiles of each action's return", low=1, fixed=True)
    kappa = hyperparameter(1.0, "Errors below this are squared in the loss", low=1e-6)

    def build(self) -> None:
        self.actor, _ = self.make_actor(
            QuantileHead, count=self.num_quantiles, dueling=self.dueling
        )
        self.target = Target(self, "actor")
        self.optimizer = self.make_optimizer("actor")

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """Equally likely returns, `[sample, quantile]`."""
        values, best = greedy_choice(self.target, self.actor if self.double else None, batch.next)
        return bellman_target(batch, values.atoms_of(best).mean(1))

    def td_loss(self, quantiles: Tensor, target: Tensor) -> Tensor:
        """`[sample, choice]`, for `quantiles` of `[sample, choice, quantile]` (eq. 10)."""
        return quantile_huber_loss(quantiles, target.unsqueeze(1), kappa=self.kappa)

    def td_error(self, batch: Batch) -> Tensor:
        return self.td_loss(self.actor(batch).atoms_of(batch.act), self.td_target(batch))

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        quantiles = self.actor(batch).atoms_of(batch.act)
        errors = self.td_loss(quantiles, self.td_target(batch)).mean(1)
        loss = weighted_mean(errors, batch)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"loss": loss, "q": weighted_mean(quantiles.mean((1, 2)), batch), "priority": errors}

    def update_target(self, batch: Batch) -> None:
        self.target.follow()

    def learn(self, batch: Batch) -> dict[str, Any]:
        metrics = self.captured(self.gradient_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        return metrics
