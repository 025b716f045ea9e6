"""Formulas that several algorithms share."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

__all__ = ["huber", "weighted_mean"]

Array = TypeVar("Array", Tensor, np.ndarray)


def weighted_mean(loss: Tensor, batch: Any) -> Tensor:
    """The mean of one loss per row, under the sample's `weight` if it has one."""
    if "weight" not in batch:
        return loss.mean()
    if not loss.ndim:
        raise ValueError(
            "A loss is already one number, so the weights of its samples (from prioritised replay "
            "or memory) cannot be applied. Return it without taking its mean or sum."
        )
    return (loss * batch.weight).mean()


def standardize(x: Array) -> Array:
    return (x - x.mean()) / (x.std() + 1e-8) if len(x) > 1 else x


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """One value per sample, whose gradient is the score-function estimate (Williams 1992)."""
    return -log_prob * advantage


def huber(error: Tensor, kappa: float = 1.0) -> Tensor:
    """Half the square of each error, continued by straight lines beyond `kappa`."""
    clipped = error.detach().clamp(-kappa, kappa)
    # Written so that the gradient is `clipped`, with no branch to differentiate.
    return clipped * (error - 0.5 * clipped)


def quantile_midpoints(quantiles: Tensor) -> Tensor:
    """The fractions 1/2N, 3/2N, ... for which the N entries of the last axis stand."""
    count = quantiles.shape[-1]
    return (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count


def quantile_huber_loss(
    quantiles: Tensor, targets: Tensor, fractions: Tensor | None = None, kappa: float = 1.0
) -> Tensor:
    """Quantile regression with a Huber loss (Dabney et al. 2018, arXiv:1806.06923, eq. 3).

    `quantiles` is `[..., N]` and `targets` is `[..., M]`; their leading axes broadcast, and are
    the shape of the result. `fractions` broadcasts to `quantiles`, and is the midpoints by
    default. The result is the mean over all N x M pairs; the paper's sum over N is N times that.
    """
    if fractions is None:
        fractions = quantile_midpoints(quantiles)
    error = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    fractions = fractions.unsqueeze(-1)
    weight = torch.where(error < 0, 1 - fractions, fractions)
    return (weight * huber(error, kappa)).mean((-2, -1)) / kappa


def advantage_weighted_loss(log_prob: Tensor, advantage: Tensor, max_weight: float) -> Tensor:
    """Cloning with the weight exp(advantage), which is bounded; one value per sample."""
    return -advantage.exp().clamp(max=max_weight) * log_prob
