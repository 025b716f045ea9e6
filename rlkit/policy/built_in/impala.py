"""IMPALA's learner (Espeholt et al. 2018, arXiv:1802.01561): an actor-critic with V-trace.

V-trace corrects for the lag between the weights that acted and those that learn. In one process
there is none, except between the `epochs` over a rollout. Beyond the paper: Adam in place of
RMSProp, and losses that are means, not sums.
"""

from torch import Tensor

from rlkit.data import Batch, vtrace
from rlkit.nn import Distribution, PolicyHead, ValueNetwork
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import actor_critic_loss, mean_metrics, standardize
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


@register("impala")
class IMPALA(BasePolicy):
    """Importance-weighted actor-critic: for any action space, and for rollouts that are stale."""

    learner: RolloutLearner
    on_policy = stores_log_prob = corrects_lag = True
    supports = Supports()
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.ONE_PASS),
        shared.CRITIC_OPTIMIZER,
    )

    activation = "tanh"
    lr = 7e-4
    max_grad_norm = 0.5
    rollout_steps = 32
    gae_lambda = 1.0
    epochs = hyperparameter(1, "Passes over each rollout, each with new V-trace targets", low=1)
    rho_clip = hyperparameter(1.0, "Largest probability ratio that weighs a step's own error")
    trace_clip = hyperparameter(1.0, "Largest ratio that passes later errors back")
    value_weight = hyperparameter(0.5, "Of the critic's loss")
    entropy_weight = hyperparameter(0.01, "Of the entropy bonus")
    normalize_advantage = hyperparameter(False, "Standardise the advantages of each rollout")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.optimizer = self.make_optimizer("actor", critics=["critic"], eps=1e-5)

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critic(features).squeeze(1)

    def estimate_advantages(self, batch: Batch) -> dict[str, float]:
        """Set `returns` and `advantage` for the present weights, and measure the lag."""
        value, value_next, log_prob = self.learner.assess(batch)
        log_ratio = log_prob - batch.log_prob
        steps = batch.rew, value, value_next, batch.terminated, batch.end, log_ratio, self.gamma
        batch.returns, advantage = vtrace(
            *steps, rho_clip=self.rho_clip, trace_clip=self.trace_clip, trace_lambda=self.gae_lambda
        )
        batch.advantage = standardize(advantage) if self.normalize_advantage else advantage
        return {"log_ratio": float(abs(log_ratio).mean())}

    def actor_loss(self, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """One value per sample. The advantage already carries the clipped ratio."""
        return -log_prob * advantage

    def critic_loss(self, value: Tensor, returns: Tensor) -> Tensor:
        """Squared error, one value per sample."""
        return (value - returns).square()

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        distribution = self.actor.distribution(features, batch)
        log_prob, value = distribution.log_prob(batch.act), self.value(features, distribution)
        losses = self.actor_loss(log_prob, batch.advantage), self.critic_loss(value, batch.returns)
        weights = self.value_weight, self.entropy_weight
        loss, metrics = actor_critic_loss(batch, *losses, distribution.entropy(), *weights)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return metrics

    def learn(self, batch: Batch) -> dict[str, float]:
        if "log_prob" not in batch:
            raise ValueError(
                "IMPALA needs each action's log-probability at the time of acting, but the buffer "
                "has no column policy.log_prob. Collect with this policy, in training mode."
            )
        records = []
        for _ in range(self.epochs):
            lag = self.estimate_advantages(batch)
            parts = self.learner.minibatches(batch, "advantage", "returns")
            records.append(self.learner.fit(self.gradient_step, parts) | lag)
        return mean_metrics(records)
