"""The linear algebra of natural gradients, on flat vectors of weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture import across, require
from rlkit.errors import NonFiniteError

__all__ = ["add_to", "flat_gradient", "free_weights", "line_search", "natural_step"]

Product = Callable[[np.ndarray], np.ndarray]


def free_weights(module: nn.Module) -> list[nn.Parameter]:
    """Those that are not frozen, in the order of a flat vector."""
    return [weight for weight in module.parameters() if weight.requires_grad]


def flat_gradient(value: Tensor, module: nn.Module, differentiable: bool = False) -> Tensor:
    """The gradient of `value` in the module's free weights, checked to be finite.

    Unless it is `differentiable`, and so only a part of a formula, it is the mean over learners.
    """
    parts = torch.autograd.grad(
        value, free_weights(module), create_graph=differentiable, materialize_grads=True
    )
    flat = torch.cat([part.reshape(-1) for part in parts])
    flat = flat if differentiable else across.mean(flat)
    message = (
        "The actor's gradient is NaN or infinite. This step changed no weights. Look for huge "
        "rewards or observations, or a fault in a loss."
    )
    require(flat.detach().isfinite().all(), lambda: NonFiniteError(message))
    return flat


@torch.no_grad()
def add_to(module: nn.Module, vector: Tensor) -> None:
    """Add a flat vector to the module's free weights."""
    weights = free_weights(module)
    for weight, part in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
        weight.add_(part.view_as(weight))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """`a @ b` would round by the number of threads that BLAS has."""
    return (a * b).sum()


def conjugate_gradient(product: Product, b: np.ndarray, iterations: int) -> np.ndarray:
    """Approximately solve `product(x) = b`, for a symmetric, positive definite product."""
    residual = direction = np.asarray(b, float)
    x, error = np.zeros_like(residual), _dot(residual, residual)
    solved = 1e-10 * error  # past that, the products' rounding is all that is left to fit
    for _ in range(iterations):
        if error <= solved:
            break
        pushed = product(direction)
        if (curvature := _dot(direction, pushed)) <= 0:
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * pushed
        error, before = _dot(residual, residual), error
        direction = residual + error / before * direction
    return x


def natural_step(fisher: Product, gradient: np.ndarray, kl: float, iterations: int) -> np.ndarray:
    """The step along F⁻¹g whose divergence, to second order, is `kl`: ½ stepᵀ F step = kl."""
    direction = conjugate_gradient(fisher, gradient, iterations)
    curvature = _dot(direction, fisher(direction))
    return direction * (np.sqrt(2 * kl / curvature) if curvature > 0 else 0)


def line_search(
    outcome: Callable[[float], tuple[float, float]], max_kl: float, shrink: float, tries: int
) -> float:
    """The first of 1, `shrink`, `shrink`², ... that gains within `max_kl`; 0 if none does.

    `outcome(fraction)` is the gain and the divergence of that fraction of a step.
    """
    for attempt in range(tries):
        gain, kl = outcome(shrink**attempt)
        if gain > 0 and kl <= max_kl:  # false for NaN too
            return shrink**attempt
    return 0.0
