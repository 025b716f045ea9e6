"""PyTorch functions that have no rule of their own, in terms of operations that do.

A rewrite returns None for arguments that it does not cover.
"""

import math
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

_REDUCTIONS = ("none", "mean", "sum")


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


def _as_sample(value: Tensor, parameters: Tensor) -> Tensor:
    """The gradient of a sample is zero, which to an optimiser is not the same as none."""
    if not (parameters.requires_grad and torch.is_grad_enabled()):
        return value.detach()
    return value.detach().where(torch.ones((), dtype=torch.bool), parameters.to(value.dtype))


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
    return _as_sample(torch.randn(shape, dtype=dtype) * std + mean, centre + spread)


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
    hits = torch.rand(chance.shape, dtype=chance.dtype) < chance
    return _as_sample(hits.to(chance.dtype), input).contiguous()


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str
) -> Tensor | None:
    """PyTorch's own checks the variance with a branch on data."""
    shapes = input.shape, (*input.shape[:-1], 1)
    if not (isinstance(var, Tensor) and var.shape in shapes and reduction in _REDUCTIONS):
        return None
    require(~(var < 0).any(), lambda: ValueError("`gaussian_nll_loss` got a negative variance."))
    floored = var + (var.clamp(min=eps) - var).detach()
    loss = 0.5 * (floored.log() + (input - target).square() / floored + full * math.log(math.tau))
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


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


class _RecurrentProduct(torch.autograd.Function):
    """`state @ weight.T` at one step of a sequence, with one gradient of `weight` for all steps.

    Each step leaves its part in `parts`, under the number of the backward pass. The first step,
    which such a pass reaches last, multiplies them all at once.
    """

    @staticmethod
    def forward(
        ctx: Any, state: Tensor, weight: Tensor, parts: dict[int, list[Any]], is_first: bool
    ) -> Tensor:
        ctx.save_for_backward(state, weight)
        ctx.parts, ctx.is_first = parts, is_first
        return state @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state, weight = ctx.saved_tensors
        parts = ctx.parts.setdefault(torch._C._current_graph_task_id(), [])
        parts.append((grad, state))
        if not ctx.is_first:
            return grad @ weight, None, None, None
        grads, states = (torch.cat(each) for each in zip(*parts, strict=True))
        return grad @ weight, grads.T @ states, None, None


def _lstm_layer(
    inputs: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor], biased: bool, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer, on `[time, batch, feature]`."""
    steps = F.linear(inputs, weights[0], weights[2] + weights[3] if biased else None).unbind()
    transformed = torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu")
    parts: dict[int, list[Any]] = {}
    outputs: list[Tensor] = []
    for driven in steps[::-1] if reverse else steps:
        if transformed:
            gates = driven + h @ weights[1].T
        else:
            gates = driven + _RecurrentProduct.apply(h, weights[1], parts, not outputs)
        admit, keep, new, emit = gates.chunk(4, 1)
        c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
        h = emit.sigmoid() * c.tanh()
        h = h @ weights[-1].T if len(weights) % 2 else h  # with `proj_size`
        outputs.append(h)
    return torch.stack(outputs[::-1] if reverse else outputs), h, c


def _lstm(x: Tensor, state: Any, *args: Any, **options: object) -> tuple[Tensor, ...] | None:
    """On a CPU, `nn.LSTM` is one kernel of oneDNN's. This is its products and gates."""
    if options or isinstance(state, Tensor) or not x.is_cpu:  # a tensor there is a packed one's
        return None
    weights, biased, layers, dropout, training, both_ways, batch_first = args
    x, ways = x.transpose(0, 1) if batch_first else x, 1 + both_ways
    each = len(weights) // (layers * ways)
    finals = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        for n in range(layer * ways, (layer + 1) * ways):
            own = weights[n * each : (n + 1) * each]
            finals.append(_lstm_layer(x, state[0][n], state[1][n], own, biased, n % ways == 1))
        x = torch.cat([final[0] for final in finals[-ways:]], -1)
    _, h, c = zip(*finals, strict=True)
    return x.transpose(0, 1) if batch_first else x, torch.stack(h), torch.stack(c)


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


REWRITES: dict[Any, Callable[..., Any]] = {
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
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.group_norm: _group_norm,
    F.max_pool1d: partial(_pool, 1, True),
    F.max_pool2d: partial(_pool, 2, True),
    F.avg_pool1d: partial(_pool, 1, False),
    F.avg_pool2d: partial(_pool, 2, False),
}
