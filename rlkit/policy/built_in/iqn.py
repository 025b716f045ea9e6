"""Implicit quantile networks (Dabney et al. 2018, arXiv:1806.06923).

It picks actions by the mean over evenly spaced fractions, where the paper draws them, so its best
action is deterministic. The embedding of a fraction multiplies the last hidden layer, and the loss
is the mean over quantiles. Further hyperparameters and MultiDiscrete actions are as in QR-DQN.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import ImplicitHead, Target, uniform_like
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import (
    bellman_target,
    quantile_huber_loss,
    quantile_midpoints,
    weighted_mean,
)
from rlkit.policy.registry import Supports, register


@register("iqn")
class IQN(BasePolicy):
    """Implicit quantile networks: DQN that learns the whole quantile function of the return."""

    explores_with = "epsilon"
    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING, shared.OPTIMIZER)

    num_quantiles = hyperparameter(8, "Fractions drawn for each sample, and for its target", low=1)
    acting_quantiles = hyperparameter(32, "Fractions behind a Q-value", low=1, fixed=True)
    num_cosines = hyperparameter(64, "Cosines that encode a fraction", low=2, fixed=True)
    kappa = hyperparameter(1.0, "Errors below this are squared in the loss", low=1e-6)

    def build(self) -> None:
        grid = quantile_midpoints(torch.empty(self.acting_quantiles))
        self.actor, _ = self.make_actor(
            ImplicitHead, cosines=self.num_cosines, grid=grid, dueling=self.dueling
        )
        self.target = Target(self, "actor")
        self.optimizer = self.make_optimizer("actor")

    def draw_fractions(self, batch: Batch) -> Tensor:
        """`[sample, quantile]`."""
        return uniform_like(batch.rew.unsqueeze(1).expand(-1, self.num_quantiles))

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """Samples of the return, `[sample, quantile]`."""
        values, best = greedy_choice(self.target, self.actor if self.double else None, batch.next)
        return bellman_target(batch, values.quantiles_of(best, self.draw_fractions(batch)).mean(1))

    def td_loss(self, quantiles: Tensor, target: Tensor, fractions: Tensor) -> Tensor:
        """`[sample, choice]`, for `quantiles` of `[sample, choice, quantile]` (eq. 3)."""
        return quantile_huber_loss(quantiles, target[:, None], fractions[:, None], self.kappa)

    def td_error(self, batch: Batch) -> Tensor:
        fractions = self.draw_fractions(batch)
        quantiles = self.actor(batch).quantiles_of(batch.act, fractions)
        return self.td_loss(quantiles, self.td_target(batch), fractions)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        fractions = self.draw_fractions(batch)
        quantiles = self.actor(batch).quantiles_of(batch.act, fractions)
        errors = self.td_loss(quantiles, self.td_target(batch), fractions).mean(1)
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
