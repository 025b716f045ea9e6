"""Formulas that several algorithms share."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rlkit.capture import across
from rlkit.data import Batch, gae
from rlkit.nn.distributions import Choices, Distribution
from rlkit.nn.precision import beside, in_float64
from rlkit.nn.weighting import weighted_mean

__all__ = [
    "actor_critic_loss", "advantage_weighted_loss", "advantages_and_returns", "bellman_target",
    "clipped_surrogate", "critic_metrics", "huber", "mean_metrics",
    "quantile_huber_loss", "quantile_midpoints", "soft_actor_loss", "standardize",
    "temperature_loss", "weighted_mean",
]  # fmt: skip

Array = TypeVar("Array", Tensor, np.ndarray)


def mean_metrics(records: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric, over the records that have it."""
    if len(records) == 1:
        return records[0]
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def standardize(x: Array) -> Array:
    """`x` with mean 0 and spread 1, over all learners' rows. A single value stays as it is."""
    if across.count() == 1:
        return (x - x.mean()) / (x.std() + 1e-8) if len(x) > 1 else x
    # No learner has all the rows, so they pool sums. Those need float64, which one can do without.
    wide = in_float64(torch.as_tensor(x))
    sums = torch.stack([wide.sum(), wide.square().sum(), wide.new_full((), wide.numel())])
    total, squares, count = across.total(sums).unbind()
    # As `std` has it: PyTorch's is unbiased, and NumPy's is not.
    variance = (squares - total.square() / count).clamp_min(0) / (
        count - int(isinstance(x, Tensor))
    )
    result = (wide - total / count) / (variance.sqrt() + 1e-8)
    return (
        beside(result.to(x.dtype), x) if isinstance(x, Tensor) else result.numpy().astype(x.dtype)
    )


def advantages_and_returns(
    batch: Batch,
    value: np.ndarray,
    value_next: np.ndarray,
    gamma: float,
    gae_lambda: float,
    standardized: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """A rollout's generalised advantage estimates, and the critic's targets that go with them."""
    advantage = gae(batch.rew, value, value_next, batch.terminated, batch.end, gamma, gae_lambda)
    return standardize(advantage) if standardized else advantage, advantage + value


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's objective (Schulman et al. 2017, eq. 7), to maximise; one value per sample."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return torch.minimum(ratio * advantage, clipped * advantage)


def actor_critic_loss(
    batch: Batch,
    actor: Tensor,
    critic: Tensor,
    entropy: Tensor,
    value_weight: float,
    entropy_weight: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """One loss from the actor's and critic's losses and the entropy of each row; and metrics."""
    actor, critic, entropy = (weighted_mean(each, batch) for each in (actor, critic, entropy))
    loss = actor + value_weight * critic - entropy_weight * entropy
    return loss, {"actor_loss": actor, "critic_loss": critic, "entropy": entropy}


def bellman_target(batch: Batch, future: Tensor) -> Tensor:
    """The reward plus the discounted `future`, which is `[sample]` or `[sample, atom]`."""
    # `discount` is 0 after a termination only: a truncated episode still has a future.
    if future.ndim == 1:
        return batch.rew + batch.discount * future
    return batch.rew.unsqueeze(1) + batch.discount.unsqueeze(1) * future


def critic_metrics(batch: Batch, losses: Tensor, error: Tensor) -> dict[str, Tensor]:
    """`critic_loss`, from one loss per sample, and `priority`, from errors `[critic, sample]`."""
    return {"critic_loss": weighted_mean(losses, batch), "priority": error.abs().mean(0)}


def soft_actor_loss(
    batch: Batch, losses: Tensor, entropy: Tensor, tuning: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """One loss for the actor and the temperature, and metrics.

    Args:
        losses: The actor's, one per sample, as `entropy` is.
        tuning: The temperature's; None if that is not tuned.
    """
    loss = actor_loss = weighted_mean(losses, batch)
    if tuning is not None:
        loss = loss + weighted_mean(tuning, batch)
    return loss, {"actor_loss": actor_loss, "entropy": entropy.mean()}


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


def temperature_loss(
    log_factor: Tensor,
    entropy: Tensor,
    target: float | Tensor | None,
    distribution: Distribution,
    coordinate_entropy: float = -1.0,
) -> Tensor:
    """Haarnoja et al. 2018, eq. 18, in the logarithm of the temperature; one value per sample.

    With no `target`, that is `coordinate_entropy` for each coordinate of a Box, or 0.4 of the
    entropy of a uniform choice.
    """
    if target is None and isinstance(distribution, Choices):
        target = 0.4 * distribution.count_legal().squeeze(1).log()
    elif target is None:
        target = coordinate_entropy * math.prod(distribution.shape)
    return log_factor * (entropy.detach() - target)
