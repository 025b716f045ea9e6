"""Augmented random search (Mania et al. 2018, arXiv:1803.07055).

The defaults are the paper's V2-t: a linear policy that starts at zero, an observation filter, and
only the best directions. Beyond the paper: a bias, any action space, and `hidden` layers if wanted.
"""

import numpy as np
import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.natural import add_to
from rlkit.policy.families.population import Population, greedy_head, weighted_noise
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register


@register("ars")
class ARS(BasePolicy):
    """Augmented random search: search in weight space by whole episodes, for any action space."""

    on_policy = evolves = True
    supports = Supports(values=False)
    includes = (shared.EVOLUTION, shared.REWARDS)

    hidden = ()
    activation = "tanh"
    lr = hyperparameter(0.02, "Step size, in units of the spread of returns")
    top_fraction = hyperparameter(0.5, "Share of the pairs that count; at least one does", high=1)

    def build(self) -> None:
        if not self.previous_reward:
            self.keep_env_units("without previous_reward its steps are the same in any unit")
        self.actor, _ = self.make_actor(greedy_head, orthogonal=True, gain=0.0)
        self.population = Population(self.population_size, self.rng)

    def pair_weights(self, returns: np.ndarray) -> np.ndarray:
        """How much of each pair's noise goes into the step (algorithm 2, lines 6 and 7).

        `returns` is `[pair, (plus, minus)]`.
        """
        count = max(1, round(self.top_fraction * len(returns)))
        best = np.argsort(-returns.max(axis=1), kind="stable")[:count]
        weights, spread = np.zeros(len(returns)), returns[best].std()
        if spread > 0:
            weights[best] = (returns[best, 0] - returns[best, 1]) / (count * spread)
        return weights

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        add_to(self.actor, self.lr * batch.ascent)
        return {"ascent_norm": torch.linalg.vector_norm(batch.ascent)}

    def learn(self, batch: Batch) -> dict[str, float]:
        ascent = weighted_noise(self.actor, batch.seeds, self.pair_weights(batch.returns))
        return self.captured(self.gradient_step)({"ascent": ascent})
