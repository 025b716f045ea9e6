"""Expressions over strided memory: what one element of a result is, in terms of others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

Ints = Sequence[int]

DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
DTYPES |= {torch.float32, torch.float64}
"""Those that expressions compute in."""
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
MATH_FUNCTIONS = {"sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign"}
"""The operations that have their names in C and in LLVM too."""
ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
"""What arithmetic means for them, as in PyTorch."""


class Unsupported(Exception):
    """The step cannot be captured. The message reads on from "it runs eagerly because"."""


class Buffer:
    """A block of memory: scratch, or, with an `address`, memory that outlives the step."""

    def __init__(self, size: int, dtype: torch.dtype, address: int | None = None) -> None:
        self.size, self.dtype, self.address = size, dtype, address


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Expr:
    """An elementwise operation. Its operands broadcast, and numbers take the type beside them."""

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), value: Any = None
    ) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        shapes = {arg.shape for arg in args if arg.shape} or {()}
        self.shape: tuple[int, ...] = (
            np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
        )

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

    def rewrite(self, change: Callable[[Load], Expr]) -> Any:
        """With `change` applied to each load. Shared and unchanged nodes stay the same ones."""
        return self._rewritten(change, {})

    def _rewritten(self, change: Callable[[Load], Expr], done: dict[Expr, Expr]) -> Expr:
        if self not in done:
            node, args = self, tuple([arg._rewritten(change, done) for arg in self.args])
            if args != self.args and isinstance(self, Load):
                node = Load(self.buffer, self.shape, self.strides, self.offset, *args)
            elif args != self.args:
                node = Expr(self.op, self.dtype, args, self.value)
            done[self] = change(node) if isinstance(node, Load) else node
        return done[self]


Operand = Expr | float
"""A number takes the type of the expression beside it."""


class Load(Expr):
    """Elements of a buffer, or with no buffer their positions. An argument is a further offset."""

    def __init__(
        self, buffer: Buffer | None, shape: Ints, strides: Ints, offset: int = 0, *args: Expr
    ) -> None:
        self.op, self.value, self.args = "load", None, args
        self.dtype = buffer.dtype if buffer else torch.int64
        self.buffer, self.offset, self.shape = buffer, offset, tuple(shape)
        self.strides = tuple(s if n != 1 else 0 for n, s in zip(shape, strides, strict=True))
        self.rank = len(shape)

    @property
    def place(self) -> tuple[Any, ...]:
        return self.buffer, self.shape, self.strides, self.offset, self.args

    def strided(self, shape: Ints, strides: Ints, shift: int = 0) -> Load:
        return Load(self.buffer, shape, strides, self.offset + shift, *self.args)

    def expand(self, shape: Ints) -> Load:
        return self.strided(shape, (0,) * (len(shape) - self.rank) + self.strides)

    def permute(self, *axes: int) -> Load:
        return self.strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Load:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> Load:
        others = (other for other in range(self.rank) if other != axis % self.rank)
        return self.narrow(axis, index, 1).permute(*others)

    def unsqueeze(self, axis: int, count: int = 1) -> Load:
        axis %= self.rank + 1
        shape = (*self.shape[:axis], *[1] * count, *self.shape[axis:])
        return self.strided(shape, (*self.strides[:axis], *[0] * count, *self.strides[axis:]))


def dense(buffer: Buffer | None, shape: Ints) -> Load:
    """A buffer as a contiguous array."""
    return Load(buffer, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def const(value: Operand, dtype: torch.dtype) -> Expr:
    if isinstance(value, Expr):
        return value.to(dtype)
    if isinstance(value, complex):
        raise Unsupported("it uses complex numbers")
    return Expr("const", dtype, value=value)


def neutral(how: str, dtype: torch.dtype) -> float:
    """The value that a reduction by "add", "mul", "min" or "max" starts from."""
    if how in ("add", "mul") or dtype == torch.bool:
        return how in ("mul", "min")
    if dtype.is_floating_point:
        return math.inf if how == "min" else -math.inf
    return torch.iinfo(dtype).max if how == "min" else torch.iinfo(dtype).min


def positions(shape: Ints, axis: int) -> Load:
    """Each element's index along one axis."""
    return Load(None, shape, [int(a == axis % len(shape)) for a in range(len(shape))])


def alike(*operands: Operand) -> tuple[Expr, ...]:
    """The operands, in the type of the first expression among them."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(const(operand, dtype) for operand in operands)


def apply(op: str, *operands: Operand) -> Expr:
    args, compares = alike(*operands), op in COMPARISONS
    return Expr(op, torch.bool if compares else args[0].dtype, args)


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    options = alike(yes, no)
    return Expr("select", options[0].dtype, (condition, *options))


def checked(value: Expr, valid: Expr, harmless: int) -> Expr:
    """`value`, for use as an index or divisor. Where it is not valid, the step stops."""
    return Expr("checked", value.dtype, (where(valid, value, harmless), valid))


def nodes(*roots: Expr) -> list[Expr]:
    """Each distinct node once, depth first."""
    seen: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending.extend(reversed(node.args))
    return list(seen)


def loads(*roots: Expr) -> list[Load]:
    return [node for node in nodes(*roots) if isinstance(node, Load)]
