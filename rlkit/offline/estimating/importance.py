"""Importance sampling, plain and weighted (Precup et al. 2000), and the doubly robust estimator.

The last is that of Jiang and Li (2016, arXiv:1511.03722).
"""

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.estimating.decisions import Decisions
from rlkit.offline.estimating.episodes import Episodes
from rlkit.offline.estimating.results import Estimate, resamples

_LARGEST_LOG = 300.0  # so that a weight's square is finite
_MOST_LOST = 0.05
_MOST_AT_BOUNDS = 1e-3


def log_ratios(episodes: Episodes, decisions: Decisions) -> np.ndarray:
    """For each step, of the policy's probability to the logging policy's.

    Raises:
        DatasetError: If either has none.
    """
    if decisions.log_probs is None:
        raise DatasetError(
            "the policy gives no density for continuous actions, since it is deterministic or has "
            "its own forward, and no logged action is just the one that it takes. Use fqe, or "
            "estimate a built-in policy's sampling with deterministic=False."
        )
    logged = episodes.log_probs()
    if all(leaf.kind != "box" for leaf in decisions.codec.leaves):
        episodes.require(logged < 1e-4, "the logged probability is above 1")
    if (share := decisions.at_bounds.mean()) > _MOST_AT_BOUNDS:
        raise DatasetError(
            f"{share:.1%} of the logged actions were clipped to their bounds, and a density does "
            "not say how likely that was. Use fqe."
        )
    return decisions.log_probs - logged


class Weights:
    """The products of each episode's ratios, and the estimates that rest on them.

    Where an episode breaks off before the horizon, those that go on share its weight, as in the
    estimator of Kaplan and Meier. Leaving it out would favour short episodes.
    """

    def __init__(self, episodes: Episodes, log_ratios: np.ndarray) -> None:
        self._episodes = episodes
        lengths = np.minimum(episodes.lengths[episodes.starts], episodes.horizon)
        self._order = order = np.argsort(-lengths, kind="stable")
        self._first, lengths = episodes.first[episodes.starts][order], lengths[order]
        is_truncated = episodes.is_truncated[episodes.starts][order]
        self._is_whole = (lengths == episodes.horizon) | ~is_truncated
        self._running = np.searchsorted(-lengths, -np.arange(lengths[0] + 1))
        """For each time, how many episodes have that step. The longest come first."""
        self.before, self.after = np.zeros((2, len(log_ratios)))
        """For each step, its episode's weight without that step's ratio, and with it."""
        logs, share = np.zeros(len(lengths)), 1.0
        for time, (count, left) in enumerate(zip(self._running, self._running[1:], strict=False)):
            rows = self._first[:count] + time
            self.before[rows] = share * np.exp(logs[:count])
            logs[:count] = np.minimum(logs[:count] + log_ratios[rows], _LARGEST_LOG)
            self.after[rows] = share * np.exp(logs[:count])
            broken = np.count_nonzero(~self._is_whole[left:count])
            self._lost = share * broken / len(lengths)
            share *= 1 + broken / max(left, 1)
        self._final = self.after[self._first + lengths - 1] * self._is_whole
        squares = np.square(self._final).sum()
        self.effective = float(self._final.sum() ** 2 / squares) if squares else 0.0
        """The effective sample size: so many of the policy's own episodes would say as much."""

    def check(self, fewest: float) -> None:
        """Raise a `DatasetError` unless the weights can carry an estimate."""
        episodes, final = self._episodes, self._final
        if self._lost > _MOST_LOST:
            raise DatasetError(
                f"the logged episodes break off by step {len(self._running) - 1:,}, before the "
                f"horizon of {episodes.horizon:,}. Use fqe, or pass a shorter horizon."
            )
        if self.effective < fewest * (1 - 1e-4):
            raise DatasetError(
                f"the effective sample size is {self.effective:.1f} of {len(final):,} episodes, "
                f"and {fewest:g} are needed: the policy acts too unlike the logs, for too long. "
                "Use fqe, or log more episodes of a policy that is more like it."
            )
        # Whatever the two policies are, weights average 1 if the logs can show all that it does.
        if abs(final.mean() - 1) > 4 * final.std() / np.sqrt(len(final)) + _MOST_LOST:
            raise DatasetError(
                f"the importance weights average {final.mean():.3g}, not 1. So the policy takes "
                "actions that the logs never or hardly tried, or the logged probabilities are "
                "wrong. For a Box they must be densities of the action scaled to [-1, 1]."
            )

    def plain(self, rng: np.random.Generator, confidence: float) -> Estimate:
        """The mean of the weighted returns."""
        reward = self._episodes.reward
        return self._estimate(*self._mean(self.after * reward, rng), reward, confidence)

    def doubly_robust(
        self, q: np.ndarray, v: np.ndarray, rng: np.random.Generator, confidence: float
    ) -> Estimate:
        """`q` values each logged action and `v` the policy's, for the steps that are then left."""
        surprise = self._episodes.reward - q
        value, error = self._mean(self.before * v + self.after * surprise, rng)
        return self._estimate(value, error, v + surprise, confidence)

    def weighted(self, rng: np.random.Generator, confidence: float) -> Estimate:
        """Each step's weights are divided by their mean. An ended episode keeps its last."""
        count = len(self._first)
        error = np.concatenate([self._normalized(x) for x in resamples(rng, count, count)]).std()
        value = self._normalized(np.ones((1, count)))[0]
        return self._estimate(value, error, self._episodes.reward, confidence)

    def _normalized(self, counts: np.ndarray) -> np.ndarray:
        episodes = self._episodes
        values, ended = np.zeros((2, len(counts)))
        for time, (count, left) in enumerate(zip(self._running, self._running[1:], strict=False)):
            rows = self._first[:count] + time
            weights = self.after[rows]
            paid, running = (counts[:, :count] @ np.c_[weights * episodes.reward[rows], weights]).T
            values += episodes.gamma**time * paid / np.maximum(running + ended, 1e-300)
            ended += counts[:, left:count] @ self._final[left:count]
        return values

    def _mean(self, terms: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
        """That of the episodes' totals, and its standard error."""
        totals = self._episodes.totals(terms)
        means = [x @ totals / x.sum(1) for x in resamples(rng, len(totals), len(totals))]
        return totals.mean(), np.concatenate(means).std()

    def _estimate(
        self, value: float, error: float, terms: np.ndarray, confidence: float
    ) -> Estimate:
        """No resample has the rare, heavy episodes that the logs lack, so the error takes them in.

        Their weight is what the mean weight lacks of 1, and the totals of their unweighted `terms`
        spread as the others' do.
        """
        totals, final = self._episodes.totals(terms)[self._order], self._final
        squares = np.square(totals - np.average(totals, weights=final))
        unseen = max(1 - final.mean(), 0) * np.sqrt(np.average(squares, weights=final))
        return Estimate.around(value, np.hypot(error, unseen), self.effective, confidence)
