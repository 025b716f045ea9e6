"""Posterior sampling (Strens 2000; Osband et al. 2013, arXiv:1306.0940), for tabular tasks.

It explores by the best policy of one task drawn from its posterior, and is evaluated by that of the
mean task. Unlike Osband's, it discounts, and draws for each rollout and not for each episode. A
termination leads to one more state, of value 0. So that any units and sizes will do, the priors
follow the data: rewards centre on those seen so far, and transitions lead to states seen so far.
A draw puts the prior's share of a transition on a few such states, so that its cost does not grow
with their square. Rewards are normal, with an estimated variance that starts from a drawn one.
A transition leads to a state and a mask, so plans count only on what will be legal there.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture import round_up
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
_MASKS = 2**24
"""A bound on the number of different masks."""

Task = dict[str, np.ndarray]


def _padded(columns: Task, least: int) -> Task:
    """Each length is compiled, so it grows by doubling, with rows of zeros."""
    rows = len(next(iter(columns.values())))
    more = round_up(max(rows, least) + 1) - rows
    return {name: np.pad(x, [(0, more), (0, 0)][: x.ndim]) for name, x in columns.items()}


class Posterior(nn.Module):
    """What has been seen of each pair of a state and an action, with rewards in the env's units.

    The pair's number is `state * actions + action`. The state `states` is the end of an episode.
    """

    ARRAYS = ("visits", "mean", "squares", "legal", "masks", "edges", "counts")

    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        self.visits, self.mean, self.squares = (np.zeros(states * actions) for _ in range(3))
        self.legal = np.zeros((states, actions), bool)
        """`[state, action]`: whether a mask has allowed it; all false before it has acted there."""
        self.masks = np.zeros((0, actions), bool)
        self.edges, self.counts = np.zeros(0, np.int64), np.zeros(0)
        """Each transition seen, as one number for its pair, next state and next mask; how often."""

    def get_extra_state(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in self.ARRAYS}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        vars(self).update({name: state[name].cpu().numpy().copy() for name in self.ARRAYS})

    def add_transitions(self, pair: np.ndarray, following: np.ndarray, mask: np.ndarray) -> None:
        known = {row.tobytes(): number for number, row in enumerate(self.masks)}
        numbers = np.array([known.setdefault(row.tobytes(), len(known)) for row in mask], np.int64)
        self.masks = np.frombuffer(b"".join(known), bool).reshape(-1, mask.shape[1]).copy()
        edges = (pair * (len(self.legal) + 1) + following) * _MASKS + numbers
        self.edges, places = np.unique(np.concatenate([self.edges, edges]), return_inverse=True)
        self.counts = np.bincount(places, np.append(self.counts, np.ones(len(pair)))).astype(float)

    def add_rewards(self, pair: np.ndarray, reward: np.ndarray) -> None:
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

    def narrowed(self) -> tuple[np.ndarray, Task]:
        """Finds the edges whose next mask bars an action that is legal in that state at times.

        Returns:
            For each edge, the number of its arrival from 1, or 0 if its mask bars no such action;
            and the `state` and the `barred` actions of each of those arrivals.
        """
        states = len(self.legal)
        arrivals, places = np.unique(self.edges % ((states + 1) * _MASKS), return_inverse=True)
        state, barred = arrivals // _MASKS, ~self.masks[arrivals % _MASKS]
        bars = (self.legal[state.clip(max=states - 1)] & barred).any(1)  # the end's mask bars none
        return (bars * bars.cumsum())[places], {"state": state[bars], "barred": barred[bars]}

    def transitions(self, prior_count: float, rng: np.random.Generator | None) -> Task:
        """A Dirichlet draw or, without `rng`, its mean, as edges: `pair`, `next` and `chance`.

        The state after the end's stands for any of those that `anywhere` gives a chance. After it
        come the `narrowed` arrivals.
        """
        (states, actions), seen = self.legal.shape, np.append(self.legal.any(1), True)
        pair, following = np.divmod(self.edges // _MASKS, states + 1)
        seen[following] = True
        arrival, narrowed = self.narrowed()
        following = np.where(arrival, states + 1 + arrival, following)
        # No edge leads to the other states, so they need none of their own.
        guessing = np.flatnonzero(seen[:-1].repeat(actions)).repeat(_GUESSES)
        pair, guesses = np.concatenate([pair, guessing]), np.full(len(guessing), states + 1)
        weight = np.concatenate([self.counts, np.full(len(guessing), prior_count / _GUESSES)])
        if rng is not None:
            guesses = rng.choice(np.flatnonzero(seen), len(guesses))
            weight = rng.standard_gamma(weight) + 1e-300  # a small count often draws 0
        edges = {"pair": pair, "next": np.concatenate([following, guesses])}
        edges["chance"] = weight / np.bincount(pair, weight)[pair]
        edges = _padded(edges, max(min(_GUESSES * states * actions, 2**13), 2**9))
        return {**edges, **_padded(narrowed, 2**8 // actions), "anywhere": seen / seen.sum()}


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

    def add_rollout(self, batch: Batch) -> np.ndarray:
        """Take a rollout into the posterior, and return its states."""
        legal, view = self.posterior.legal, {"obs": batch.obs, "next": {"obs": batch.next.obs}}
        numbers, (end, actions) = self.learner.evaluate(self.number_states, view), legal.shape
        if ((state := numbers["state"]) == end).any():
            raise ValueError(
                f"The env gave the observation {batch.obs[np.argmax(state == end)]}, which is not "
                f"in {self.observation_space}, so the table has no place for it. Widen that space."
            )
        masks = [view.get("mask", np.ones((len(state), actions))) for view in (batch, batch.next)]
        np.logical_or.at(legal, state, masks[0].astype(bool))
        pair, mask = state * actions + batch.act, np.logical_or(masks[1], batch.terminated[:, None])
        # A time limit is not part of the task, so a truncated episode still has a next state,
        # unless the env has blanked its final mask.
        following, known = np.where(batch.terminated, end, numbers["next"]), mask.any(1)
        self.posterior.add_transitions(pair[known], following[known], mask[known])
        self.posterior.add_rewards(pair, batch.rew.astype(float) * self.learner.reward_unit)
        return state

    def check_masks(self) -> None:
        barred = self.posterior.narrowed()[1]["barred"]
        if barred.size and self.actor.trunk.encoder.skips_mask:
            raise ValueError(
                "The observation's action mask tells something that its other parts do not, and "
                f"PSRL's table of {TABLE_SIZE:,} entries has no room for it. If it only says what "
                "is legal in that step, give it in `info`. Otherwise choose dqn or ppo."
            )
        if barred.size > TABLE_SIZE:
            raise ValueError(
                f"The masks vary so much within a state that PSRL's plans need over {TABLE_SIZE:,} "
                "entries for them. Choose an algorithm with a network, such as dqn or ppo."
            )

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
            narrowed = q[task.state].masked_fill(task.barred, -math.inf).amax(1)
            values = torch.cat([values, (values * task.anywhere).sum(0, keepdim=True), narrowed])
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
        state, tables = self.add_rollout(batch), dict(self.actor.head.named_parameters())
        self.check_masks()
        best = self.plan(self.task(), tables["best"].numpy(force=True), 1e-3)
        tables["explored"].copy_(torch.from_numpy(self.plan(self.task(self.rng), best, 1e-2)))
        tables["best"].copy_(torch.from_numpy(best))
        tried = np.count_nonzero(self.posterior.visits) / np.count_nonzero(self.posterior.legal)
        return {"q": float(best[state, batch.act].mean()), "tried": float(tried)}
