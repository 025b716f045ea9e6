"""Formulas that several algorithms share."""

from typing import Any, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


def weighted_mean(loss: Tensor, batch: Any) -> Tensor:
    """The mean of one loss per row, under the sample's `weight` if it has one."""
    return (loss * batch.weight if "weight" in batch else loss).mean()


def standardize(x: Array) -> Array:
    return (x - x.mean()) / (x.std() + 1e-8) if len(x) > 1 else x


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """One value per sample, whose gradient is the score-function estimate (Williams 1992)."""
    return -log_prob * advantage
