"""ATen's operations that make, move and index tensors, as statements.

A rule is called with the graph and the operation's arguments, tensors as loads. One whose second
parameter is named `out` gets the real result there, for its shape and type. It returns the
result's value, or a tuple of values. If it raises `Unsupported`, PyTorch runs the operation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.ir.expr import Expr, Load, Operand, Unsupported, checked, const, positions, where
from rlkit.capture.ir.graph import Graph, scratch

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(lambda *_: 0)
rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")(lambda *_: 0)
rule("ones", "ones_like", "new_ones")(lambda *_: 1)
rule("full", "full_like", "new_full", "fill", "scalar_tensor")(lambda *args: args[-1])
rule("clone", "_to_copy")(lambda g, x: x)


@rule("arange")
def _arange(g: Graph, out: Tensor, *bounds: float) -> Expr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = torch.float64 if out.dtype.is_floating_point else torch.int64
    return positions(out.shape, 0).to(exact) * step + start


@rule("linspace")
def _linspace(g: Graph, start: float, end: float, steps: int) -> Expr:
    return positions([steps], 0).to(torch.float64) * ((end - start) / max(steps - 1, 1)) + start


@rule("cat")
def _cat(g: Graph, out: Tensor | Load, parts: list[Load], axis: int = 0) -> Load:
    result, start = scratch(out.shape, out.dtype), 0
    for part in parts:
        if 0 not in part.shape:
            g.assign(result.narrow(axis, start, part.shape[axis]), part)
            start += part.shape[axis]
    return result


@rule("repeat")
def _repeat(g: Graph, out: Tensor, x: Load, repeats: list[int]) -> Load:
    x = x.unsqueeze(0, len(repeats) - x.rank)
    shape = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    return g.reshape(x.strided(shape, [s for stride in x.strides for s in (0, stride)]), out.shape)


@rule("flip")
def _flip(g: Graph, x: Load, axes: list[int]) -> Load:
    for axis in axes if x.rank else ():
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rule("roll")
def _roll(g: Graph, x: Load, shifts: list[int], axes: list[int] | None = None) -> Load:
    if not axes:
        return g.reshape(_roll(g, g.reshape(x, [math.prod(x.shape)]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % max(x.shape[axis], 1)
        x = _cat(g, x, [x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)
    return x


@rule("constant_pad_nd")
def pad(g: Graph, x: Load, widths: list[int], value: float = 0) -> Load:
    shape = list(x.shape)
    for axis in range(len(widths) // 2):
        shape[-1 - axis] += widths[2 * axis] + widths[2 * axis + 1]
    result = inner = g.full(shape, value, x.dtype)
    for axis in range(len(widths) // 2):
        before, after = widths[2 * axis], widths[2 * axis + 1]
        length = x.shape[-1 - axis] + min(before, 0) + min(after, 0)
        x = x.narrow(-1 - axis, max(-before, 0), length)
        inner = inner.narrow(-1 - axis, max(before, 0), length)
    g.assign(inner, x)
    return result


def _view_backward(view: str, g: Graph, grad: Load, shape: list[int], *place: int) -> Load:
    """Zeros, with `grad` where ATen's operation `view` looks. Only windows can overlap."""
    result = g.full(shape, 0, grad.dtype)
    part = getattr(torch.ops.aten, view)(torch.empty(shape), *place)
    target = result.strided(part.shape, part.stride(), part.storage_offset())
    g.assign(target, grad, accumulate=view == "unfold")
    return result


for _view in ("slice", "select", "unfold", "diagonal"):
    RULES[f"{_view}_backward"] = partial(_view_backward, _view)


def _offset(x: Load, axis: int, index: Load, wrap: bool = False) -> Expr:
    """How far `index` moves along an axis of `x`, checked against its size."""
    size, position = x.shape[axis], index.to(torch.int64)
    if wrap:
        position = where(position < 0, position + size, position)
    return checked(position, (position >= 0) & (position < size), 0) * x.strides[axis]


def _along(x: Load, axis: int, index: Load) -> Load:
    """The elements of `x` that `gather` reads and `scatter` writes."""
    x, index = (load if load.rank else load.unsqueeze(0) for load in (x, index))
    strides = list(x.strides)
    strides[axis] = 0
    return Load(x.buffer, index.shape, strides, x.offset, _offset(x, axis, index))


def _indexed(x: Load, indices: list[Load | None], wrap: bool = True) -> Load:
    """The elements `x[indices]` of NumPy's advanced indexing."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in used.values()):
        raise Unsupported("it indexes with a mask")
    shape = np.broadcast_shapes(*(index.shape for index in used.values()))
    rest = x.permute(*(axis for axis in range(x.rank) if axis not in used))
    first = min(used) if max(used) - min(used) + 1 == len(used) else 0
    offsets = [
        _offset(x, axis, index.unsqueeze(-1, rest.rank - first), wrap)
        for axis, index in used.items()
    ]
    strides = rest.unsqueeze(first, len(shape)).strides
    full = (*rest.shape[:first], *shape, *rest.shape[first:])
    return Load(x.buffer, full, strides, x.offset, sum(offsets[1:], offsets[0]))


def _rows(x: Load, axis: int, index: Load) -> Load:
    x, index = (load if load.rank else load.unsqueeze(0) for load in (x, index))
    return _indexed(x, [*[None] * (axis % x.rank), index], wrap=False)


@rule("scatter")
def _scatter(g: Graph, x: Load, axis: int, index: Load, source: Operand, add: bool = False) -> Load:
    result = g.copy(x)
    if isinstance(source, Load) and source.rank:
        source = source.strided(index.shape, source.strides)
    g.assign(_along(result, axis, index), source, accumulate=add)
    return result


@rule("index_add")
def _index_add(g: Graph, x: Load, axis: int, index: Load, source: Load, alpha: float = 1) -> Load:
    result = g.copy(x)
    g.assign(_rows(result, axis, index), source * alpha, accumulate=True)
    return result


@rule("index_put", "_index_put_impl")
def _index_put(
    g: Graph, x: Load, indices: list[Any], value: Load, add: bool = False, *flags: bool
) -> Expr:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and not value.rank:
        return where(mask.unsqueeze(-1, x.rank - mask.rank), x + value if add else value, x)
    result = g.copy(x)
    target = _indexed(result, indices)
    while value.rank > target.rank:
        value = value.select(0, 0)
    g.assign(target, value, accumulate=add)
    return result


@rule("embedding_dense_backward")
def _embedding_backward(
    g: Graph, out: Tensor, grad: Load, index: Load, count: int, padding: int, by_frequency: bool
) -> Load:
    if by_frequency:
        raise Unsupported("an embedding scales its gradient by frequency")
    result = g.full(out.shape, 0, out.dtype)
    value = where(index.unsqueeze(-1).eq(padding), 0, grad)
    g.assign(_indexed(result, [index], wrap=False), value, accumulate=True)
    return result


RULES.update(
    copy=lambda g, old, new, non_blocking=False: new,
    eye=lambda g, out, *sizes: positions(out.shape, 0).eq(positions(out.shape, 1)),
    tril=lambda g, x, k=0: where(positions(x.shape, -1) - positions(x.shape, -2) <= k, x, 0),
    triu=lambda g, x, k=0: where(positions(x.shape, -1) - positions(x.shape, -2) >= k, x, 0),
    where=lambda g, out, c, a, b: where(c.to(torch.bool), const(a, out.dtype), const(b, out.dtype)),
    masked_fill=lambda g, x, mask, value: where(mask, const(value, x.dtype), x),
    stack=lambda g, out, parts, axis=0: _cat(g, out, [x.unsqueeze(axis) for x in parts], axis),
    gather=lambda g, x, axis, index: _along(x, axis, index),
    index_select=lambda g, x, axis, index: _rows(x, axis, index),
    index=lambda g, x, indices: _indexed(x, indices),
    embedding=lambda g, table, index, *options: _indexed(table, [index], wrap=False),
    scatter_add=partial(_scatter, add=True),
)
