"""For critics that learn the probabilities of a fixed set of returns."""

import numpy as np
import torch
from torch import Tensor

from rlkit.data import ReplayBuffer, nstep_window

__all__ = ["project", "sampled_returns"]

_LONGEST_WINDOW = 1000


def project(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Share each return's probability between the two nearest atoms of an even `support` (eq. 7).

    All are `[..., atoms]`. A return beyond the support goes to its end.
    """
    last = len(support) - 1
    position = ((returns - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    upper = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below, probabilities - upper)
    return projected.scatter_add(-1, below + 1, upper)


def sampled_returns(buffer: ReplayBuffer, slots: np.ndarray, gamma: float) -> np.ndarray:
    """The discounted return from each slot. The mean of all stands in for a future that is cut."""
    steps = min(round(4 / (1 - gamma)), _LONGEST_WINDOW) if gamma < 1 else _LONGEST_WINDOW
    sums, discount, _ = nstep_window(buffer, slots[slots >= 0], gamma, steps)
    sums, seen = sums.reshape(-1), (1 - discount).sum()
    return sums + discount * sums.sum() / seen if seen else sums
