"""A step as a list of statements, and the means to append them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves

from rlkit.capture.ir.expr import (
    Buffer,
    Expr,
    Load,
    Operand,
    apply,
    checked,
    const,
    dense,
    loads,
    neutral,
    nodes,
)


@dataclass(frozen=True)
class CostRule:
    """Which operations are left to PyTorch. `benchmarks/capture.py` times steps on either side."""

    max_statements: int = 100_000
    max_convolution_multiply_adds: int = 12_000_000
    """Past this, unfolding the image costs more than a call of PyTorch's kernel."""
    max_sorted_axis: int = 128
    """Sorts and scans compare every pair along their axis. That is fastest only for a short one."""
    max_scanned_axis: int = 32
    few_pairs: int = 100_000
    """So many are compared along an axis of any length."""
    max_edges: int = 512
    """A search compares each value with every edge."""
    min_threaded_elements: int = 100_000
    """A call of PyTorch on fewer elements stays on one thread."""


@dataclass
class Loop:
    """`target = value` over the target's shape.

    With a `reduction`, values are combined along the axes on which the target has stride 0. With
    `accumulate`, they join the target one at a time, by the operation `combine`. `error` makes the
    exception for a failed `checked` value.
    """

    target: Load
    value: Expr
    reduction: str | None = None
    accumulate: bool = False
    error: Callable[[], Exception] | None = None
    combine: str = "add"

    def reads(self) -> list[Load]:
        return loads(self.value, *self.target.args) + [self.target] * self.accumulate

    def writes(self) -> list[Load]:
        return [self.target]

    def stored(self) -> Expr:
        """What each element of the target becomes, unless it is a reduction."""
        return apply(self.combine, self.target, self.value) if self.accumulate else self.value

    def can_fail(self) -> bool:
        return any(node.op == "checked" for node in nodes(self.value, *self.target.args))

    def map(self, change: Callable[[Load], Expr]) -> Loop:
        return replace(self, target=self.target.rewrite(change), value=self.value.rewrite(change))


@dataclass
class Product:
    """`target = left @ right + addend`. `panel` is the depth of a `right` packed in panels.

    All four may have a leading batch axis. With an `epilogue`, its value is stored instead, in
    which its load stands for that sum.
    """

    target: Load
    left: Load
    right: Load
    addend: Load | None = None
    panel: int | None = None
    epilogue: tuple[Load, Expr] | None = None

    def reads(self) -> list[Load]:
        return [self.left, self.right, *([self.addend] if self.addend else [])]

    def writes(self) -> list[Load]:
        return [self.target]


@dataclass(frozen=True)
class View:
    """A buffer as PyTorch sees it: of any type, and with strides even along axes of length 1."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False

    def memory(self) -> Load:
        return dense(self.buffer, [self.buffer.size])


@dataclass
class Call:
    """An operation that PyTorch runs. It may raise or draw noise, so it is never moved or dropped.

    Attributes:
        name: What the report calls it.
        arguments: The positional and the keyword arguments of `function`, with views for tensors.
        results: For each value that it returns, where to copy it, if anywhere.
        changed: The arguments that it writes to.
        large: Whether it gains from PyTorch's threads.
    """

    name: str
    function: Callable[..., object]
    arguments: tuple[Sequence[object], Mapping[str, object]]
    results: list[View | None]
    changed: list[View]
    large: bool

    def reads(self) -> list[Load]:
        return [view.memory() for view in tree_leaves(self.arguments) if isinstance(view, View)]

    def writes(self) -> list[Load]:
        return [view.memory() for view in (*self.results, *self.changed) if view]


Statement = Loop | Product | Call


def covers(target: Load) -> bool:
    """Whether a write to `target` replaces its whole buffer."""
    size = math.prod(n for n, stride in zip(target.shape, target.strides, strict=True) if stride)
    return not target.args and target.buffer is not None and size == target.buffer.size


def fills_scratch(target: Load) -> bool:
    """Whether it `covers` a buffer that does not outlive the step."""
    return target.buffer is not None and target.buffer.address is None and covers(target)


def is_dense(load: Load) -> bool:
    """Whether it is a contiguous array from the start of its buffer."""
    return load.place == dense(load.buffer, load.shape).place


def count_writes(statements: Sequence[Statement]) -> Counter[Buffer | None]:
    return Counter(load.buffer for each in statements for load in each.writes())


def clashes(target: Load, value: Expr) -> bool:
    """Whether `value` reads elements of the target's buffer other than the one being written."""
    return any(
        load.buffer is target.buffer and (load.place != target.place or bool(load.args))
        for load in loads(value, *target.args)
    )


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Load:
    return dense(Buffer(math.prod(shape), dtype), shape)


class Graph:
    def __init__(self, costs: CostRule) -> None:
        self.costs = costs
        self.statements: list[Statement] = []
        self.renamed: dict[Buffer, Buffer] = {}
        """The buffers whose values later statements are to find in another."""
        self._reordered: dict[Buffer | None, dict[object, Load]] = {}

    def append(self, statement: Statement) -> None:
        if isinstance(statement, Call) or 0 not in statement.target.shape:
            self.statements.append(statement)
            for load in statement.writes():
                self._reordered.pop(load.buffer, None)

    def assign(
        self, target: Load, value: Operand, accumulate: bool = False, combine: str = "add"
    ) -> None:
        loop = Loop(target, const(value, target.dtype), accumulate=accumulate, combine=combine)
        loop = loop.map(lambda load: load.expand(target.shape))
        if clashes(loop.target, loop.value):
            loop.value = self.copy(loop.value)
        self.append(loop)

    def call(
        self,
        name: str,
        function: Callable[..., object],
        arguments: tuple[Sequence[object], Mapping[str, object]],
        results: list[View | None],
        changed: Sequence[View] = (),
    ) -> None:
        """Append a `Call`."""
        views = (each for each in tree_leaves((arguments, results)) if isinstance(each, View))
        large = sum(math.prod(view.shape) for view in views) >= self.costs.min_threaded_elements
        self.append(Call(name, function, arguments, results, list(changed), large))

    def require(self, valid: Load, error: Callable[[], Exception]) -> None:
        """Stop the step with `error()` unless this boolean scalar holds."""
        self.append(Loop(scratch((), torch.bool), checked(valid, valid, 0), error=error))

    def copy(self, value: Expr, shape: Sequence[int] | None = None) -> Load:
        """`value` in fresh, contiguous memory."""
        result = scratch(value.shape if shape is None else shape, value.dtype)
        self.assign(result, value)
        return result

    def reordered(self, x: Load, order: Sequence[int]) -> Load:
        """`x.permute(*order)` in contiguous memory, which is filled once while `x` is unchanged.

        Later readers of `x` get it back from there, so that it is stored in that order only.
        """
        moved, buffer = x.permute(*order), x.buffer
        if moved.strides == dense(buffer, moved.shape).strides:
            return moved
        if known := self._reordered.get(buffer, {}).get(moved.place[1:]):
            return known
        copy = self.copy(moved)
        if buffer and fills_scratch(x) and is_dense(x):
            back = self.renamed[buffer] = Buffer(buffer.size, buffer.dtype)
            self.assign(dense(back, x.shape).permute(*order), copy)
            buffer = back
        self._reordered.setdefault(buffer, {})[moved.place[1:]] = copy
        return copy

    def full(self, shape: Sequence[int], value: Operand, dtype: torch.dtype) -> Load:
        return self.copy(const(value, dtype), shape)

    def reshape(self, value: Expr, shape: Sequence[int]) -> Load:
        return dense(self.copy(value).buffer, shape)

    def reduce(self, how: str, value: Expr, axes: Sequence[int], keep: bool = True) -> Load:
        """The "add", "mul", "max" or "min" of `value` along `axes`."""
        shape = value.shape
        axes = [axis % len(shape) for axis in axes] if shape else []
        result = scratch([1 if a in axes else n for a, n in enumerate(shape)], value.dtype)
        if 0 in shape:
            self.assign(result, neutral(how, value.dtype))
        elif result.shape == shape:
            self.assign(result, value)
        else:
            self.append(Loop(result, value, how).map(lambda load: load.expand(shape)))
        return result if keep else result.permute(*(a for a in range(len(shape)) if a not in axes))

    def matmul(self, left: Load, right: Load, addend: Load | None = None) -> Load:
        """`[..., m, k] @ [..., k, n]`, with one batch axis at most."""
        *batch, rows, depth = left.shape
        shape = (*batch, rows, right.shape[-1])
        tiny = rows * depth * shape[-1] < 512
        if (batch and tiny) or not depth or not left.dtype.is_floating_point:
            total = self.reduce("add", left.unsqueeze(-1) * right.unsqueeze(-3), [-2], keep=False)
            return total if addend is None else self.copy(total + addend)
        result = scratch(shape, left.dtype)
        self.append(Product(result, left, right, addend and addend.expand(shape)))
        return result
