"""ATen's convolutions: small ones as matrix products, and the others by PyTorch's kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rlkit.capture.ir.expr import Buffer, Load, Operand, Unsupported
from rlkit.capture.ir.graph import Graph, View
from rlkit.capture.lower.padding import pad
from rlkit.capture.lower.rules import rule


def _is_for_pytorch(g: Graph, weight: Load, out: Sequence[int], options: Sequence[Any]) -> bool:
    transposed, _, groups = options[3:6]
    work = math.prod(out) * math.prod(weight.shape[1:])
    if not transposed and groups == 1 and work <= g.costs.max_convolution_multiply_adds:
        return False
    if weight.rank != 4 or weight.dtype != torch.float32 or not work:
        raise Unsupported("PyTorch runs it best on the tensors as they are")
    return True


def _channels_last(buffer: Buffer | None, shape: Sequence[int], offset: int = 0) -> View:
    """PyTorch's kernels copy an image of any other order, and are up to three times slower."""
    assert buffer is not None
    _, channels, height, width = shape
    strides = (height * width * channels, 1, width * channels, channels)
    return View(buffer, buffer.dtype, tuple(shape), strides, offset)


def _images(g: Graph, *images: Load) -> list[View]:
    moved = [g.reordered(image, (0, 2, 3, 1)) for image in images]
    return [_channels_last(m.buffer, x.shape, m.offset) for m, x in zip(moved, images, strict=True)]


def _vector(x: Load) -> View:
    assert x.buffer is not None
    return View(x.buffer, x.dtype, x.shape, (x.strides[0] or int(x.shape[0] == 1),), x.offset)


def _call(
    g: Graph, func: OpOverload, arguments: list[object], outputs: Sequence[Tensor | None]
) -> tuple[Load | None, ...]:
    def result_like(tensor: Tensor) -> View:
        buffer = Buffer(tensor.numel(), tensor.dtype)
        if tensor.ndim == 1:
            return View(buffer, tensor.dtype, (buffer.size,), (1,))
        return _channels_last(buffer, tensor.shape)

    results = [None if tensor is None else result_like(tensor) for tensor in outputs]
    g.call(func._opname, func, (arguments, {}), results)
    return tuple(Load(view.buffer, view.shape, view.strides) if view else None for view in results)


class _Convolution:
    """A convolution as a product of unfolded patches `[batch * places, channels * kernel]`."""

    def __init__(self, g: Graph, x: Load, weight: Load, out: Sequence[int], *args: Any) -> None:
        self.stride, self.padding, self.dilation = (
            list(values) * ((x.rank - 2) // len(values)) for values in args[:3]
        )
        self.places, self.kernel = tuple(out[2:]), weight.shape[2:]
        self.shape = (x.shape[0] * math.prod(self.places), math.prod(weight.shape[1:]))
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
) -> Load | None:
    if _is_for_pytorch(g, weight, out.shape, args):
        arguments = [*_images(g, x, weight), bias and _vector(bias), *args]
        return _call(g, torch.ops.aten.convolution.default, arguments, [out])[0]
    conv = _Convolution(g, x, weight, out.shape, *args)
    rows = g.matmul(conv.patches, conv.filters.permute(1, 0), bias)
    image = g.reshape(rows, (x.shape[0], *conv.places, weight.shape[0]))
    return image.permute(0, -1, *range(1, x.rank - 1))


@rule("convolution_backward")
def _convolution_backward(
    g: Graph, out: Sequence[Tensor | None], grad: Load, x: Load, weight: Load, *args: Any
) -> tuple[Operand | None, ...]:
    if _is_for_pytorch(g, weight, grad.shape, args[1:]):
        arguments = [*_images(g, grad, x, weight), *args]
        wanted = [each if is_asked else None for each, is_asked in zip(out, args[-1], strict=True)]
        found = _call(g, torch.ops.aten.convolution_backward.default, arguments, wanted)
        return tuple(gradient or 0 for gradient in found)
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
