"""PyTorch functions that have no rule of their own, in terms of operations that do.

A rewrite returns None for arguments that it does not cover.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.requirements import require

Sizes = int | Sequence[int]


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("it calls `one_hot` without `num_classes`, so shapes depend on data")
    return torch.zeros(*tensor.shape, num_classes, dtype=torch.int64).scatter(
        -1, tensor[..., None], 1
    )


def _tensor(data: object, **options: Any) -> Tensor | None:
    """The owner's floats are tensors in a trace, and `torch.tensor` warns of those."""
    if not isinstance(data, Tensor) or options.keys() - {"dtype", "device"}:
        return None
    return data.detach().to(**options, copy=True)


def _normal(
    mean: Tensor | float, std: Tensor | float = 1.0, *size: Sequence[int], **options: Any
) -> Tensor | None:
    if options.keys() - {"size"}:
        return None
    centre, spread = torch.as_tensor(mean), torch.as_tensor(std)
    shape = size[0] if size else options.get("size", (centre + spread).shape)
    message = "`torch.normal` got a standard deviation that is negative or NaN."
    require((spread >= 0).all(), lambda: RuntimeError(message))
    dtype = next((x.dtype for x in (mean, std) if isinstance(x, Tensor)), None)
    return (torch.randn(shape, dtype=dtype) * std + mean).detach()


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, **options: object
) -> Tensor | None:
    """The winner of a race of exponential times, which is also how PyTorch draws one sample."""
    if num_samples != 1 or options:
        return None
    weights = input.detach()
    valid = (weights.isfinite() & (weights >= 0)).all() & (weights.sum(-1) > 0).all()
    message = "Cannot sample from probabilities that are negative, not finite or all zero."
    require(valid, lambda: RuntimeError(message))
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if input.ndim < 2 or input.shape[1] % num_groups or not input.numel():
        return None
    groups = input.reshape(len(input), num_groups, -1)
    result = F.layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    per_channel = (-1, *[1] * (input.ndim - 2))
    result = result if weight is None else result * weight.view(per_channel)
    return result if bias is None else result + bias.view(per_channel)


def _windows(
    rank: int, x: Tensor, fill: float, size: Sizes, stride: Sizes | None, padding: Sizes
) -> Tensor:
    """`[..., *places, window]`."""
    sizes, strides, widths = (
        [n] * rank if isinstance(n, int) else list(n) * (rank // len(n))
        for n in (size, stride or size, padding)
    )
    if any(widths):
        x = F.pad(x, [width for width in reversed(widths) for _ in range(2)], value=fill)
    for length, step in zip(sizes, strides, strict=True):
        x = x.unfold(-rank, length, step)
    return x.flatten(-rank)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    **options: object,
) -> Tensor | None:
    if options.pop("dilation", 1) != 1 or any(options.values()) or not input.is_floating_point():
        return None
    return _windows(rank, input, -torch.inf, kernel_size, stride, padding).max(-1).values


def _average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    if ceil_mode or not count_include_pad or divisor_override or not input.is_floating_point():
        return None
    return _windows(rank, input, 0, kernel_size, stride, padding).mean(-1)


REWRITES: dict[Any, Callable[..., Tensor | None]] = {
    F.one_hot: _one_hot,
    torch.tensor: _tensor,
    torch.normal: _normal,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    F.group_norm: _group_norm,
    F.max_pool1d: partial(_max_pool, 1),
    F.max_pool2d: partial(_max_pool, 2),
    F.avg_pool1d: partial(_average_pool, 1),
    F.avg_pool2d: partial(_average_pool, 2),
}
