"""Deep Q-learning (Mnih et al. 2015, doi:10.1038/nature14236).

Beyond the paper: Adam, and by hyperparameters double Q-learning (van Hasselt et al. 2016), a
dueling head, noisy layers, n-step returns and prioritised replay. A MultiDiscrete action has one
branch of Q-values for each choice, and all branches share one target (Tavakoli et al. 2018).
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import QHead, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.losses import bellman_target, huber, weighted_mean
from rlkit.policy.registry import Supports, register


@register("dqn")
class DQN(BasePolicy):
    """Deep Q-learning: off-policy, for Discrete and MultiDiscrete actions."""

    explores_with = "epsilon"
    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING, shared.OPTIMIZER)

    def build(self) -> None:
        self.actor, _ = self.make_actor(QHead, dueling=self.dueling)
        self.target = Target(self, "actor")
        self.optimizer = self.make_optimizer("actor")

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        values, best = greedy_choice(self.target, self.actor if self.double else None, batch.next)
        return bellman_target(batch, values.of(best).mean(1))

    def td_error(self, batch: Batch) -> Tensor:
        """`[sample, choice]`."""
        return self.actor(batch).of(batch.act) - self.td_target(batch).unsqueeze(1)

    def td_loss(self, error: Tensor) -> Tensor:
        """Huber loss, one value per entry of `error`, which is `[sample, choice]`."""
        return huber(error)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        q = self.actor(batch).of(batch.act)
        error = q - self.td_target(batch).unsqueeze(1)
        loss = weighted_mean(self.td_loss(error).mean(1), batch)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"loss": loss, "q": weighted_mean(q.mean(1), batch), "priority": error.abs().mean(1)}

    def update_target(self, batch: Batch) -> None:
        self.target.follow()

    def learn(self, batch: Batch) -> dict[str, Any]:
        metrics = self.captured(self.gradient_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        return metrics
