"""What the policy gradients share: their actor, their advantages, and the loss with a critic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from rlkit.data import Batch
from rlkit.data.returns import gae
from rlkit.nn import Actor, PolicyHead
from rlkit.nn.mlp import Bodies
from rlkit.policy.losses import weighted_mean

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy


def make_actor(policy: BasePolicy) -> tuple[Actor, Bodies]:
    """With small output weights, so that at first no action is preferred."""
    return policy.make_actor(PolicyHead, orthogonal=True, log_std=policy.log_std, gain=0.01)


def advantages_and_returns(
    batch: Batch, value: np.ndarray, value_next: np.ndarray, gamma: float, gae_lambda: float
) -> tuple[np.ndarray, np.ndarray]:
    """A rollout's generalised advantage estimates, and the critic's targets that go with them."""
    advantage = gae(batch.rew, value, value_next, batch.terminated, batch.end, gamma, gae_lambda)
    return advantage, advantage + value


def actor_critic_loss(policy: BasePolicy, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy's `actor_loss` and `critic_loss`, less its entropy bonus; and those three."""
    features = policy.actor.trunk(batch)
    distribution = policy.actor.distribution(features, batch)
    log_prob, value = distribution.log_prob(batch.act), policy.value(features, distribution)
    actor_loss = weighted_mean(policy.actor_loss(log_prob, batch.advantage), batch)
    critic_loss = weighted_mean(policy.critic_loss(value, batch.returns), batch)
    entropy = weighted_mean(distribution.entropy(), batch)
    loss = actor_loss + policy.value_weight * critic_loss - policy.entropy_weight * entropy
    return loss, {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
