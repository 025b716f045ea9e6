"""Logged episodes as estimators see them: their starts, time limit, rewards and probabilities."""

import numpy as np

from rlkit.data.buffers.dataset_columns import columns_of
from rlkit.errors import DatasetError
from rlkit.offline.dataset import Dataset
from rlkit.offline.formats.names import plain_name
from rlkit.spaces import Columns

FEWEST = 5
_LOG_PROBS = ("action_logp", "action_log_prob", "action_log_probs", "log_prob", "logp")
_PROBS = ("action_prob", "action_probability", "propensity")


class Episodes:
    """Arrays with an entry for each logged step, or for each episode.

    A *visit* is a moment at which the policy is asked to act. Visit `i` is that of step `i`, and
    after the last step's come the final observations, one for each episode.

    Args:
        horizon: The time limit. By default that which the logs show, if they show one.

    Raises:
        DatasetError: If the logs show too few starts of episodes.
    """

    def __init__(self, dataset: Dataset, gamma: float, horizon: int | None) -> None:
        self.dataset, self.gamma = dataset, gamma
        self._columns = columns = columns_of(dataset.buffer)
        self.lengths = lengths = dataset.lengths
        self.last = np.cumsum(lengths) - 1
        self.first = self.last - lengths + 1
        self.episode = np.repeat(np.arange(len(lengths)), lengths)
        self.time = np.arange(len(dataset)) - self.first[self.episode]
        self.following = np.arange(1, len(dataset) + 1)
        """For each step, the visit after it."""
        self.following[self.last] = len(dataset) + np.arange(len(lengths))
        self.reward = columns["rew"].reshape(len(dataset), -1).mean(1)  # as evaluation does
        self.terminated = columns["terminated"]
        self.is_truncated = ~self.terminated[self.last]
        self.longest = int(lengths.max())
        self.has_clock = self._ends_by_clock()
        """Whether time is part of the task, though it may be missing from the observations."""
        # One truncated episode alone may be that in which the logging stopped.
        shows_limit = self.has_clock or self.is_truncated[lengths == self.longest].sum() > 1
        self.has_limit = horizon is not None or bool(shows_limit)
        # With no limit, a fit looks further than the logs go, to see whether one would matter.
        self.horizon = horizon or (self.longest if shows_limit else 2 * self.longest)
        self.starts = self._find_starts(horizon)
        """The episodes whose first step is a start of the task."""

    def totals(self, terms: np.ndarray) -> np.ndarray:
        """For each of the `starts`, the discounted sum of its steps' terms, up to the horizon."""
        discounted = np.where(self.time < self.horizon, self.gamma**self.time * terms, 0)
        return np.add.reduceat(discounted, self.first)[self.starts]

    def possible_returns(self) -> tuple[float, float]:
        """The least and the most that the logged rewards could add up to."""
        steps = self.horizon
        span = steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)
        low, high = float(self.reward.min()), float(self.reward.max())
        return min(low, low * span), max(high, high * span)

    def own_actions(self) -> Columns:
        """Those that `record` kept beside a Box's, as they were before the env's clipping."""
        return self._part("policy").get("unscaled")

    def log_probs(self) -> np.ndarray:
        """The logging policy's, of each step's action. Raises `DatasetError` without them."""
        found = {plain_name(key): values for key, values in self._part("info").items()}
        found |= self._part("policy")
        name = next((name for name in ("log_prob", *_LOG_PROBS, *_PROBS) if name in found), None)
        if name is None:
            raise DatasetError(
                "the logs lack the probabilities of their actions. Record with deterministic=False,"
                " or add a column action_prob or action_logp."
            )
        if (sampled := self._part("policy").get("sampled")) is not None:
            self.require(sampled.astype(bool), "the action has no logged probability")
        values = found[name]
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
        if not is_numeric or values.size != len(self.time):
            raise DatasetError(f"the column {name!r} must hold one number for each step.")
        values = values.reshape(-1).astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(values) if name in _PROBS else values
        self.require(np.isfinite(logs), f"{name!r} is no probability of an action that was taken")
        return logs

    def require(self, holds: np.ndarray, fault: str) -> None:
        """Raise a `DatasetError` that names the first step for which it does not hold."""
        if not holds.all():
            row = int(holds.argmin())
            raise DatasetError(f"in step {self.time[row]} of episode {self.episode[row]}, {fault}.")

    def _part(self, key: str) -> dict[str, Columns]:
        part = self._columns.get(key)
        return part if type(part) is dict else {}

    def _ends_by_clock(self) -> bool:
        """Whether the longest episodes all terminate, or are all paid differently at their end."""
        ends = self.last[self.lengths == self.longest]
        if len(ends) < max(3, len(self.lengths) / 50):
            return False
        if self.terminated[ends].all():
            return True
        ends = ends[~self.terminated[ends]]
        steps = np.arange(min(self.longest, 12))
        changes = abs(np.diff(self.reward[ends[:, None] - steps]))
        if len(steps) < 3 or np.count_nonzero(changes[:, 0]) < 3:
            return False
        return bool(changes[:, 0].mean() > 5 * changes[:, 1:].mean())

    def _find_starts(self, horizon: int | None) -> np.ndarray:
        # What follows an episode that breaks off may be its rest, after a gap in the logs.
        is_piece = self.is_truncated & ((self.lengths < self.longest) | (self.longest == 1))
        is_piece &= self.lengths != horizon
        if is_piece.mean() > 0.5:
            raise DatasetError(
                f"Of the logs' {len(is_piece):,} episodes, {is_piece.sum():,} break off before any "
                "end or time limit, so the logs do not show where episodes start. Log whole "
                "episodes in order, or add the columns episode and step."
            )
        starts = np.flatnonzero(~np.append(False, is_piece[:-1]))
        if len(starts) < FEWEST:
            raise DatasetError(
                f"An interval needs the starts of at least {FEWEST} episodes, and the logs have "
                f"{len(starts)}. Log more."
            )
        return starts
