"""Expressions over strided memory: what one element of a result is, in terms of others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Shape = tuple[int, ...]


class Unsupported(Exception):
    """The step cannot be captured. The message reads on from "it runs eagerly because"."""


class Buffer:
    """A block of memory: scratch, or, with an `address`, memory that outlives the step."""

    def __init__(self, size: int, dtype: torch.dtype, address: int | None = None) -> None:
        self.size = size
        self.dtype = dtype
        self.address = address


def broadcast(*shapes: Shape) -> Shape:
    rank = max(len(shape) for shape in shapes)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Expr:
    """An elementwise operation. Its operands broadcast, and numbers take the type beside them."""

    __slots__ = ("args", "dtype", "op", "shape", "value")

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), value: Any = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value
        self.shape: Shape = broadcast((), *(arg.shape for arg in args))

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Expr:
        return apply("fabs", self) if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ -1

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == torch.bool else Expr("cast", dtype, (self,))

    def bits(self, dtype: torch.dtype) -> Expr:
        return Expr("bitcast", dtype, (self,))


Operand = Expr | float
"""A number takes the type of the expression beside it."""


class Load(Expr):
    """Elements of a buffer, or with no buffer their positions. An argument is a further offset."""

    __slots__ = ("buffer", "offset", "strides")

    def __init__(
        self,
        buffer: Buffer | None,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
        args: tuple[Expr, ...] = (),
    ) -> None:
        self.op, self.value, self.args = "load", None, args
        self.dtype = buffer.dtype if buffer else torch.int64
        self.buffer = buffer
        self.shape = tuple(shape)
        self.strides = tuple(s if n != 1 else 0 for n, s in zip(shape, strides, strict=True))
        self.offset = offset

    @property
    def place(self) -> tuple[Any, ...]:
        return self.buffer, self.shape, self.strides, self.offset, self.args

    @property
    def rank(self) -> int:
        return len(self.shape)

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Load:
        return Load(self.buffer, shape, strides, self.offset + shift, self.args)

    def expand(self, shape: Sequence[int]) -> Load:
        return self.strided(shape, (0,) * (len(shape) - self.rank) + self.strides)

    def permute(self, *axes: int) -> Load:
        return self.strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Load:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> Load:
        return self.narrow(axis, index, 1).permute(
            *(a for a in range(self.rank) if a != axis % self.rank)
        )

    def unsqueeze(self, axis: int, count: int = 1) -> Load:
        axis %= self.rank + 1
        return self.strided(
            (*self.shape[:axis], *[1] * count, *self.shape[axis:]),
            (*self.strides[:axis], *[0] * count, *self.strides[axis:]),
        )


def const(value: Operand, dtype: torch.dtype) -> Expr:
    if isinstance(value, Expr):
        return value.to(dtype)
    if isinstance(value, complex):
        raise Unsupported("it uses complex numbers")
    return Expr("const", dtype, value=value)


def positions(shape: Sequence[int], axis: int) -> Load:
    """Each element's index along one axis."""
    return Load(None, shape, [int(a == axis % len(shape)) for a in range(len(shape))])


def alike(*operands: Operand) -> tuple[Expr, ...]:
    """The operands, in the type of the first expression among them."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(const(operand, dtype) for operand in operands)


def apply(op: str, *operands: Operand) -> Expr:
    args, compares = alike(*operands), op in ("lt", "le", "gt", "ge", "eq", "ne")
    return Expr(op, torch.bool if compares else args[0].dtype, args)


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    options = alike(yes, no)
    return Expr("select", options[0].dtype, (condition, *options))


def checked(value: Expr, valid: Expr, harmless: int) -> Expr:
    """`value`, for use as an index or divisor. Where it is not valid, the step stops."""
    return Expr("checked", value.dtype, (where(valid, value, harmless), valid))


def nodes(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once."""
    seen: set[int] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.extend(reversed(node.args))


def loads(*roots: Expr) -> list[Load]:
    return [node for node in nodes(*roots) if isinstance(node, Load)]


def rewrite(root: Expr, change: Callable[[Load], Expr]) -> Any:
    """A copy of `root` with `change` applied to each load. Shared nodes stay shared."""
    done: dict[int, Expr] = {}

    def visit(node: Expr) -> Expr:
        if id(node) not in done:
            args = tuple(visit(arg) for arg in node.args)
            if isinstance(node, Load):
                done[id(node)] = change(
                    Load(node.buffer, node.shape, node.strides, node.offset, args)
                )
            else:
                done[id(node)] = Expr(node.op, node.dtype, args, node.value) if args else node
        return done[id(node)]

    return visit(root)
