"""Estimates from a few runs, with bootstrap intervals (Agarwal et al. 2021, arXiv:2108.13264)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 10_000
_SEED = 0  # the same runs give the same report
FEWEST_FOR_INTERVAL = 3
"""Resampling fewer runs gives back little but the runs themselves."""


class Estimate(NamedTuple):
    """A value and its 95% percentile bootstrap interval, which is None for under three runs."""

    value: float
    low: float | None
    high: float | None


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """The mean without the lowest and the highest `len(scores) // 4` scores.

    Raises `ValueError` unless there is one finite score for each run.
    """
    values = _checked(scores)
    resampled = _middle_mean(values[_resamples(len(values), RESAMPLES)])
    return _estimate(_middle_mean(values), resampled, len(values))


def probability_of_improvement(scores: Sequence[float], others: Sequence[float]) -> Estimate:
    """How likely a run of one method is to beat a run of another. A tie counts half."""
    return mean_improvement([(scores, others)])


def mean_improvement(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Estimate:
    """Its mean over envs, one pair for each. Runs are resampled within their env."""
    generator, values, resampled = np.random.default_rng(_SEED), [], []
    for scores, others in pairs:
        wins = (np.sign(_checked(scores)[:, None] - _checked(others)) + 1) / 2
        rows, columns = (generator.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in wins.shape)
        values.append(wins.mean())
        resampled.append(((rows @ wins) * columns).sum(axis=1))
    fewest = min(len(side) for pair in pairs for side in pair)
    return _estimate(np.mean(values), np.mean(resampled, axis=0), fewest)


def band(values: np.ndarray) -> tuple[np.ndarray, Any, Any]:
    """The interquartile mean and its interval at each point of curves, `[run, point]`."""
    middle = _middle_mean(values.T)
    if len(values) < FEWEST_FOR_INTERVAL:
        return middle, None, None
    picks = _resamples(len(values), RESAMPLES // 5)
    low, high = np.percentile([_middle_mean(point[picks]) for point in values.T], [2.5, 97.5], 1)
    return middle, low, high


def _middle_mean(values: np.ndarray) -> Any:
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def _resamples(count: int, times: int) -> np.ndarray:
    return np.random.default_rng(_SEED).integers(count, size=(times, count))


def _checked(scores: Sequence[float]) -> np.ndarray:
    values = np.asarray(scores, np.float64)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise ValueError(f"Give one finite score for each run, not {scores!r:.100}.")
    return np.sort(values)  # so that the order of the runs changes no interval


def _estimate(value: Any, resampled: np.ndarray, runs: int) -> Estimate:
    if runs < FEWEST_FOR_INTERVAL:
        return Estimate(float(value), None, None)
    return Estimate(float(value), *np.percentile(resampled, [2.5, 97.5]).tolist())
