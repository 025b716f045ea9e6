"""The plain policy gradient, REINFORCE (Williams 1992, doi:10.1007/BF00992696).

There is no critic. The baseline is the rollout's mean return, and the same mean stands in for the
future of an episode that a time limit or the rollout's end has cut short. With
`whole_episodes=True` a rollout cuts none.
"""

import numpy as np
from torch import Tensor

from rlkit.data import Batch, ReplayBuffer, gae
from rlkit.nn import PolicyHead
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import standardize, weighted_mean
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


def monte_carlo_returns(
    rew: np.ndarray, terminated: np.ndarray, end: np.ndarray, gamma: float, bootstrap: bool
) -> np.ndarray:
    """Discounted sums to each `end`. With `bootstrap`, their mean follows all but terminations."""
    zeros = np.zeros(len(rew))
    returns = gae(rew, zeros, zeros, terminated, end, gamma, 1)
    # How much of the value after its cut each row sees: gamma to the power of the steps left.
    share = gae(zeros, zeros, end.astype(float), terminated, end, gamma, 1)
    if not bootstrap or share.mean() == 1:  # undiscounted and endless, so there is no mean
        return returns
    return returns + share * returns.mean() / (1 - share.mean())


@register("pg")
class PG(BasePolicy):
    """Policy gradient: on-policy, for any action space."""

    learner: RolloutLearner
    on_policy = True
    supports = Supports(values=False)
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ONE_PASS, shared.CURIOSITY),
        shared.OPTIMIZER,
    )

    activation = "tanh"
    lr = 3e-3
    rollout_steps = shared.ROLLOUT["rollout_steps"]
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    normalize_advantage = hyperparameter(True, "Standardise the returns of each rollout")
    bootstrap = hyperparameter(True, "An episode that is cut short goes on with the mean return")

    def build(self) -> None:
        self.actor, _ = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        self.optimizer = self.make_optimizer("actor", eps=1e-5)

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        batch.returns = returns = monte_carlo_returns(
            batch.rew, batch.terminated, batch.end, self.gamma, self.bootstrap
        )
        batch.advantage = standardize(returns) if self.normalize_advantage else returns
        return batch

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """One value per sample."""
        return -log_prob * advantage

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        distribution = self.actor(batch)
        losses = self.actor_loss(distribution.log_prob(batch.act), batch.advantage)
        actor_loss = weighted_mean(losses, batch)
        entropy = weighted_mean(distribution.entropy(), batch)
        loss = actor_loss - self.entropy_weight * entropy
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"actor_loss": actor_loss, "entropy": entropy}

    def learn(self, batch: Batch) -> dict[str, float]:
        return self.learner.fit(self.gradient_step, self.learner.minibatches(batch, "advantage"))
