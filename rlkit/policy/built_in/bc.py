"""Behavioural cloning (Pomerleau 1988): maximum likelihood of the dataset's actions.

A Box action is a Gaussian with a learnt spread that does not depend on the observation, so its
mean is fitted by least squares. Rewards play no part, unless as the input `previous_reward`.
"""

from typing import Any

from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import PolicyHead
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import weighted_mean
from rlkit.policy.registry import Supports, register


@register("bc")
class BC(BasePolicy):
    """Behavioural cloning: from a dataset alone, for any action space."""

    needs_dataset = True
    supports = Supports(values=False)
    includes = (shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.OPTIMIZER)
    excludes = ("gamma",)

    lr = 1e-3
    batch_size = 256
    burn_in = shared.REPLAY["burn_in"]
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")

    def build(self) -> None:
        if not self.previous_reward:
            self.keep_env_units("without previous_reward it reads no rewards")
        self.actor, _ = self.make_actor(PolicyHead)
        self.optimizer = self.make_optimizer("actor")

    def actor_loss(self, log_prob: Tensor, entropy: Tensor) -> Tensor:
        """Negative log-likelihood, one value per sample."""
        return -log_prob - self.entropy_weight * entropy

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        distribution = self.actor(batch)
        entropy = distribution.entropy()
        loss = weighted_mean(self.actor_loss(distribution.log_prob(batch.act), entropy), batch)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"loss": loss, "entropy": entropy.mean()}

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
