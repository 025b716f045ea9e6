"""ATen's operations that make and move tensors, as statements.

A rule is called with the graph and the operation's arguments, tensors as loads. One whose second
parameter is named `out` gets the real result there, for its shape and type. It returns the
result's value, or a tuple of values. If it raises `Unsupported`, PyTorch runs the operation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit.capture.ir.expr import Expr, Load, Operand, Unsupported, const, positions, where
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
def _linspace(g: Graph, out: Tensor, start: Operand, end: Operand, steps: int) -> Expr:
    if not out.is_floating_point():
        raise Unsupported("PyTorch truncates integers in its own way")
    start, end = (x.to(torch.float64) if isinstance(x, Expr) else x for x in (start, end))
    return positions([steps], 0).to(torch.float64) * ((end - start) / max(steps - 1, 1)) + start


@rule("cat")
def cat(g: Graph, out: Tensor | Load, parts: list[Load], axis: int = 0) -> Load:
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
        x = cat(g, x, [x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)
    return x


def _view_backward(view: str, g: Graph, grad: Load, shape: list[int], *place: int) -> Load:
    """Zeros, with `grad` where ATen's operation `view` looks. Only windows can overlap."""
    result = g.full(shape, 0, grad.dtype)
    part = getattr(torch.ops.aten, view)(torch.empty(shape), *place)
    target = result.strided(part.shape, part.stride(), part.storage_offset())
    g.assign(target, grad, accumulate=view == "unfold")
    return result


for _view in ("slice", "select", "unfold", "diagonal"):
    RULES[f"{_view}_backward"] = partial(_view_backward, _view)


@rule("diag_embed")
def _diag_embed(g: Graph, out: Tensor, x: Load, *place: int) -> Load:
    return _view_backward("diagonal", g, x, list(out.shape), *place, *(0, -2, -1)[len(place) :])


def _cross(g: Graph, a: Load, b: Load, dim: int = -1) -> Expr:
    a1, a2, b1, b2 = (_roll(g, x, [-shift], [dim]) for x in (a, b) for shift in (1, 2))
    return a1 * b2 - a2 * b1


RULES.update(
    copy=lambda g, old, new, non_blocking=False: new,
    eye=lambda g, out, *sizes: positions(out.shape, 0).eq(positions(out.shape, 1)),
    tril=lambda g, x, k=0: where(positions(x.shape, -1) - positions(x.shape, -2) <= k, x, 0),
    triu=lambda g, x, k=0: where(positions(x.shape, -1) - positions(x.shape, -2) >= k, x, 0),
    where=lambda g, out, c, a, b: where(c.to(torch.bool), const(a, out.dtype), const(b, out.dtype)),
    masked_fill=lambda g, x, mask, value: where(mask, const(value, x.dtype), x),
    stack=lambda g, out, parts, axis=0: cat(g, out, [x.unsqueeze(axis) for x in parts], axis),
    linalg_cross=_cross,
)
