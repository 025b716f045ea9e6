"""Quantile regression DQN (Dabney et al. 2018, arXiv:1710.10044).

The loss is the mean over quantiles, where the paper sums. Beyond the paper, by hyperparameters:
double Q-learning, a dueling head, noisy layers, n-step returns and prioritised replay. A
MultiDiscrete action has one branch for each choice, and all branches share one target, the mean of
their quantiles.
"""

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import Adam, Target
from rlkit.nn.return_heads import QuantileHead
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families import q_learning
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import quantile_huber_loss, weighted_mean
from rlkit.policy.registry import Supports, register


@register("qrdqn")
class QRDQN(BasePolicy):
    """Quantile regression DQN: DQN that learns evenly spaced quantiles of the return."""

    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING)

    num_quantiles = hyperparameter(32, "Quantiles of each action's return", low=1, fixed=True)
    kappa = hyperparameter(1.0, "Errors below this are squared in the loss", low=1e-6)

    explore = q_learning.explore
    log_prob = q_learning.log_prob
    value = q_learning.value
    update_target = q_learning.update_target
    learn = q_learning.learn

    def build(self) -> None:
        self.actor, _ = self.make_actor(
            QuantileHead, count=self.num_quantiles, dueling=self.dueling
        )
        self.target = Target(self, "actor")
        self.optimizer = Adam(self, "actor")

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """Equally likely returns, `[sample, quantile]`."""
        following, best = q_learning.look_ahead(self, batch)
        future = following.atoms_of(best).mean(1)
        return batch.rew.unsqueeze(1) + batch.discount.unsqueeze(1) * future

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
