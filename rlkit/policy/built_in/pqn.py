"""Parallelised Q-network (Gallici et al. 2025, arXiv:2407.04811).

Q(λ) on the rollouts of many envs, with no replay buffer and no target network: layer
normalisation keeps it stable. Beyond the paper: Adam in place of RAdam, and `normalize_obs` in
place of a batch norm on the input. A MultiDiscrete action has a branch of Q-values for each choice.
"""

import numpy as np
from torch import Tensor, nn

from rlkit.data import Batch, ReplayBuffer, gae
from rlkit.nn import QHead
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


def add_layer_norms(network: nn.Module) -> None:
    """Put one between each of rlkit's own linear or convolutional layers and its activation."""
    for layers in [part for part in network.modules() if isinstance(part, nn.Sequential)]:
        for position in reversed(range(1, len(layers))):
            before, after = layers[position - 1], layers[position]
            if isinstance(before, nn.Conv2d):
                layers.insert(position, nn.GroupNorm(1, before.out_channels))
            elif isinstance(before, nn.Linear) and not isinstance(after, nn.Sequential):
                layers.insert(position, nn.LayerNorm(before.out_features))


@register("pqn")
class PQN(BasePolicy):
    """Parallelised Q-network: on-policy Q-learning, for Discrete and MultiDiscrete actions."""

    learner: RolloutLearner
    on_policy = True
    explores_with = "epsilon"
    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.OPTIMIZER)

    max_grad_norm = 10.0
    rollout_steps = 32
    gae_lambda = hyperparameter(0.65, "From one-step (0) to Monte Carlo (1) targets", high=1)
    epochs = hyperparameter(4, "Passes over each rollout", low=1)
    epsilon = shared.Q_LEARNING["epsilon"]

    def build(self) -> None:
        self.actor, _ = self.make_actor(QHead)
        if self.network is None:
            add_layer_norms(self.actor.body)
        if self.encoder is None:
            add_layer_norms(self.actor.trunk.encoder)
        self.optimizer = self.make_optimizer("actor")

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        """Peng's Q(λ): G = r + γ ((1 - λ) max Q' + λ G'), which is the λ-return of V = max Q."""
        best, best_next, _ = self.learner.assess(batch)
        batch.returns = best + gae(
            batch.rew, best, best_next, batch.terminated, batch.end, self.gamma, self.gae_lambda
        )
        return batch

    def td_loss(self, error: Tensor) -> Tensor:
        """Squared error, one value per entry of `error`, which is `[sample, choice]`."""
        return 0.5 * error.square()

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        q = self.actor(batch).of(batch.act)
        loss = self.td_loss(q - batch.returns.unsqueeze(1)).mean()
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"loss": loss, "q": q.mean()}

    def learn(self, batch: Batch) -> dict[str, float]:
        parts = self.learner.minibatches(batch, "returns", epochs=self.epochs)
        return self.learner.fit(self.gradient_step, parts)
