"""ATen's operations that read and write by index, as statements. Each index is checked."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.ir.expr import Expr, Load, Operand, Unsupported, checked, dense, neutral, where
from rlkit.capture.ir.graph import Graph
from rlkit.capture.lower.rules import RULES, rule

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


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


def _gather_into(
    g: Graph, x: Load, select: Callable[[Load], Load], source: Load, how: str, include_self: bool
) -> Expr:
    """`x`, with each element of `source` reduced into the one that `select` pairs it with."""
    if x.dtype == torch.bool or (how == "mean" and not x.dtype.is_floating_point):
        raise Unsupported("it reduces booleans, or takes the mean of integers")
    combine, result = _COMBINE[how], g.copy(x)
    if not include_self:
        g.assign(select(result), neutral(combine, x.dtype))
    g.assign(select(result), source, accumulate=True, combine=combine)
    if how != "mean":
        return result
    count = g.full(x.shape, int(include_self), x.dtype)
    g.assign(select(count), 1, accumulate=True)
    return result / where(count.eq(0), 1, count)


@rule("scatter_reduce")
def _scatter_reduce(
    g: Graph, x: Load, axis: int, index: Load, source: Load, how: str, include_self: bool = True
) -> Expr:
    source = source.strided(index.shape, source.strides) if source.rank else source
    return _gather_into(g, x, lambda into: _along(into, axis, index), source, how, include_self)


@rule("index_reduce")
def _index_reduce(
    g: Graph, x: Load, axis: int, index: Load, source: Load, how: str, include_self: bool = True
) -> Expr:
    return _gather_into(g, x, lambda into: _rows(into, axis, index), source, how, include_self)


@rule("index_copy")
def _index_copy(g: Graph, x: Load, axis: int, index: Load, source: Load) -> Load:
    result = g.copy(x)
    g.assign(_rows(result, axis, index), source)
    return result


@rule("index_fill")
def _index_fill(g: Graph, x: Load, axis: int, index: Load, value: Operand) -> Load:
    result = g.copy(x)
    g.assign(_indexed(result, [*[None] * (axis % x.rank), index]), value)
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


@rule("put")
def _put(g: Graph, x: Load, index: Load, source: Load, add: bool = False) -> Load:
    flat = g.reshape(x, [math.prod(x.shape)])
    g.assign(_indexed(flat, [index]), g.reshape(source, index.shape), accumulate=add)
    return dense(flat.buffer, x.shape)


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
    take=lambda g, x, index: _indexed(g.reshape(x, [math.prod(x.shape)]), [index]),
    gather=lambda g, x, axis, index: _along(x, axis, index),
    index_select=lambda g, x, axis, index: _rows(x, axis, index),
    index=lambda g, x, indices: _indexed(x, indices),
    embedding=lambda g, table, index, *options: _indexed(table, [index], wrap=False),
    scatter_add=partial(_scatter, add=True),
)
