"""ATen's matrix products, gates and normalisation layers, as statements."""

import math
from collections.abc import Sequence
from typing import Any

from rlkit.capture.ir.expr import Expr, Load, Unsupported, where
from rlkit.capture.ir.graph import Graph
from rlkit.capture.lower.elementary import sigmoid, sqrt
from rlkit.capture.lower.reductions import mean
from rlkit.capture.lower.rules import cat, rule

rule("mm", "bmm")(lambda g, a, b: g.matmul(a, b))
rule("mv")(lambda g, a, b: g.matmul(a, b.unsqueeze(1)).select(1, 0))
rule("dot", "vdot")(lambda g, a, b: g.reduce("add", a * b, [0], keep=False))


@rule("addmm", "baddbmm")
def _addmm(g: Graph, addend: Load, a: Load, b: Load, beta: float = 1, alpha: float = 1) -> Expr:
    if beta == alpha == 1:
        return g.matmul(a, b, addend)
    product = g.matmul(a, b) * alpha
    return product + addend * beta if beta else product


@rule("_prelu_kernel_backward")
def _prelu_backward(g: Graph, grad: Load, x: Load, slope: Load) -> tuple[Expr, Expr]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)


def _halves(x: Load, axis: int) -> list[Load]:
    half = x.shape[axis] // 2
    return [x.narrow(axis, start, half) for start in (0, half)]


@rule("glu")
def _glu(g: Graph, x: Load, axis: int = -1) -> Expr:
    value, gate = _halves(x, axis)
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(g: Graph, grad: Load, x: Load, axis: int) -> Load:
    value, gate = _halves(x, axis)
    share = g.copy(sigmoid(gate))
    return cat(g, x, [g.copy(grad * share), g.copy(grad * value * share * (1 - share))], axis)


def _affine(x: Expr, weight: Load | None, bias: Load | None = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _affine_gradients(g: Graph, grad: Load, x: Expr, axes: Sequence[int]) -> list[Load]:
    """Those of the weight and the bias."""
    return [g.reduce("add", each, axes, keep=False) for each in (grad * x, grad)]


def _moments(g: Graph, x: Load, axes: Sequence[int]) -> tuple[Load, Load]:
    centre = g.copy(mean(g, x, axes))
    return centre, g.copy(mean(g, (x - centre) * (x - centre), axes))


def _through_statistics(g: Graph, grad: Expr, normal: Expr, axes: Sequence[int]) -> Expr:
    """A gradient less the part that standardising by the batch's own statistics removes."""
    return grad - g.copy(mean(g, grad, axes)) - normal * g.copy(mean(g, grad * normal, axes))


@rule("native_layer_norm")
def _layer_norm(
    g: Graph, x: Load, shape: list[int], weight: Load | None, bias: Load | None, eps: float
) -> tuple[Expr, ...]:
    centre, variance = _moments(g, x, range(-len(shape), 0))
    scale = g.copy(1 / sqrt(variance + eps))
    return _affine((x - centre) * scale, weight, bias), centre, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(g: Graph, grad: Load, x: Load, shape: list[int], *saved: Load) -> Any:
    centre, scale, weight = saved[:3]
    normal, batch_axes = (x - centre) * scale, range(x.rank - len(shape))
    inner = _through_statistics(g, _affine(grad, weight), normal, range(-len(shape), 0))
    return inner * scale, *_affine_gradients(g, grad, normal, batch_axes)


def _per_channel(x: Load, *vectors: Load | None) -> list[Any]:
    return [None if vector is None else vector.unsqueeze(1, x.rank - 2) for vector in vectors]


@rule("native_batch_norm")
def _batch_norm(g: Graph, x: Load, *args: Any) -> tuple[Any, ...]:
    weight, bias, running_mean, running_var = _per_channel(x, *args[:4])
    training, momentum, eps = args[4:]
    if not training:
        return _affine((x - running_mean) / sqrt(running_var + eps), weight, bias), 0, 0
    centre, variance = (m.select(0, 0) for m in _moments(g, x, [0, *range(2, x.rank)]))
    if running_mean is not None:
        count = math.prod(x.shape) // x.shape[1]
        g.assign(running_mean, running_mean * (1 - momentum) + centre * momentum)
        unbiased = variance * (count / (count - 1))
        g.assign(running_var, running_var * (1 - momentum) + unbiased * momentum)
    scale = g.copy(1 / sqrt(variance + eps))
    saved = (g.reshape(vector, x.shape[1:2]) for vector in (centre, scale))
    return _affine((x - centre) * scale, weight, bias), *saved


@rule("native_batch_norm_backward")
def _batch_norm_backward(g: Graph, grad: Load, x: Load, *args: Any) -> tuple[Expr, ...]:
    weight, running_mean, running_var, centre, scale = _per_channel(x, *args[:5])
    training, eps = args[5:7]
    if not training:
        centre, scale = running_mean, 1 / sqrt(running_var + eps)
    normal, axes = (x - centre) * scale, [0, *range(2, x.rank)]
    inner = _through_statistics(g, grad, normal, axes) if training else grad
    return _affine(inner * scale, weight), *_affine_gradients(g, grad, normal, axes)


def _all_but(x: Load, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis % x.rank]


@rule("_weight_norm_interface")
def _weight_norm(g: Graph, direction: Load, length: Load, axis: int = 0) -> tuple[Expr, Load]:
    norm = g.copy(sqrt(g.reduce("add", direction * direction, _all_but(direction, axis))))
    if length.shape != norm.shape:
        raise Unsupported("its lengths have another shape")
    return direction * g.copy(length / norm), norm


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    g: Graph, grad: Load, direction: Load, length: Load, norm: Load, axis: int
) -> tuple[Expr, Expr]:
    along = g.copy(g.reduce("add", grad * direction, _all_but(direction, axis)) / norm)
    return (grad - direction * g.copy(along / norm)) * g.copy(length / norm), along
