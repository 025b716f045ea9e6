"""What one call of `Collector.collect` reports."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Summary(NamedTuple):
    """Statistics over all the numbers in an array."""

    mean: float
    std: float
    min: float
    max: float


class CollectStats:
    """The steps and the finished episodes of one call of `collect`.

    Off-policy training makes one of these every few steps and seldom reads it, so the arrays are
    joined and summarised only on request.
    """

    n_collected_steps: int
    n_collected_episodes: int
    collect_time: float

    def __init__(
        self,
        n_collected_steps: int,
        n_collected_episodes: int,
        collect_time: float,
        returns: Sequence[np.ndarray] = (),
        lens: Sequence[np.ndarray] = (),
        metrics: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        """`returns` and `lens` come in pieces, one for each step at which episodes ended."""
        self.n_collected_steps = n_collected_steps
        self.n_collected_episodes = n_collected_episodes
        self.collect_time = collect_time
        self._returns = returns
        self._lens = lens
        self._metrics = metrics

    @property
    def returns(self) -> np.ndarray:
        """Unclipped returns in order of finishing: `[episode]`, or `[episode, k]` for vectors."""
        return np.concatenate(self._returns) if self._returns else np.zeros(0)

    @property
    def lens(self) -> np.ndarray:
        """Episode lengths, in the order of `returns`."""
        return np.concatenate(self._lens) if self._lens else np.zeros(0, np.int64)

    @property
    def returns_stat(self) -> Summary | None:
        """Mean, std, min and max of `returns`; None if no episode finished."""
        return _summarise(self.returns)

    @property
    def lens_stat(self) -> Summary | None:
        """Mean, std, min and max of `lens`; None if no episode finished."""
        return _summarise(self.lens)

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """A value per finished episode: "success_rate", `info_metrics`, and what hooks measured."""
        return {name: np.array(values) for name, values in (self._metrics or {}).items()}

    @property
    def collect_speed(self) -> float:
        """Steps per second."""
        return self.n_collected_steps / max(self.collect_time, 1e-9)

    def __repr__(self) -> str:
        return (
            f"CollectStats(n_collected_steps={self.n_collected_steps}, "
            f"n_collected_episodes={self.n_collected_episodes}, "
            f"returns_stat={self.returns_stat}, lens_stat={self.lens_stat}, "
            f"collect_time={self.collect_time:.3g})"
        )


def _summarise(values: np.ndarray) -> Summary | None:
    if not len(values):
        return None
    return Summary(*map(float, (values.mean(), values.std(), values.min(), values.max())))
