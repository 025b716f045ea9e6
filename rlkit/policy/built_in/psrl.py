"""Posterior sampling (Strens 2000; Osband et al. 2013, arXiv:1306.0940), for tabular tasks.

It explores by the best policy of one task drawn from its posterior, and is evaluated by that of the
mean task. Unlike Osband's, it discounts, and draws for each rollout and not for each episode. A
termination leads to one more state, of value 0. So that any units and sizes will do, the priors
follow the data: rewards centre on those seen so far, and transitions lead to states seen so far.
A draw puts the prior's share of a transition on a few such states, so that its cost does not grow
with their square. Rewards are normal, with an estimated variance that starts from a drawn one.
"""

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import table_actor
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register

TABLE_SIZE = 250_000
_GUESSES = 4
"""The states among which a draw divides the prior's share."""
_SWEEPS = 10

Task = dict[str, np.ndarray]


class Posterior(nn.Module):
    """What has been seen of each pair of a state and an action, with rewards in the env's units.

    The pair's number is `state * actions + action`. The state `states` is the end of an episode.
    """

    ARRAYS = ("visits", "mean", "squares", "legal", "edges", "counts")

    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        self.visits, self.mean, self.squares = (np.zeros(states * actions) for _ in range(3))
        self.legal = np.zeros((states, actions), bool)
        """`[state, action]`; all false for a state in which it has not yet acted."""
        self.edges, self.counts = np.zeros(0, np.int64), np.zeros(0)
        """Each transition that has happened, as `pair * (states + 1) + next state`; how often."""

    def get_extra_state(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in self.ARRAYS}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        vars(self).update({name: state[name].cpu().numpy().copy() for name in self.ARRAYS})

    def observe(self, pair: np.ndarray, reward: np.ndarray, following: np.ndarray) -> None:
        edges = np.concatenate([self.edges, pair * (len(self.legal) + 1) + following])
        self.edges, places = np.unique(edges, return_inverse=True)
        self.counts = np.bincount(places, np.append(self.counts, np.ones(len(pair)))).astype(float)
        before = reward - self.mean[pair]
        np.add.at(self.visits, pair, 1)
        np.add.at(self.mean, pair, before / self.visits[pair])
        np.add.at(self.squares, pair, before * (reward - self.mean[pair]))

    def rewards(self, prior_std: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and spread of each pair's expected reward. The prior counts as one visit."""
        centre, weight = self.mean[self.visits > 0].mean(), self.visits + 1
        shift = self.mean - centre
        variance = (prior_std**2 + self.squares + self.visits / weight * shift**2) / weight
        return centre + self.visits / weight * shift, np.sqrt(variance / weight)

    def transitions(self, prior_count: float, rng: np.random.Generator | None) -> Task:
        """A Dirichlet draw or, without `rng`, its mean, as edges: `pair`, `next` and `chance`.

        The state after the end's stands for any of those that `anywhere` gives a chance.
        """
        (states, actions), seen = self.legal.shape, np.append(self.legal.any(1), True)
        pair, following = np.divmod(self.edges, states + 1)
        seen[following] = True
        # No edge leads to the other states, so they need none of their own.
        guessing = np.flatnonzero(seen[:-1].repeat(actions)).repeat(_GUESSES)
        pair, guesses = np.concatenate([pair, guessing]), np.full(len(guessing), states + 1)
        weight = np.concatenate([self.counts, np.full(len(guessing), prior_count / _GUESSES)])
        if rng is not None:
            guesses = rng.choice(np.flatnonzero(seen), len(guesses))
            weight = rng.standard_gamma(weight) + 1e-300  # a small count often draws 0
        edges = {"pair": pair, "next": np.concatenate([following, guesses])}
        edges["chance"] = weight / np.bincount(pair, weight)[pair]
        # Each length is compiled, so it grows by doubling, with edges that have no chance.
        length = 1 << max(len(pair), min(_GUESSES * states * actions, 2**13), 2**9).bit_length()
        padded = {name: np.pad(each, (0, length - len(pair))) for name, each in edges.items()}
        return {**padded, "anywhere": seen / seen.sum()}


@register("psrl")
class PSRL(BasePolicy):
    """Posterior sampling: model-based, for a Discrete action and a finite set of observations."""

    on_policy = True
    corrects_lag = True  # the posterior does not depend on who acted
    cannot_split = "it counts transitions in a table, and has no gradient to share"
    supports = Supports(actions=("Discrete",), memory=False, table_size=TABLE_SIZE)
    includes = (shared.REWARDS,)

    gamma = hyperparameter(0.99, "Discount per step", high=0.9999)
    rollout_steps = hyperparameter(32, "Steps of each env under one draw", low=1, fixed=True)
    prior_count = hyperparameter(1.0, "Visits that the prior on transitions counts for", low=0.01)
    prior_std = hyperparameter(1.0, "Usual spread of an untried reward, in typical rewards")

    def build(self) -> None:
        self.actor = table_actor(self.observation_codec, self.action_codec, TABLE_SIZE)
        self.posterior = Posterior(*self.actor.head.get_parameter("best").shape)

    def number_states(self, batch: Batch) -> dict[str, Tensor]:
        return {"state": self.actor.trunk(batch)[:, 0], "next": self.actor.trunk(batch.next)[:, 0]}

    def observe(self, batch: Batch) -> np.ndarray:
        """Take a rollout into the posterior, and return its states."""
        legal, view = self.posterior.legal, {"obs": batch.obs, "next": {"obs": batch.next.obs}}
        numbers, (end, actions) = self.learner.evaluate(self.number_states, view), legal.shape
        if ((state := numbers["state"]) == end).any():
            raise ValueError(
                f"The env gave the observation {batch.obs[np.argmax(state == end)]}, which is not "
                f"in {self.observation_space}, so the table has no place for it. Widen that space."
            )
        # A time limit is not part of the task, so a truncated episode still has a next state.
        following = np.where(batch.terminated, end, numbers["next"])
        mask = batch.mask.astype(bool) if "mask" in batch else np.ones((len(state), actions), bool)
        np.logical_or.at(legal, state, mask)
        if (legal[state] != mask).any():
            warnings.warn(
                "The action mask differs between visits of one observation, so PSRL's plans count "
                "on actions that are not always legal. Have the env observe what decides the mask.",
                stacklevel=1,
            )
        reward = batch.rew.astype(float) * self.learner.reward_unit
        self.posterior.observe(state * actions + batch.act, reward, following)
        return state

    def task(self, rng: np.random.Generator | None = None) -> Task:
        """A draw from the posterior or, without `rng`, its mean; in the units of learning."""
        posterior, unit = self.posterior, self.learner.reward_unit
        # Rewards not yet found may be far larger than those seen, so their spread is drawn too.
        doubt = 1.0 if rng is None else 1 / max(abs(rng.normal()), 1e-4)
        mean, spread = posterior.rewards(self.prior_std * unit * doubt)
        reward = (mean if rng is None else rng.normal(mean, spread)) / unit
        legal = posterior.legal | ~posterior.legal.any(1, keepdims=True)
        return {**posterior.transitions(self.prior_count, rng), "reward": reward, "legal": legal}

    def planning_step(self, task: Batch) -> dict[str, Tensor]:
        """Sweeps of value iteration from `task.q`, `[state, action]`, and the last one's change."""
        q, weight = task.q, self.gamma * task.chance
        for _ in range(_SWEEPS):
            values = nn.functional.pad(q.masked_fill(~task.legal, -math.inf).amax(1), (0, 1))
            values = torch.cat([values, (values * task.anywhere).sum(0, keepdim=True)])
            backup = task.reward.index_add(0, task.pair, weight * values[task.next])
            before, q = q, backup.view_as(q)
        return {"q": q, "change": (q - before).abs().max(), "size": q.abs().max()}

    def plan(self, task: Task, q: np.ndarray, tolerance: float) -> np.ndarray:
        """The task's best Q-values, within that share of the largest, from a first guess `q`."""
        for _ in range(math.ceil(10 / (1 - self.gamma) / _SWEEPS)):
            result = self.captured(self.planning_step)({**task, "q": q})
            q = result["q"].copy()
            if result["change"] <= (1 - self.gamma) * tolerance * result["size"]:
                break
        return q

    @torch.no_grad()
    def learn(self, batch: Batch) -> dict[str, float]:
        state, tables = self.observe(batch), dict(self.actor.head.named_parameters())
        best = self.plan(self.task(), tables["best"].numpy(force=True), 1e-3)
        tables["explored"].copy_(torch.from_numpy(self.plan(self.task(self.rng), best, 1e-2)))
        tables["best"].copy_(torch.from_numpy(best))
        tried = np.count_nonzero(self.posterior.visits) / np.count_nonzero(self.posterior.legal)
        return {"q": float(best[state, batch.act].mean()), "tried": float(tried)}
