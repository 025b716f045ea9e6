"""The noise that distributions sample with. It is drawn on the CPU, whatever the device.

One call into PyTorch's generator costs more than a small captured step, so an acting step gets its
noise as an input, drawn by NumPy. Anywhere else, and past what was supplied, PyTorch draws it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from rlkit.nn.context import set_to
from rlkit.spaces import ActionCodec

_supply: ContextVar[dict[str, Tensor] | None] = ContextVar("noise", default=None)
_correlating = ContextVar("correlating", default=False)


def noise_sizes(actions: ActionCodec) -> dict[str, int]:
    """How many numbers of each kind, per row, are enough to sample any head once."""
    sizes = {"uniform": 0, "normal": 0}
    for leaf in actions.leaves:
        per_entry = max(leaf.counts) + 1 if leaf.kind == "choice" else 1
        sizes["normal" if leaf.kind == "box" else "uniform"] += leaf.size * per_entry
    return {kind: size for kind, size in sizes.items() if size}


def supplied(noise: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Sample from these `[rows, numbers]`, each of which is used once."""
    return set_to(_supply, dict(noise))


@contextmanager
def correlated(last: Tensor, correlation: float) -> Iterator[Tensor]:
    """Sample Gaussians from noise that follows the last step's, and yield that noise.

    Each number is standard normal by itself, so a sample has its distribution's own density.

    Args:
        last: `[rows, numbers]`, as yielded a step before. Zeros start an episode.
        correlation: Between a number and the one a step before.

    Raises:
        ValueError: The block has sampled no Gaussian.
    """
    fresh = normal_like(last)
    noise = torch.where(last == 0, fresh, correlation * last + (1 - correlation**2) ** 0.5 * fresh)
    supply = {**(_supply.get() or {}), "normal": noise}
    with set_to(_supply, supply), set_to(_correlating, True):
        yield noise
    if supply["normal"] is noise:
        raise ValueError(
            "noise_correlation has no effect: this policy explores with no Gaussian that rlkit "
            "samples. Leave it out, have the head return a Normal, or draw with "
            "rlkit.nn.normal_like."
        )


def is_correlating() -> bool:
    """Whether `normal_like` gives the noise of `correlated`."""
    return _correlating.get()


def _like(x: Tensor, kind: str, draw: Callable[..., Tensor]) -> Tensor:
    supply, size = _supply.get() or {}, math.prod(x.shape[1:])
    left = supply.get(kind)
    if left is None or left.shape[:1] != x.shape[:1] or left.shape[1] < size:
        return draw(x.shape, dtype=torch.float32).to(x.device)
    supply[kind] = left[:, size:]
    return left[:, :size].reshape(x.shape)


def uniform_like(x: Tensor) -> Tensor:
    """Seeded noise in [0, 1), with the shape and device of `x`."""
    return _like(x, "uniform", torch.rand)


def normal_like(x: Tensor) -> Tensor:
    """Seeded standard normal noise, with the shape and device of `x`."""
    return _like(x, "normal", torch.randn)
