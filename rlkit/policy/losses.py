"""Formulas that several algorithms share."""

from typing import Any

from torch import Tensor


def weighted_mean(loss: Tensor, batch: Any) -> Tensor:
    """The mean of one loss per row, under the sample's `weight` if it has one."""
    return (loss * batch.weight if "weight" in batch else loss).mean()


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std() + 1e-8) if len(x) > 1 else x
