"""ATen's reductions, sorts, softmaxes and losses, as statements. See `rules` for the convention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit.capture.ir.expr import (
    Expr,
    Load,
    Operand,
    Unsupported,
    apply,
    checked,
    neutral,
    positions,
    where,
)
from rlkit.capture.ir.graph import Graph, scratch
from rlkit.capture.lower.elementary import exp, log, log1p, sqrt
from rlkit.capture.lower.pointwise import clamp, log_sigmoid, maximum, power
from rlkit.capture.lower.rules import RULES, rule

Axes = int | Sequence[int] | None
Weights = Load | None


def _axes(x: Expr, axes: Axes) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes or range(len(x.shape)))


def _count(x: Expr, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes)) if x.shape else 1


def mean(g: Graph, x: Expr, axes: Axes = None, keep: bool = True) -> Expr:
    return g.reduce("add", x, _axes(x, axes), keep) / _count(x, axes)


def _total(how: str, g: Graph, out: Tensor, x: Load, axes: Axes = None, keep: bool = False) -> Load:
    return g.reduce(how, x.to(out.dtype), _axes(x, axes), keep)


def _logical(how: str, g: Graph, x: Load, axes: Axes = None, keep: bool = False) -> Load:
    return g.reduce(how, x.to(torch.bool), [] if axes == [] else _axes(x, axes), keep)


def _position(how: str, g: Graph, x: Load, axis: int | None = None, keep: bool = False) -> Expr:
    """The first position of the extreme value. NaN counts as the extreme, as in PyTorch."""
    if axis is None or not x.rank:
        return _position(how, g, g.reshape(x, [math.prod(x.shape)]), 0)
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


RULES.update(
    sum=partial(_total, "add"),
    prod=partial(_total, "mul"),
    amax=partial(_total, "max"),
    amin=partial(_total, "min"),
    any=partial(_logical, "max"),
    all=partial(_logical, "min"),
    max=partial(_extreme, "max"),
    min=partial(_extreme, "min"),
    argmax=partial(_position, "max"),
    argmin=partial(_position, "min"),
    mean=lambda g, out, x, axes=None, keep=False: mean(g, x.to(out.dtype), axes, keep),
    std=lambda g, *args, **options: sqrt(_var(g, *args, **options)),
    aminmax=lambda g, x, dim=None, keepdim=False: [
        g.reduce(how, x, _axes(x, dim), keepdim) for how in ("min", "max")
    ],
    count_nonzero=lambda g, x, axes=None: g.reduce(
        "add", x.ne(0).to(torch.int64), _axes(x, axes), keep=False
    ),
    nansum=lambda g, out, x, axes=None, keep=False: g.reduce(
        "add", where(x.ne(x), 0, x).to(out.dtype), _axes(x, axes), keep
    ),
)


@rule("var")
def _var(
    g: Graph, x: Load, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Expr:
    deviation = x - mean(g, x, axes)
    total = g.reduce("add", deviation * deviation, _axes(x, axes), keepdim)
    return total / max(_count(x, axes) - (1 if correction is None else correction), 0)


@rule("var_mean")
def _var_mean(g: Graph, x: Load, axes: Axes = None, **options: Any) -> tuple[Expr, Expr]:
    return _var(g, x, axes, **options), mean(g, x, axes, options.get("keepdim", False))


@rule("std_mean")
def _std_mean(g: Graph, *args: Any, **options: Any) -> tuple[Expr, Expr]:
    variance, centre = _var_mean(g, *args, **options)
    return sqrt(variance), centre


@rule("linalg_vector_norm", "norm")
def _norm(
    g: Graph, out: Tensor, x: Load, order: float = 2, axes: Axes = None, keep: bool = False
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
def _softmax(g: Graph, x: Load, axis: int, to_float: bool) -> Expr:
    weight = g.copy(exp(x - g.reduce("max", x, [axis])))
    return weight / g.reduce("add", weight, [axis])


@rule("_safe_softmax")
def _safe_softmax(g: Graph, out: Tensor, x: Load, axis: int, dtype: object = None) -> Expr:
    """Attention's softmax, which is zero where everything is masked."""
    x = g.copy(x.to(out.dtype))
    return where(g.reduce("max", x, [axis]).eq(-math.inf), 0, _softmax(g, x, axis, False))


@rule("_log_softmax")
def _log_softmax(g: Graph, x: Load, axis: int, to_float: bool) -> Expr:
    shifted = x - g.reduce("max", x, [axis])
    return shifted - g.copy(log(g.reduce("add", exp(shifted), [axis])))


@rule("_softmax_backward_data")
def _softmax_backward(g: Graph, grad: Load, y: Load, axis: int, dtype: object) -> Expr:
    return y * (grad - g.reduce("add", grad * y, [axis]))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(g: Graph, grad: Load, y: Load, axis: int, dtype: object) -> Expr:
    return grad - exp(y) * g.reduce("add", grad, [axis])


def _pairs(g: Graph, x: Load, axis: int, longest: float) -> tuple[Load, Load, Load]:
    """Along a new last axis: the other elements' values, their positions, and one's own."""
    size = x.shape[axis]
    if size > longest and math.prod(x.shape) * size > g.costs.few_pairs:
        raise Unsupported("it sorts or scans a long axis")
    shape, strides = (*x.shape, size), [*x.strides, x.strides[axis]]
    strides[axis % x.rank] = 0
    return x.strided(shape, strides), positions(shape, -1), positions(shape, axis % x.rank)


def _scan(how: str, g: Graph, out: Tensor, x: Load, axis: int) -> Load:
    if not x.rank:
        return x
    others, other, own = _pairs(g, x, axis, g.costs.max_scanned_axis)
    # Like PyTorch's, a product is kept in float64, where a part of it does not overflow so soon.
    wide = torch.float64 if how == "mul" and out.dtype.is_floating_point else out.dtype
    terms = where(other <= own, others.to(out.dtype).to(wide), neutral(how, wide))
    return g.reduce(how, terms, [-1], keep=False)


RULES.update(cumsum=partial(_scan, "add"), cumprod=partial(_scan, "mul"))


@rule("searchsorted")
def _searchsorted(
    g: Graph,
    edges: Load,
    x: Operand,
    right: bool = False,
    side: str | None = None,
    out_int32: bool = False,
) -> Load:
    """The number of edges that come before each value. NaN is the largest."""
    if not isinstance(x, Load) or x.dtype != edges.dtype or edges.shape[-1] > g.costs.max_edges:
        raise Unsupported("it searches for another type, or among many edges")
    edges, x = edges.unsqueeze(-2) if edges.rank > 1 else edges, x.unsqueeze(-1)
    before = edges <= x if right or side == "right" else edges < x
    return g.reduce("add", (before | x.ne(x)).to(torch.int32), [-1], keep=False)


RULES["bucketize"] = lambda g, x, edges, **options: _searchsorted(g, edges, x, **options)


@rule("sort")
def _sort(g: Graph, x: Load, dim: int = -1, descending: bool = False) -> tuple[Load, Load]:
    def below(a: Load, b: Load) -> Expr:
        return (a < b) | (a.eq(a) & b.ne(b))  # NaN is the largest

    if not x.rank:
        return x, Load(None, (), ())
    others, other, own = _pairs(g, x, dim, g.costs.max_sorted_axis)
    a, b = (x.unsqueeze(-1), others) if descending else (others, x.unsqueeze(-1))
    ahead = below(a, b) | (~below(b, a) & (other < own))
    rank = g.reduce("add", ahead.to(torch.int32), [-1], keep=False)
    values, indices = scratch(x.shape, x.dtype), scratch(x.shape, torch.int64)
    for result, source in ((values, x), (indices, positions(x.shape, dim))):
        strides = list(result.strides)
        offset, strides[dim] = rank.to(torch.int64) * strides[dim], 0
        g.assign(Load(result.buffer, x.shape, strides, 0, offset), source)
    return values, indices


@rule("topk")
def _topk(
    g: Graph, x: Load, k: int, axis: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Load, ...]:
    if not ordered or not x.rank:
        raise Unsupported("it calls `topk` on a scalar or with sorted=False")
    return tuple(part.narrow(axis, 0, k) for part in _sort(g, x, axis, largest))


def _reduced(g: Graph, loss: Expr, reduction: int) -> Expr:
    """ATen numbers its reductions: none, mean, sum."""
    if reduction == 0:
        return loss
    if reduction == 1:
        return mean(g, loss, keep=False)
    return g.reduce("add", loss, _axes(loss, None), keep=False)


def _add_loss(name: str, loss: Callable[..., Expr], slope: Callable[..., Expr]) -> None:
    """The rules for a loss of the error `x - y`, and for its gradient."""

    @rule(name)
    def forward(g: Graph, out: Tensor, x: Load, y: Load, reduction: int = 1, *width: float) -> Expr:
        return _reduced(g, loss(x.to(out.dtype) - y, *width), reduction)

    @rule(f"{name}_backward")
    def backward(g: Graph, grad: Load, x: Load, y: Load, reduction: int, *width: float) -> Expr:
        return slope(x - y, *width) * (grad / _count(x - y, None) if reduction == 1 else grad)


def _huber(error: Expr, delta: float = 1.0) -> Expr:
    return where(abs(error) < delta, error * error * 0.5, (abs(error) - 0.5 * delta) * delta)


def _huber_slope(error: Expr, delta: float) -> Expr:
    return clamp(error, -delta, delta)


def _per_width(function: Callable[[Expr, float], Expr]) -> Callable[..., Expr]:
    return lambda error, beta=1.0: function(error, beta) / beta


_add_loss("mse_loss", lambda error: power(error, 2), lambda error: error * 2)
_add_loss("huber_loss", _huber, _huber_slope)
_add_loss("smooth_l1_loss", _per_width(_huber), _per_width(_huber_slope))
RULES["log_sigmoid_forward"] = lambda g, x: (log_sigmoid(x), 0)


@rule("binary_cross_entropy_with_logits")
def _cross_entropy_of_logits(
    g: Graph, x: Load, y: Load, weight: Weights = None, positive: Weights = None, reduction: int = 1
) -> Expr:
    loss = (1 - y) * x - log_sigmoid(x) * (1 if positive is None else (positive - 1) * y + 1)
    return _reduced(g, loss if weight is None else loss * weight, reduction)


@rule("binary_cross_entropy")
def _cross_entropy(g: Graph, p: Load, y: Load, weight: Weights = None, reduction: int = 1) -> Expr:
    valid = g.reduce("min", (p >= 0) & (p <= 1) & (y >= 0) & (y <= 1), _axes(p, None), keep=False)
    g.require(valid, lambda: RuntimeError("Binary cross entropy needs values between 0 and 1."))
    loss = (y - 1) * maximum(log1p(-p), -100) - y * maximum(log(p), -100)
    return _reduced(g, loss if weight is None else loss * weight, reduction)


@rule("binary_cross_entropy_backward")
def _cross_entropy_backward(
    g: Graph, grad: Load, p: Load, y: Load, weight: Weights = None, reduction: int = 1
) -> Expr:
    slope = grad * (p - y) / maximum((1 - p) * p, 1e-12) * (1 if weight is None else weight)
    return slope / _count(p, None) if reduction == 1 else slope


def _class_weights(x: Load, target: Load, weight: Weights, ignored: int) -> Expr:
    """`[..., classes]`: each sample's weight at its target class, and zero elsewhere."""
    label = target.unsqueeze(-1)
    valid = label.eq(ignored) | ((label >= 0) & (label < x.shape[-1]))
    hit = checked(label, valid, 0).eq(positions(x.shape, -1)) & label.ne(ignored)
    return hit.to(x.dtype) * (1 if weight is None else weight)


@rule("nll_loss_forward")
def _nll_loss(
    g: Graph, x: Load, target: Load, weight: Weights, reduction: int, ignored: int
) -> tuple[Expr, Any]:
    weights = _class_weights(x, target, weight, ignored)
    losses = g.reduce("add", where(weights.ne(0), -x * weights, 0), [-1], keep=False)
    if reduction == 0:
        return losses, 0
    total = _reduced(g, weights, 2)
    return _reduced(g, losses, 2) / (total if reduction == 1 else 1), total


@rule("nll_loss_backward")
def _nll_loss_backward(g: Graph, grad: Load, *args: Any) -> Expr:
    x, target, weight, reduction, ignored, total = args
    weights = _class_weights(x, target, weight, ignored)
    return where(weights.ne(0), -weights * grad.unsqueeze(-1) / (total if reduction == 1 else 1), 0)
