"""Evolution strategies (Salimans et al. 2017, arXiv:1703.03864).

Mirrored sampling, centred ranks, Adam and weight decay, as in the paper. Noise comes from seeds,
not from a shared table, members act deterministically, and a running observation filter takes the
place of virtual batch normalisation.
"""

import numpy as np
import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.population import Population, greedy_head, searched, weighted_noise
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register


def centered_ranks(returns: np.ndarray) -> np.ndarray:
    """From -0.5 for the worst to 0.5 for the best. Equal returns share their mean rank."""
    ordered = np.sort(returns, axis=None)
    first, past = (np.searchsorted(ordered, returns, side) for side in ("left", "right"))
    return (first + past - 1) / 2 / (returns.size - 1) - 0.5


@register("es")
class ES(BasePolicy):
    """Evolution strategies: search in weight space by whole episodes, for any action space."""

    on_policy = evolves = True
    supports = Supports(values=False)
    includes = (shared.EVOLUTION, shared.REWARDS, shared.OPTIMIZER)

    hidden = (32, 32)
    activation = "tanh"
    lr = hyperparameter(0.02, "The optimiser's step size")
    weight_decay = hyperparameter(0.005, "As in torch.optim")

    def build(self) -> None:
        if not self.previous_reward:
            self.keep_env_units("without previous_reward its steps are the same in any unit")
        self.actor, _ = self.make_actor(greedy_head, orthogonal=True, gain=0.01)
        self.population = Population(self.population_size, self.rng)
        self.optimizer = self.make_optimizer("actor")
        if self.optimizer.has_own_decay:  # which may, as AdamW's does, differ from one in the loss
            self.optimizer.follow({}, decay="weight_decay")

    def pair_weights(self, returns: np.ndarray) -> np.ndarray:
        """How much of each pair's noise goes into the ascent, from `[pair, (plus, minus)]`."""
        ranks = centered_ranks(returns)
        return (ranks[:, 0] - ranks[:, 1]) / returns.size

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        weights = torch.cat([weight.reshape(-1) for weight in searched(self.actor).values()])
        # A surrogate: its gradient is the decay, less the estimated direction of ascent.
        decay = 0.0 if self.optimizer.decay else self.weight_decay
        loss = (weights * (0.5 * decay * weights - batch.ascent)).sum()
        self.optimizer.minimize(loss, self.lr)
        return {"ascent_norm": torch.linalg.vector_norm(batch.ascent)}

    def learn(self, batch: Batch) -> dict[str, float]:
        ascent = weighted_noise(self.actor, batch.seeds, self.pair_weights(batch.returns))
        return self.captured(self.gradient_step)({"ascent": ascent})
