"""The input of fitted Q evaluation: numbered states and actions."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.estimating.decisions import Decisions, is_flat
from rlkit.offline.estimating.episodes import Episodes
from rlkit.spaces import ObservationLeaf, pick

EARLIER = 0.75
"""The share of the horizon for which a fit also gives a value."""
_MOST_NEW = 0.02
_LARGEST_TABLE = 2**23


class Fit(Protocol):
    """A policy's Q-function, for each number of steps that are left."""

    value: float
    """The mean over the logged starts."""
    earlier: float
    """The same, within the share `EARLIER` of the horizon."""
    error: float
    """The standard error of `value`."""
    samples: int
    """How many independent numbers that rests on."""
    untried: float
    """How far it rests on actions that the logs did not try."""
    doubt: float
    """How far those may move `value`, beyond its `error`."""

    def along_logs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each step, the value of its action and of the policy's, up to the horizon."""


@dataclass
class Distinct:
    """The distinct rows among some, of which each column is a number or one of `counts` options."""

    rows: np.ndarray
    counts: list[int]
    """0 for a number."""

    @classmethod
    def among(cls, rows: np.ndarray, counts: list[int]) -> tuple["Distinct", np.ndarray]:
        """Also the number of each of the given rows."""
        rows = np.ascontiguousarray(rows + 0.0)  # without -0.0, whose bytes differ from 0's
        keys = rows[:, 0] if rows.shape[1] == 1 else rows.view(f"V{rows[0].nbytes}")[:, 0]
        _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
        return cls(rows[first], counts), numbers

    def features(self, logged: np.ndarray) -> np.ndarray:
        """For a network: options one-hot, and numbers standardised over the rows `logged`."""
        counts = np.array(self.counts)
        numbers = self.rows[:, counts == 0].astype(np.float64)
        seen = numbers[logged]
        mean, spread = seen.mean(0), seen.std(0)
        is_bit = ((numbers == 0) | (numbers == 1)).all(0)
        spread = np.where(is_bit | (spread <= 1e-12 * abs(mean)), 1, spread)
        parts = [((numbers - np.where(is_bit, 0, mean)) / spread).clip(-10, 10)]
        parts += [self.rows[:, [c]] == np.arange(counts[c]) for c in np.flatnonzero(counts)]
        return np.hstack(parts, dtype=np.float32)


class Transitions:
    """A state is an observation, with any mask, the policy's memory, and the time if it matters.

    Raises:
        DatasetError: If a Q-function could not read these states or actions.
    """

    def __init__(self, episodes: Episodes, decisions: Decisions) -> None:
        self.episodes, self.weights = episodes, decisions.weights
        _check_readable(decisions)
        self.states, self.state = Distinct.among(*_state_rows(episodes, decisions))
        """`state` has the number of each visit's."""
        parts, taken, options = decisions.codec.leaves, decisions.taken, decisions.options
        counts = [n for x in parts for n in (x.counts if x.kind == "choice" else [0] * x.size)]
        codes = np.concatenate([taken, options.reshape(-1, taken.shape[1])])
        self.actions, numbers = Distinct.among(codes, counts)
        self.taken = numbers[: len(taken)]
        listed = numbers[len(taken) :].reshape(options.shape[:2])
        self.options = np.broadcast_to(listed, self.weights.shape)
        self._is_countable = all(leaf.kind != "box" or leaf.integer for leaf in parts)

    def suits_table(self) -> bool:
        """Whether the logs come back to the same states, or these have nothing in common."""
        size = len(self.states.rows) * len(self.actions.rows)
        if not self._is_countable or size > _LARGEST_TABLE:
            return False
        visits = np.bincount(self.state[: len(self.taken)])
        is_one_category = len(self.states.counts) == 1 and self.states.counts[0] > 0
        return is_one_category or int(np.sum(visits == 1)) <= _MOST_NEW * len(self.taken)

    def draw(self, visits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The number of one of the policy's actions at each of these visits."""
        if self.weights.shape[1] == 1:
            return self.options[visits, 0]
        edges = self.weights[visits].cumsum(-1)[..., :-1]
        return self.options[visits, (edges <= rng.random((*visits.shape, 1))).sum(-1)]


def _check_readable(decisions: Decisions) -> None:
    if picks := decisions.codec.picks:
        raise DatasetError(
            f"its Q-function cannot read an action that picks among {picks[0]!r}, since a position "
            "in a set means nothing by itself. Use wis."
        )
    if decisions.hides_state:
        raise DatasetError(
            "the policy carries a state through its own forward, and a Q-function cannot know what "
            "that holds. Use wis."
        )
    if decisions.features is None and not all(map(is_flat, decisions.observations.parts)):
        raise DatasetError(
            "images, sets, graphs and texts are read through the policy's encoder, and this one "
            "does not act by an Actor. Use wis."
        )


def _state_rows(episodes: Episodes, decisions: Decisions) -> tuple[np.ndarray, list[int]]:
    """`[visit, column]`, and the `counts` of the columns."""
    columns, counts = [], []
    for part in decisions.observations.parts:
        if isinstance(part, ObservationLeaf) and is_flat(part):
            values, is_category = pick(decisions.inputs["obs"], part.path), part.kind == "category"
            columns.append(values - part.start if is_category else values)
            counts += part.counts.ravel().tolist() if is_category else [0] * part.size
    times = np.append(episodes.time, episodes.lengths) if episodes.has_clock else None
    others = decisions.inputs.get("mask"), decisions.features, times
    columns += [values for values in others if values is not None]
    rows = np.hstack([values.reshape(len(values), -1) for values in columns], dtype=np.float64)
    return rows, counts + [0] * (rows.shape[1] - len(counts))
