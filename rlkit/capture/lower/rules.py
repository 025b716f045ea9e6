"""ATen's operations that make, move and index tensors, as statements.

A rule is called with the graph, the real result (for its shape and type) and the operation's
arguments, tensors as loads. It returns the result's value, or a tuple of values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit.capture.ir.expr import (
    Expr,
    Load,
    Operand,
    Unsupported,
    broadcast,
    checked,
    const,
    positions,
    where,
)
from rlkit.capture.ir.graph import Graph, scratch

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
def _zeros(g: Graph, out: Tensor, *args: object, **options: object) -> int:
    return 0


@rule("ones", "ones_like", "new_ones")
def _ones(g: Graph, out: Tensor, *args: object, **options: object) -> int:
    return 1


@rule("full", "full_like", "new_full", "fill", "scalar_tensor", "clone", "_to_copy")
def _last_argument(g: Graph, out: Tensor, *args: object, **options: object) -> object:
    return args[-1]


@rule("copy")
def _copy(g: Graph, out: Tensor, old: Load, new: Load, non_blocking: bool = False) -> Load:
    return new


@rule("arange")
def _arange(g: Graph, out: Tensor, *bounds: float, **options: object) -> Expr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = torch.float64 if out.dtype.is_floating_point else torch.int64
    return positions(out.shape, 0).to(exact) * step + start


@rule("linspace")
def _linspace(
    g: Graph, out: Tensor, start: float, end: float, steps: int, **options: object
) -> Expr:
    return positions(out.shape, 0).to(torch.float64) * ((end - start) / max(steps - 1, 1)) + start


@rule("eye")
def _eye(g: Graph, out: Tensor, *sizes: int, **options: object) -> Expr:
    return positions(out.shape, 0).eq(positions(out.shape, 1))


@rule("tril")
def _tril(g: Graph, out: Tensor, x: Load, diagonal: int = 0) -> Expr:
    return where(positions(x.shape, -1) - positions(x.shape, -2) <= diagonal, x, 0)


@rule("triu")
def _triu(g: Graph, out: Tensor, x: Load, diagonal: int = 0) -> Expr:
    return where(positions(x.shape, -1) - positions(x.shape, -2) >= diagonal, x, 0)


@rule("where")
def _where(g: Graph, out: Tensor, condition: Load, yes: Operand, no: Operand) -> Expr:
    return where(condition.to(torch.bool), const(yes, out.dtype), const(no, out.dtype))


@rule("masked_fill")
def _masked_fill(g: Graph, out: Tensor, x: Load, mask: Load, value: Operand) -> Expr:
    return where(mask, const(value, x.dtype), x)


@rule("cat")
def _cat(g: Graph, out: Tensor, parts: Sequence[Load], axis: int = 0) -> Load:
    result, start = scratch(out.shape, out.dtype), 0
    for part in parts:
        if 0 not in part.shape:
            g.assign(result.narrow(axis, start, part.shape[axis]), part)
            start += part.shape[axis]
    return result


@rule("stack")
def _stack(g: Graph, out: Tensor, parts: Sequence[Load], axis: int = 0) -> Load:
    return _cat(g, out, [part.unsqueeze(axis) for part in parts], axis)


@rule("repeat")
def _repeat(g: Graph, out: Tensor, x: Load, repeats: Sequence[int]) -> Load:
    x = x.unsqueeze(0, len(repeats) - x.rank)
    shape = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    return g.reshape(x.strided(shape, [s for stride in x.strides for s in (0, stride)]), out.shape)


@rule("flip")
def _flip(g: Graph, out: Tensor, x: Load, axes: Sequence[int]) -> Load:
    for axis in axes if x.rank else ():
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rule("roll")
def _roll(g: Graph, out: Tensor, x: Load, shifts: Sequence[int], axes: Sequence[int] = ()) -> Load:
    if not axes:
        return g.reshape(_roll(g, out, g.reshape(x, [out.numel()]), shifts, [0]), out.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size, rolled = x.shape[axis], scratch(x.shape, x.dtype)
        shift %= max(size, 1)
        g.assign(rolled.narrow(axis, 0, shift), x.narrow(axis, size - shift, shift))
        g.assign(rolled.narrow(axis, shift, size - shift), x.narrow(axis, 0, size - shift))
        x = rolled
    return x


@rule("constant_pad_nd")
def pad(g: Graph, out: Tensor | None, x: Load, widths: Sequence[int], value: float = 0) -> Load:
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


@rule("slice_backward")
def _slice_backward(
    g: Graph, out: Tensor, grad: Load, shape: list[int], axis: int, start: int, end: int, step: int
) -> Load:
    result = g.full(shape, 0, grad.dtype)
    first = range(shape[axis])[start:end:step].start
    g.assign(result.narrow(axis, first, grad.shape[axis], step), grad)
    return result


@rule("select_backward")
def _select_backward(
    g: Graph, out: Tensor, grad: Load, shape: list[int], axis: int, index: int
) -> Load:
    result = g.full(shape, 0, grad.dtype)
    g.assign(result.select(axis, index % shape[axis]), grad)
    return result


@rule("unfold_backward")
def _unfold_backward(
    g: Graph, out: Tensor, grad: Load, shape: list[int], axis: int, size: int, step: int
) -> Load:
    result = g.full(shape, 0, grad.dtype)
    starts = result.narrow(axis, 0, (shape[axis] - size) // step + 1, step)
    windows = starts.strided((*starts.shape, size), (*starts.strides, result.strides[axis]))
    g.assign(windows, grad, accumulate=True)
    return result


@rule("diagonal_backward")
def _diagonal_backward(g: Graph, out: Tensor, grad: Load, shape: list[int], *place: int) -> Load:
    result = g.full(shape, 0, grad.dtype)
    view = torch.empty(shape, device="meta").diagonal(*place)
    g.assign(result.strided(view.shape, view.stride(), int(view.storage_offset())), grad)
    return result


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
    return Load(x.buffer, index.shape, strides, x.offset, (_offset(x, axis, index),))


def _indexed(x: Load, indices: Sequence[Load | None], wrap: bool = True) -> Load:
    """The elements `x[indices]` of NumPy's advanced indexing."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in used.values()):
        raise Unsupported("it indexes with a mask, so shapes depend on data; use `torch.where`")
    shape = broadcast(*(index.shape for index in used.values()))
    rest = x.permute(*(axis for axis in range(x.rank) if axis not in used))
    first = min(used) if max(used) - min(used) + 1 == len(used) else 0
    offsets = [
        _offset(x, axis, index.unsqueeze(-1, rest.rank - first), wrap)
        for axis, index in used.items()
    ]
    strides = rest.unsqueeze(first, len(shape)).strides
    full = (*rest.shape[:first], *shape, *rest.shape[first:])
    return Load(x.buffer, full, strides, x.offset, (sum(offsets[1:], offsets[0]),))


def _rows(x: Load, axis: int, index: Load) -> Load:
    x, index = (load if load.rank else load.unsqueeze(0) for load in (x, index))
    return _indexed(x, [*[None] * (axis % x.rank), index], wrap=False)


def _fitted(g: Graph, out: Tensor, value: Load) -> Load:
    return value if value.shape == tuple(out.shape) else g.reshape(value, out.shape)


@rule("gather")
def _gather(g: Graph, out: Tensor, x: Load, axis: int, index: Load, **options: object) -> Load:
    return _fitted(g, out, _along(x, axis, index))


@rule("index_select")
def _index_select(g: Graph, out: Tensor, x: Load, axis: int, index: Load) -> Load:
    return _fitted(g, out, _rows(x, axis, index))


@rule("index")
def _index(g: Graph, out: Tensor, x: Load, indices: Sequence[Load | None]) -> Load:
    return _indexed(x, indices)


@rule("embedding")
def _embedding(g: Graph, out: Tensor, table: Load, index: Load, *options: object) -> Load:
    return _indexed(table, [index], wrap=False)


@rule("scatter")
def _scatter(
    g: Graph, out: Tensor, x: Load, axis: int, index: Load, source: Operand, *, add: bool = False
) -> Load:
    result = g.copy(x)
    if isinstance(source, Load) and source.rank:
        source = source.strided(index.shape, source.strides)
    g.assign(_along(result, axis, index), source, accumulate=add)
    return result


@rule("scatter_add")
def _scatter_add(g: Graph, out: Tensor, x: Load, axis: int, index: Load, source: Load) -> Load:
    return _scatter(g, out, x, axis, index, source, add=True)


@rule("index_add")
def _index_add(
    g: Graph, out: Tensor, x: Load, axis: int, index: Load, source: Load, alpha: float = 1
) -> Load:
    result = g.copy(x)
    g.assign(_rows(result, axis, index), source * alpha, accumulate=True)
    return result


@rule("index_put", "_index_put_impl")
def _index_put(
    g: Graph, out: Tensor, x: Load, indices: list[Any], value: Load, add: bool = False, *flags: bool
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
