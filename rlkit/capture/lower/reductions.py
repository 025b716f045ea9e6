"""ATen's reductions, sorts, softmaxes and losses, as statements. See `rules` for the convention."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit.capture.ir.expr import Expr, Load, Unsupported, apply, checked, positions, where
from rlkit.capture.ir.graph import Graph, scratch
from rlkit.capture.lower.elementary import exp, log, sqrt
from rlkit.capture.lower.pointwise import log_sigmoid, maximum, minimum, power
from rlkit.capture.lower.rules import RULES, rule

Axes = int | Sequence[int] | None

# Scans and sorts compare every pair along their axis, which is the fastest way for short axes.
MAX_PAIRWISE_AXIS = 512


def _axes(x: Expr, axes: Axes) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes or range(len(x.shape)))


def _count(x: Expr, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes)) if x.shape else 1


def mean(g: Graph, x: Expr, axes: Axes = None, keep: bool = True) -> Expr:
    return g.reduce("add", x, _axes(x, axes), keep) / _count(x, axes)


def _reduce(
    how: str,
    g: Graph,
    out: Tensor,
    x: Load,
    axes: Axes = None,
    keep: bool = False,
    **options: object,
) -> Load:
    return g.reduce(how, x.to(out.dtype), _axes(x, axes), keep)


def _logical(
    how: str, g: Graph, out: Tensor, x: Load, axes: Axes = None, keep: bool = False
) -> Any:
    return g.reduce(how, x.to(torch.bool), [] if axes == [] else _axes(x, axes), keep)


def _position(how: str, g: Graph, x: Load, axis: int, keep: bool) -> Expr:
    """The first position of the extreme value. NaN counts as the extreme, as in PyTorch."""
    if not x.rank:
        return Load(None, (), ())
    found = x.eq(g.reduce(how, x, [axis])) | x.ne(x)
    return g.reduce("min", where(found, positions(x.shape, axis), x.shape[axis]), [axis], keep)


def _extreme(
    how: str, g: Graph, out: Any, x: Load, axis: int | Load | None = None, keep: bool = False
) -> Any:
    if axis is None:
        return g.reduce(how, x, _axes(x, None), keep=False)
    if isinstance(axis, Load):
        return apply(how, x.to(out.dtype), axis.to(out.dtype))
    return g.reduce(how, x, [axis], keep), _position(how, g, x, axis, keep)


def _arg_extreme(
    how: str, g: Graph, out: Tensor, x: Load, axis: int | None = None, keep: bool = False
) -> Expr:
    if axis is None:
        return _position(how, g, g.reshape(x, [math.prod(x.shape)]), 0, keep=False)
    return _position(how, g, x, axis, keep)


RULES.update(
    sum=partial(_reduce, "add"),
    prod=partial(_reduce, "mul"),
    amax=partial(_reduce, "max"),
    amin=partial(_reduce, "min"),
    any=partial(_logical, "max"),
    all=partial(_logical, "min"),
    max=partial(_extreme, "max"),
    min=partial(_extreme, "min"),
    argmax=partial(_arg_extreme, "max"),
    argmin=partial(_arg_extreme, "min"),
)


@rule("mean")
def _mean(
    g: Graph, out: Tensor, x: Load, axes: Axes = None, keep: bool = False, **options: object
) -> Expr:
    return mean(g, x.to(out.dtype), axes, keep)


@rule("var")
def _var(
    g: Graph,
    out: object,
    x: Load,
    axes: Axes = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Expr:
    deviation = x - mean(g, x, axes)
    total = g.reduce("add", deviation * deviation, _axes(x, axes), keepdim)
    return total / max(_count(x, axes) - (1 if correction is None else correction), 0)


@rule("std")
def _std(g: Graph, out: Tensor, *args: Any, **options: Any) -> Expr:
    return sqrt(_var(g, out, *args, **options))


@rule("var_mean")
def _var_mean(
    g: Graph, out: object, x: Load, axes: Axes = None, **options: Any
) -> tuple[Expr, Expr]:
    return _var(g, out, x, axes, **options), mean(g, x, axes, options.get("keepdim", False))


@rule("linalg_vector_norm")
def _norm(
    g: Graph,
    out: Tensor,
    x: Load,
    order: float = 2,
    axes: Axes = None,
    keep: bool = False,
    **_: object,
) -> Expr:
    size = abs(x.to(out.dtype))
    if math.isinf(order):
        return g.reduce("max" if order > 0 else "min", size, _axes(x, axes), keep)
    if order == 0:
        return g.reduce("add", size.ne(0).to(out.dtype), _axes(x, axes), keep)
    return power(g.reduce("add", power(size, order), _axes(x, axes), keep), 1 / order)


@rule("logsumexp")
def _logsumexp(g: Graph, out: Tensor, x: Load, axes: Axes, keep: bool = False) -> Load:
    value = x.to(out.dtype)
    peak = g.reduce("max", value, _axes(x, axes))
    shift = where(abs(peak).eq(math.inf), 0, peak)
    return g.reshape(log(g.reduce("add", exp(value - shift), _axes(x, axes))) + shift, out.shape)


@rule("_softmax")
def _softmax(g: Graph, out: Tensor, x: Load, axis: int, to_float: bool) -> Expr:
    weight = g.copy(exp(x - g.reduce("max", x, [axis])))
    return weight / g.reduce("add", weight, [axis])


@rule("_safe_softmax")
def _safe_softmax(g: Graph, out: Tensor, x: Load, axis: int, dtype: object = None) -> Expr:
    """Attention's softmax, which is zero where everything is masked."""
    x = g.copy(x.to(out.dtype))
    return where(g.reduce("max", x, [axis]).eq(-math.inf), 0, _softmax(g, out, x, axis, False))


@rule("_log_softmax")
def _log_softmax(g: Graph, out: Tensor, x: Load, axis: int, to_float: bool) -> Expr:
    shifted = x - g.reduce("max", x, [axis])
    return shifted - g.copy(log(g.reduce("add", exp(shifted), [axis])))


@rule("_softmax_backward_data")
def _softmax_backward(g: Graph, out: Tensor, grad: Load, y: Load, axis: int, dtype: object) -> Expr:
    return y * (grad - g.reduce("add", grad * y, [axis]))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(
    g: Graph, out: object, grad: Load, y: Load, axis: int, dtype: object
) -> Expr:
    return grad - exp(y) * g.reduce("add", grad, [axis])


def _pairs(x: Load, axis: int) -> tuple[Load, Load, Load]:
    """Along a new last axis: the other elements' values, their positions, and one's own."""
    size = x.shape[axis]
    if size > MAX_PAIRWISE_AXIS:
        raise Unsupported(f"it sorts or scans an axis longer than {MAX_PAIRWISE_AXIS}")
    shape, strides = (*x.shape, size), [*x.strides, x.strides[axis]]
    strides[axis % x.rank] = 0
    return x.strided(shape, strides), positions(shape, -1), positions(shape, axis % x.rank)


@rule("cumsum")
def _cumsum(g: Graph, out: Tensor, x: Load, axis: int, **options: object) -> Load:
    if not x.rank:
        return x
    others, other, own = _pairs(x, axis)
    return g.reduce("add", where(other <= own, others.to(out.dtype), 0), [-1], keep=False)


@rule("sort")
def _sort(
    g: Graph, out: object, x: Load, dim: int = -1, descending: bool = False, **options: object
) -> tuple[Load, Load]:
    def below(a: Load, b: Load) -> Expr:
        return (a < b) | (a.eq(a) & b.ne(b))  # NaN is the largest

    if not x.rank:
        return x, Load(None, (), ())
    others, other, own = _pairs(x, dim)
    a, b = (x.unsqueeze(-1), others) if descending else (others, x.unsqueeze(-1))
    ahead = below(a, b) | (~below(b, a) & (other < own))
    rank = g.reduce("add", ahead.to(torch.int32), [-1], keep=False)
    values, indices = scratch(x.shape, x.dtype), scratch(x.shape, torch.int64)
    for result, source in ((values, x), (indices, positions(x.shape, dim))):
        strides = list(result.strides)
        offset, strides[dim] = rank.to(torch.int64) * strides[dim], 0
        g.assign(Load(result.buffer, x.shape, strides, 0, (offset,)), source)
    return values, indices


@rule("topk")
def _topk(
    g: Graph,
    out: object,
    x: Load,
    k: int,
    axis: int = -1,
    largest: bool = True,
    ordered: bool = True,
) -> tuple[Load, ...]:
    if not ordered or not x.rank:
        raise Unsupported("it calls `topk` on a scalar or with sorted=False")
    return tuple(part.narrow(axis, 0, k) for part in _sort(g, out, x, axis, largest))


def _reduced(g: Graph, loss: Expr, reduction: int) -> Expr:
    """ATen numbers its reductions: none, mean, sum."""
    if reduction == 0:
        return loss
    total = g.reduce("add", loss, _axes(loss, None), keep=False)
    return total / _count(loss, None) if reduction == 1 else total


def _spread(grad: Load, slope: Expr, reduction: int) -> Expr:
    return slope * (grad / _count(slope, None) if reduction == 1 else grad)


def _huber(error: Expr, delta: float) -> Expr:
    return where(abs(error) < delta, error * error * 0.5, (abs(error) - 0.5 * delta) * delta)


def _huber_slope(error: Expr, delta: float) -> Expr:
    return minimum(maximum(error, -delta), delta)


def _cross_entropy_of_logits(
    g: Graph,
    out: object,
    x: Load,
    y: Load,
    weight: Load | None = None,
    pos: Load | None = None,
    reduction: int = 1,
) -> Expr:
    loss = (1 - y) * x - log_sigmoid(x) * (1 if pos is None else (pos - 1) * y + 1)
    return _reduced(g, loss if weight is None else loss * weight, reduction)


def _class_weights(x: Load, target: Load, weight: Load | None, ignored: int) -> Expr:
    """`[..., classes]`: each sample's weight at its target class, and zero elsewhere."""
    label = target.unsqueeze(-1)
    valid = label.eq(ignored) | ((label >= 0) & (label < x.shape[-1]))
    hit = checked(label, valid, 0).eq(positions(x.shape, -1)) & label.ne(ignored)
    return hit.to(x.dtype) * (1 if weight is None else weight)


@rule("nll_loss_forward")
def _nll_loss(
    g: Graph, out: object, x: Load, target: Load, weight: Load | None, reduction: int, ignored: int
) -> tuple[Expr, Any]:
    weights = _class_weights(x, target, weight, ignored)
    losses = g.reduce("add", where(weights.ne(0), -x * weights, 0), [-1], keep=False)
    if reduction == 0:
        return losses, 0
    total = _reduced(g, weights, 2)
    return _reduced(g, losses, 2) / (total if reduction == 1 else 1), total


@rule("nll_loss_backward")
def _nll_loss_backward(g: Graph, out: Tensor, grad: Load, *args: Any) -> Expr:
    x, target, weight, reduction, ignored, total = args
    weights = _class_weights(x, target, weight, ignored)
    return where(weights.ne(0), -weights * grad.unsqueeze(-1) / (total if reduction == 1 else 1), 0)


RULES.update(
    mse_loss=lambda g, out, x, y, reduction=1: _reduced(
        g, power(x.to(out.dtype) - y, 2), reduction
    ),
    mse_loss_backward=lambda g, out, grad, x, y, reduction: _spread(grad, (x - y) * 2, reduction),
    huber_loss=lambda g, out, x, y, reduction=1, delta=1.0: _reduced(
        g, _huber(x.to(out.dtype) - y, delta), reduction
    ),
    huber_loss_backward=lambda g, out, grad, x, y, reduction, delta: _spread(
        grad, _huber_slope(x - y, delta), reduction
    ),
    smooth_l1_loss=lambda g, out, x, y, reduction=1, beta=1.0: _reduced(
        g, _huber(x.to(out.dtype) - y, beta) / beta, reduction
    ),
    smooth_l1_loss_backward=lambda g, out, grad, x, y, reduction, beta: _spread(
        grad, _huber_slope(x - y, beta) / beta, reduction
    ),
    binary_cross_entropy_with_logits=_cross_entropy_of_logits,
    log_sigmoid_forward=lambda g, out, x: (log_sigmoid(x), 0),
)
