"""The range that discounted returns take, for algorithms that predict them on a fixed grid."""

from typing import Any

import numpy as np

from rlkit.data.returns import nstep_window

_LONGEST_WINDOW = 1000


def sampled_returns(buffer: Any, slots: np.ndarray, gamma: float) -> np.ndarray:
    """The discounted return from each slot. The mean of all stands in for a future that is cut."""
    steps = min(round(4 / (1 - gamma)), _LONGEST_WINDOW) if gamma < 1 else _LONGEST_WINDOW
    sums, discount, _ = nstep_window(buffer, slots[slots >= 0], gamma, steps)
    sums, seen = sums.reshape(-1), (1 - discount).sum()
    return sums + discount * sums.sum() / seen if seen else sums


def widened(low: float, high: float, returns: np.ndarray) -> tuple[float, float]:
    """Ends that hold `returns`. One that has to move leaves room, so that it moves seldom."""
    least, most = float(returns.min()), float(returns.max())
    return 1.5 * least if least < low else low, 1.5 * most if most > high else high
