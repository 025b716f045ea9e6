"""Statistics across the learners of a run. With one learner, each function changes nothing.

They work anywhere inside `policy.update`. A captured step stays native if it reduces only tensors.
Every learner must make the same calls in the same order, so never call one under a condition on a
learner's own data. Integers outside tensors are exact up to 2**53.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.exchanges import How, present, reducer

__all__ = ["count", "first", "gather", "maximum", "mean", "minimum", "share", "total"]

T = TypeVar("T")
Numbers = TypeVar("Numbers", Tensor, np.ndarray, float, int)


def count() -> int:
    """How many learners are making this update."""
    return 1 if (peers := present.peers) is None else peers.count


def share(size: int) -> int:
    """One learner's part of so many rows, rounded up."""
    return size if (peers := present.peers) is None else -(-size // peers.count)


def total(x: Numbers) -> Numbers:
    """The sum of the learners' numbers, arrays or tensors of one shape. Gradients flow through."""
    return x if present.peers is None else _reduced(x, "sum")


def mean(x: Any) -> Any:
    """Likewise, their mean. So `mean(x.mean())` is the mean over the whole of a shared batch."""
    return x if (peers := present.peers) is None else _reduced(x, "sum") / peers.count


def maximum(x: Numbers) -> Numbers:
    """The largest of the learners' values, entry by entry. No gradient flows through."""
    return x if present.peers is None else _reduced(x, "max")


def minimum(x: Numbers) -> Numbers:
    """The least of the learners' values, entry by entry. No gradient flows through."""
    return x if present.peers is None else _reduced(x, "min")


def gather(value: T) -> list[T]:
    """Each learner's value, of any kind that pickles, in the order of the learners."""
    return [value] if (peers := present.peers) is None else peers.gather(value)


def first(value: T) -> T:
    """The first learner's value, such as a random draw on which all must agree."""
    return value if (peers := present.peers) is None else peers.gather(value)[0]


def _reduced(x: Any, how: How) -> Any:
    if not isinstance(x, Tensor):
        return _reduced_in_numpy(x, how)
    if how == "sum" and x.requires_grad:
        return _Sum.apply(x)
    reducer(how)(result := _copy(x if how != "sum" or x.is_floating_point() else x.long()))
    return result


def _reduced_in_numpy(x: float | np.ndarray, how: How) -> Any:
    # Always in float64, as one learner may have the int 0 where another has a float. The last cell
    # tells them whether any had.
    array = np.asarray(x)
    is_float = array.dtype.kind == "f"
    cells = np.append(array.astype(np.float64), -is_float if how == "min" else is_float)
    reducer(how)(torch.from_numpy(cells))
    dtype = array.dtype if is_float else np.float64 if cells[-1] else np.int64
    result = cells[:-1].reshape(array.shape).astype(dtype)
    return result if isinstance(x, np.ndarray) or array.ndim else result.item()


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


class _Sum(torch.autograd.Function):
    """Each learner's loss depends on every learner's part, so their gradients are summed too."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.reduce = reducer("sum")
        context.reduce(result := _copy(x))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        context.reduce(result := _copy(gradient))
        return result
