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

# The arguments of pooling, in order. Only these defaults of the later ones are covered.
_WINDOW = ("kernel_size", "stride", "padding")
_AVERAGE_DEFAULTS = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
_POOL_DEFAULTS = _AVERAGE_DEFAULTS | {"dilation": 1, "return_indices": False}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("it calls `one_hot` without `num_classes`, so shapes depend on data")
    zeros = torch.zeros(*tensor.shape, num_classes, dtype=torch.int64, device=tensor.device)
    return zeros.scatter(-1, tensor[..., None], 1)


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
    if not (centre.is_cpu and spread.is_cpu):  # the noise is then the device's own
        return None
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


def _bernoulli(input: Tensor, *args: object, **options: object) -> Tensor | None:
    """A uniform number for each element, which is also how PyTorch draws on a CPU."""
    if args or options or not input.is_cpu or input.dtype not in (torch.float32, torch.float64):
        return None
    chance = input.detach()
    message = "Cannot sample from probabilities that are not between 0 and 1."
    require(((chance >= 0) & (chance <= 1)).all(), lambda: RuntimeError(message))
    return (torch.rand(chance.shape, dtype=chance.dtype) < chance).to(chance.dtype).contiguous()


class _Cumprod(torch.autograd.Function):
    """In a trace, PyTorch's own gradient takes several operations for each place on the axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x, result := x.cumprod(dim))
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x, result), dim = ctx.saved_tensors, ctx.dim
        if torch.is_grad_enabled():  # a second derivative may follow
            return torch.ops.aten.cumprod_backward(grad, x, dim, result), None

        def slope(factors: Tensor, products: Tensor) -> Tensor:
            return (grad * products).flip(dim).cumsum(dim).flip(dim) / factors

        # The first zero gets the gradient that it would have as a one, and later factors get none.
        zeros = (x == 0).cumsum(dim)
        is_first = (x == 0) & (zeros == 1)
        lifted = torch.where(is_first, 1, x)
        at_first = torch.where(is_first, slope(lifted, lifted.cumprod(dim)), 0)
        return torch.where(zeros == 0, slope(x, result), at_first), None


def _cumprod(input: Tensor, dim: int, **options: object) -> Tensor | None:
    is_plain = input.is_floating_point() and not torch._C._are_functorch_transforms_active()
    if options or not (is_plain and input.requires_grad and input.ndim):
        return None
    return _Cumprod.apply(input, dim)


def _lstm(*args: Any, **options: Any) -> Any:
    """Without oneDNN's kernel, PyTorch runs an LSTM as products and gates."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.lstm(*args, **options)
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def _group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if input.ndim < 2 or input.shape[1] % num_groups or not input.numel():
        return None
    groups = input.reshape(len(input), num_groups, -1)
    result = F.layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    per_channel = (-1, *[1] * (input.ndim - 2))
    result = result if weight is None else result * weight.view(per_channel)
    return result if bias is None else result + bias.view(per_channel)


def _pool(rank: int, is_max: bool, input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    options |= zip((*_WINDOW, *_AVERAGE_DEFAULTS), args, strict=False)
    size, stride, padding = (options.pop(name, None) for name in _WINDOW)
    if _POOL_DEFAULTS | options != _POOL_DEFAULTS or not input.is_floating_point():
        return None
    sizes, strides, widths = (
        [n] * rank if isinstance(n, int) else list(n) * (rank // len(n))
        for n in (size, stride or size, padding or 0)
    )
    if any(widths):
        sides = [width for width in reversed(widths) for _ in range(2)]
        input = F.pad(input, sides, value=-torch.inf if is_max else 0)
    for length, step in zip(sizes, strides, strict=True):
        input = input.unfold(-rank, length, step)
    windows = input.flatten(-rank)
    return windows.max(-1).values if is_max else windows.mean(-1)


REWRITES: dict[Any, Callable[..., Tensor | None]] = {
    F.one_hot: _one_hot,
    torch.tensor: _tensor,
    torch.normal: _normal,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.cumprod: _cumprod,
    Tensor.cumprod: _cumprod,
    torch.lstm: _lstm,
    F.group_norm: _group_norm,
    F.max_pool1d: partial(_pool, 1, True),
    F.max_pool2d: partial(_pool, 2, True),
    F.avg_pool1d: partial(_pool, 1, False),
    F.avg_pool2d: partial(_pool, 2, False),
}
