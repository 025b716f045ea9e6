"""Categorical Q-learning (Bellemare et al. 2017, arXiv:1707.06887).

Beyond the paper, by hyperparameters: the other parts of Rainbow (Hessel et al. 2018), which is a
preset. A MultiDiscrete action has one branch for each choice, and all branches share one target,
the mixture of their distributions.
"""

import math
import warnings
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlkit.capture import across
from rlkit.data import Batch, ReplayBuffer
from rlkit.nn import CategoricalHead, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.families.categorical import project, sampled_returns
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, weighted_mean
from rlkit.policy.registry import Supports, register

_END: dict[str, Any] = {"kind": float, "low": -math.inf, "fixed": True}


def widened(low: float, high: float, returns: np.ndarray) -> tuple[float, float]:
    """Ends that hold `returns`. One that has to move leaves room, so that it moves seldom."""
    least, most = across.minimum(float(returns.min())), across.maximum(float(returns.max()))
    return 1.5 * least if least < low else low, 1.5 * most if most > high else high


@register("c51")
class C51(BasePolicy):
    """Categorical Q-learning: DQN that learns the probabilities of a fixed set of returns."""

    explores_with = "epsilon"
    supports = Supports(("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING, shared.OPTIMIZER)

    num_atoms = hyperparameter(101, "Evenly spaced returns that it can predict", low=2, fixed=True)
    v_min = hyperparameter(None, "The lowest of them; by default it follows the data", **_END)
    v_max = hyperparameter(None, "The highest of them; by default it follows the data", **_END)

    def build(self) -> None:
        low = min(self.v_max or 0, 0) - 1 if self.v_min is None else self.v_min
        high = max(low, 0) + 1 if self.v_max is None else self.v_max
        if low >= high:
            raise ValueError(f"v_min must be below v_max, but they are {low}, {high}.")
        if (self.v_min, self.v_max) != (None, None):
            self.keep_env_units("v_min and v_max are in the env's own units")
        support = torch.linspace(low, high, self.num_atoms)
        self.actor, _ = self.make_actor(CategoricalHead, support=support, dueling=self.dueling)
        self.target = Target(self, "actor")
        self.optimizer = self.make_optimizer("actor")

    @property
    def _support(self) -> Tensor:
        return cast(Tensor, self.actor.head.support)

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        """Widen the support, where it is not given, to hold the returns that the buffer shows."""
        if self.v_min is None or self.v_max is None:
            returns = batch.rew
            if buffer.relabels:  # such rewards are in no buffer, and may come at every step
                returns = returns / max(1 - self.gamma, 1e-3)
            elif self.gradient_steps % self.target_every == 0:
                sampled = sampled_returns(buffer, indices, self.gamma) / self.learner.reward_unit
                returns = np.concatenate([returns, sampled])
            ends = self._support[:: self.num_atoms - 1].tolist()
            low, high = widened(ends[0], ends[1], returns)
            low = low if self.v_min is None else ends[0]
            high = high if self.v_max is None else ends[1]
            if [low, high] != ends:
                self._support.copy_(torch.linspace(low, high, self.num_atoms))
                self.target.module.get_buffer("head.support").copy_(self._support)
        return batch

    @torch.no_grad()
    def td_target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns and their probabilities, both `[sample, atom]`, before the projection."""
        values, best = greedy_choice(self.target, self.actor if self.double else None, batch.next)
        returns = bellman_target(batch, self._support.unsqueeze(0))
        return returns, values.atoms_of(best).softmax(-1).mean(1)

    def td_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """KL divergence `[sample, choice]` of `logits` from the probabilities `[sample, atom]`."""
        target = target.unsqueeze(1)
        return (target * (target.clamp_min(1e-30).log() - logits.log_softmax(-1))).sum(-1)

    def td_error(self, batch: Batch) -> Tensor:
        target = project(*self.td_target(batch), self._support)
        return self.td_loss(self.actor(batch).atoms_of(batch.act), target)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        values, (returns, probabilities) = self.actor(batch), self.td_target(batch)
        target = project(returns, probabilities, self._support)
        errors = self.td_loss(values.atoms_of(batch.act), target)
        loss = weighted_mean(errors.mean(1), batch)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        mean, low, high = (returns * probabilities).sum(1), self._support[0], self._support[-1]
        slack = 1e-4 * (high - low)
        clipped = ((mean < low - slack) | (mean > high + slack)).float().mean()
        q = weighted_mean(values.of(batch.act).mean(1), batch)
        return {"loss": loss, "q": q, "clipped": clipped, "priority": errors.abs().mean(1)}

    def update_target(self, batch: Batch) -> None:
        self.target.follow()

    def learn(self, batch: Batch) -> dict[str, Any]:
        metrics = self.captured(self.gradient_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        if metrics.get("clipped", 0) > 0.5 and (self.v_min, self.v_max) != (None, None):
            warnings.warn(
                f"Most of {type(self).__name__}'s targets lie outside v_min={self._support[0]:g} "
                f"to v_max={self._support[-1]:g}, so it cannot tell good actions from better ones. "
                "Widen that range to hold the env's discounted returns, or leave it out.",
                stacklevel=1,
            )
        return metrics
