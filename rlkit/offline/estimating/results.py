"""What `estimate` returns, and how a bootstrap becomes an interval."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from rlkit.errors import DatasetError

RESAMPLES = 200
_AT_ONCE = 2**21


class Estimate(NamedTuple):
    """A mean return in the env's units, and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, error: float, samples: float, confidence: float) -> Self:
        """Student's interval, for a standard error that rests on so many independent `samples`."""
        half = _student((1 + confidence) / 2, max(samples - 1, 1)) * error
        return cls(float(value), float(value - half), float(value + half))


@dataclass(frozen=True, repr=False)
class Estimates:
    """The estimates that the logs support. `estimates["fqe"]` gives one by its estimator's name."""

    given: dict[str, Estimate]
    refused: dict[str, str]
    """Why each of the other estimators was left out."""
    deterministic: bool
    gamma: float
    horizon: int | None
    """The time limit. None if the logs show none, and the policy's episodes end without one."""
    confidence: float
    episodes: int
    """How many logged episodes count as starts."""
    logged_return: float
    """Their mean return, with the same `gamma` and `horizon`."""
    effective_episodes: float | None
    """The effective sample size of the importance weights, if there are any."""
    untried: float | None
    """How far "fqe" rests on actions that the logs did not try, from 0 to 1, if it was fitted."""

    def __getitem__(self, name: str) -> Estimate:
        if name in self.refused:
            raise DatasetError(f"{name} is refused: {self.refused[name]}")
        return self.given[name]

    def __contains__(self, name: object) -> bool:
        return name in self.given

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __repr__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """What was estimated and each result, as `rlkit estimate` prints them."""
        discount = "undiscounted" if self.gamma == 1 else f"discounted by {self.gamma:g}"
        span = "whole episodes" if self.horizon is None else f"up to {self.horizon:,} steps"
        acting = "deterministic" if self.deterministic else "sampling"
        lines = {
            "estimated": f"the {acting} policy's mean return, {discount}, over {span}",
            "logs": f"{self.episodes:,} episodes, with a mean return of {self.logged_return:.4g}",
        }
        if self.effective_episodes is not None:
            lines["effective"] = f"{self.effective_episodes:,.1f} episodes"
        if self.untried is not None:
            lines["untried"] = f"{self.untried:.1%}"
        for name, (value, low, high) in self.given.items():
            lines[name] = f"{value:.4g} ({100 * self.confidence:g}%: {low:.4g} to {high:.4g})"
        lines |= {name: f"refused: {reason}" for name, reason in self.refused.items()}
        return "\n".join(f"{name:<11}{text}" for name, text in lines.items())


def resamples(rng: np.random.Generator, episodes: int, size: int) -> Iterator[np.ndarray]:
    """Bootstrap weights `[resample, episode]`, in blocks, for work of `size` numbers a resample.

    They are exponential (Rubin 1981), so that no resample loses an action that the logs tried.
    `rlkit.reporting` resamples runs by whole counts instead, as its percentile intervals need.
    """
    block = max(1, _AT_ONCE // max(episodes, size))
    for start in range(0, RESAMPLES, block):
        yield rng.standard_exponential((min(block, RESAMPLES - start), episodes))


def _student(level: float, freedom: float) -> float:
    """A quantile of Student's t, by its expansion in powers of 1 / `freedom`."""
    z = NormalDist().inv_cdf(level)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
