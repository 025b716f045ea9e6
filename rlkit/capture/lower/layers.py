"""ATen's matrix products, convolutions and normalisation layers, as statements."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlkit.capture.ir.expr import Expr, Load, Unsupported
from rlkit.capture.ir.graph import Graph
from rlkit.capture.lower.elementary import sqrt
from rlkit.capture.lower.reductions import mean
from rlkit.capture.lower.rules import RULES, pad, rule

RULES.update(
    mm=lambda g, a, b: g.matmul(a, b),
    bmm=lambda g, a, b: g.matmul(a, b),
    mv=lambda g, a, b: g.matmul(a, b.unsqueeze(1)).select(1, 0),
    dot=lambda g, a, b: g.reduce("add", a * b, [0], keep=False),
)


@rule("addmm", "baddbmm")
def _addmm(g: Graph, addend: Load, a: Load, b: Load, beta: float = 1, alpha: float = 1) -> Expr:
    if beta == alpha == 1:
        return g.matmul(a, b, addend)
    product = g.matmul(a, b) * alpha
    return product + addend * beta if beta else product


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


class _Convolution:
    """A convolution as a product of unfolded patches `[batch * places, channels * kernel]`."""

    def __init__(self, g: Graph, x: Load, weight: Load, out: Sequence[int], *args: Any) -> None:
        self.stride, self.padding, self.dilation = (
            list(values) * ((x.rank - 2) // len(values)) for values in args[:3]
        )
        transposed, _, groups = args[3:6]
        if transposed or groups != 1:
            raise Unsupported("it has a transposed or grouped convolution")
        self.places, self.kernel = tuple(out[2:]), weight.shape[2:]
        self.shape = (x.shape[0] * math.prod(self.places), math.prod(weight.shape[1:]))
        if math.prod(self.shape) * weight.shape[0] > g.costs.max_convolution_multiply_adds:
            raise Unsupported("it has a large convolution")
        widths = [width for width in reversed(self.padding) for _ in range(2)]
        self.padded = pad(g, x, widths) if any(widths) else x
        self.patches = g.reshape(self.windows(self.padded), self.shape)
        self.filters = g.reshape(weight, (weight.shape[0], self.shape[1]))

    def windows(self, image: Load) -> Load:
        """`[batch, *places, channels, *kernel]`."""
        batch, channel, *steps = image.strides
        across = [step * n for step, n in zip(steps, self.stride, strict=True)]
        within = [step * n for step, n in zip(steps, self.dilation, strict=True)]
        shape = (image.shape[0], *self.places, image.shape[1], *self.kernel)
        return image.strided(shape, (batch, *across, channel, *within))


@rule("convolution")
def _convolution(
    g: Graph, out: Tensor, x: Load, weight: Load, bias: Load | None, *args: Any
) -> Load:
    conv = _Convolution(g, x, weight, out.shape, *args)
    rows = g.matmul(conv.patches, conv.filters.permute(1, 0), bias)
    image = g.reshape(rows, (x.shape[0], *conv.places, weight.shape[0]))
    return image.permute(0, -1, *range(1, x.rank - 1))


@rule("convolution_backward")
def _convolution_backward(
    g: Graph, out: Sequence[Tensor | None], grad: Load, x: Load, weight: Load, *args: Any
) -> tuple[Load | None, ...]:
    conv = _Convolution(g, x, weight, grad.shape, *args[1:])  # after the shape of the bias
    rows = g.reshape(grad.permute(0, *range(2, x.rank), 1), (conv.shape[0], weight.shape[0]))
    image = None
    if out[0] is not None:
        image = g.full(conv.padded.shape, 0, x.dtype)
        windows = conv.windows(image)
        g.assign(windows, g.reshape(g.matmul(rows, conv.filters), windows.shape), accumulate=True)
        for axis, width in enumerate(conv.padding, start=2):
            image = image.narrow(axis, width, x.shape[axis])
    filters = g.reshape(g.matmul(rows.permute(1, 0), conv.patches), weight.shape)
    return image, filters, g.reduce("add", rows, [0], keep=False)
