"""Writes expressions as LLVM IR, with explicit vectors, so that no optimiser need find them."""

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from rlkit.capture.cpu.processor import Processor
from rlkit.capture.ir.expr import (
    COMPARISONS,
    MATH_FUNCTIONS,
    ON_BOOLEANS,
    Buffer,
    Expr,
    Load,
    loads,
)

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_SUFFIXES = {"float": "f32", "double": "f64"}


Span = tuple[str, str]
"""The first of some chunks and the one after the last, as numbers known only at run time."""


class Kernel(NamedTuple):
    """One function's body, the declarations that it needs, and where its pointers point.

    A call computes a range of its `parts`. Each element of the result is in one part, and goes
    through the same instructions however the parts are dealt out.
    """

    body: str
    declarations: frozenset[str]
    pointers: list[tuple[Buffer, int]]
    parts: int = 1


def vector(dtype: torch.dtype, width: int) -> str:
    return f"<{width} x {TYPES[dtype]}>"


def is_scattered(load: Load, axis: int) -> bool:
    """Whether its further offset changes along an axis. That of a row picked by index does not."""
    return any(index.strides[axis] for index in loads(*load.args))


def splat(value: float, dtype: torch.dtype) -> str:
    """A constant vector of any width."""
    if dtype == torch.bool:
        literal = "true" if value else "false"
    elif dtype.is_floating_point:
        with np.errstate(over="ignore"):
            exact = float(np.float32(value)) if dtype == torch.float32 else float(value)
        literal = "0x" + struct.pack(">d", exact).hex().upper()
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        literal = str((int(value) + half) % (2 * half) - half)
    return f"splat ({TYPES[dtype]} {literal})"


class Emitter:
    """The body of one kernel. It returns 1 if a checked value was invalid, else 0."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.parts = processor, 1
        self.entry = ["%failed = alloca i1", "store i1 false, ptr %failed"]
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.pointers: dict[tuple[Buffer, int], str] = {}
        self.known: dict[str, str] = {}

    def finish(self) -> Kernel:
        status = self.let(f"zext i1 {self.get('%failed', 'i1')} to i64")
        parameters = "".join(f"ptr noalias {name}, " for name in self.pointers.values())
        lines = "\n".join([*self.entry, *self.lines, f"ret i64 {status}"])
        body = f"({parameters}i64 %first, i64 %stop) nounwind alwaysinline {{\n{lines}\n}}"
        return Kernel(body, frozenset(self.declarations), list(self.pointers), self.parts)

    def fresh(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def let(self, instruction: str) -> str:
        """Like `fresh`, but the same instruction in the same scope is written once."""
        if instruction not in self.known:
            self.known[instruction] = self.fresh(instruction)
        return self.known[instruction]

    def variable(self, kind: str, initial: str) -> str:
        name = f"%a{len(self.entry)}"
        self.entry.append(f"{name} = alloca {kind}")
        self.set(name, kind, initial)
        return name

    def get(self, variable: str, kind: str) -> str:
        return self.fresh(f"load {kind}, ptr {variable}")

    def set(self, variable: str, kind: str, value: str) -> None:
        self.lines.append(f"store {kind} {value}, ptr {variable}")

    @contextmanager
    def loop(self, end: int | str, step: int = 1, start: str = "0") -> Iterator[str]:
        """Count from `start` to below `end`, which is larger."""
        if end == step and start == "0":
            yield "0"
            return
        outer = dict(self.known)
        counter = self.variable("i64", start)
        label = f"loop{len(self.lines)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = self.get(counter, "i64")
        yield index
        following = self.fresh(f"add nuw nsw i64 {index}, {step}")
        self.set(counter, "i64", following)
        done = self.fresh(f"icmp {'eq' if isinstance(end, int) else 'sge'} i64 {following}, {end}")
        self.lines += [f"br i1 {done}, label %{label}.end, label %{label}", f"{label}.end:"]
        self.known = outer

    @contextmanager
    def if_less(self, a: int | str, b: int | str) -> Iterator[None]:
        outer, less = dict(self.known), self.fresh(f"icmp slt i64 {a}, {b}")
        label = f"if{len(self.lines)}"
        self.lines += [f"br i1 {less}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        self.known = outer

    def least(self, a: int | str, b: int | str) -> str:
        return self.let(f"select i1 {self.let(f'icmp slt i64 {a}, {b}')}, i64 {a}, i64 {b}")

    def share(self, size: int, width: int) -> Span | None:
        """Make the chunks of one axis the kernel's parts. Gives those of the present call."""
        self.parts = -(-size // width)
        return ("%first", "%stop") if self.parts > 1 else None

    def chunks(self, size: int, width: int, span: Span | None = None) -> Iterator[tuple[str, int]]:
        """The start and width of whole chunks, inside a loop, and then of the rest."""
        count, rest = divmod(size, width)
        if count and span:
            stop = self.least(span[1], count) if rest else span[1]
            start, end = (self.let(f"mul nsw i64 {chunk}, {width}") for chunk in (span[0], stop))
            with self.if_less(start, end), self.loop(end, width, start) as index:
                yield index, width
        elif count:
            with self.loop(count * width, width) as index:
                yield index, width
        if rest:
            with self.if_less(count, span[1]) if span else nullcontext():
                yield str(count * width), rest

    def blocks(self, span: Span, length: int) -> Iterator[Span]:
        """Inside a loop, each stretch of `span` of at most this length."""
        with self.loop(span[1], length, span[0]) as first:
            yield first, self.least(self.let(f"add nsw i64 {first}, {length}"), span[1])

    def call(self, function: str, result: str, *args: tuple[str, str]) -> str:
        kinds = ", ".join(kind for kind, _ in args)
        self.declarations.add(f"declare {result} @{function}({kinds})")
        return self.let(f"call {result} @{function}({', '.join(map(' '.join, args))})")

    def shuffle(self, kind: str, a: str, b: str, lanes: Sequence[int]) -> str:
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.let(f"shufflevector {kind} {a}, {kind} {b}, <{len(lanes)} x i32> <{mask}>")

    def position(self, indices: Sequence[str], strides: Sequence[int]) -> str:
        total = "0"
        for index, stride in zip(indices, strides, strict=True):
            if stride and index != "0":
                term = self.let(f"mul nsw i64 {index}, {stride}")
                total = term if total == "0" else self.let(f"add nsw i64 {total}, {term}")
        return total

    def address(self, load: Load, at: Sequence[str]) -> str:
        """Of the element of `load` at these indices."""
        assert load.buffer is not None
        base = self.pointers.setdefault((load.buffer, load.offset), f"%p{len(self.pointers)}")
        return self.step(base, load.dtype, self.position(at, load.strides))

    def locate(self, load: Load, at: Sequence[str], axis: int, width: int) -> tuple[str, str]:
        """The address of a vector of `load`, and any further offsets that its lanes need."""
        pointer = self.address(load, at)
        if is_scattered(load, axis):
            return pointer, f"<{width} x i64> {self.evaluate(load.args[0], at, axis, width)}"
        for offset in load.args:
            distance = f"extractelement <1 x i64> {self.evaluate(offset, at, axis, 1)}, i32 0"
            pointer = self.step(pointer, load.dtype, self.let(distance))
        return pointer, ""

    def step(self, pointer: str, dtype: torch.dtype, distance: int | str) -> str:
        if distance in (0, "0"):
            return pointer
        return self.let(f"getelementptr {TYPES[_stored(dtype)]}, ptr {pointer}, i64 {distance}")

    def _lane(self, pointer: str, dtype: torch.dtype, lane: int, step: int, extra: str) -> str:
        pointer = self.step(pointer, dtype, lane * step)
        if extra:
            pointer = self.step(pointer, dtype, self.let(f"extractelement {extra}, i32 {lane}"))
        return pointer

    def read(self, pointer: str, dtype: torch.dtype, width: int, step: int, extra: str = "") -> str:
        """`width` elements, `step` apart. `extra` is a typed vector of further offsets."""
        stored = _stored(dtype)
        kind, scalar = vector(stored, width), TYPES[stored]
        if 0 <= step <= 4 and not extra:
            span = vector(stored, step * (width - 1) + 1)
            result = self.let(f"load {span}, ptr {pointer}, align {dtype.itemsize}")
            if step != 1 and width > 1:
                result = self.shuffle(span, result, "poison", [step * n for n in range(width)])
        else:
            result = "poison"
            for lane in range(width):
                place = self._lane(pointer, dtype, lane, step, extra)
                item = self.let(f"load {scalar}, ptr {place}")
                result = self.let(f"insertelement {kind} {result}, {scalar} {item}, i32 {lane}")
        if dtype == torch.bool:
            return self.let(f"icmp ne {kind} {result}, zeroinitializer")
        return result

    def write(
        self, value: str, pointer: str, dtype: torch.dtype, width: int, step: int, extra: str = ""
    ) -> None:
        kind = vector(_stored(dtype), width)
        if dtype == torch.bool:
            value = self.let(f"zext {vector(dtype, width)} {value} to {kind}")
        if (step == 1 or width == 1) and not extra:
            self.lines.append(f"store {kind} {value}, ptr {pointer}, align {dtype.itemsize}")
        else:
            for lane in range(width):
                item = self.let(f"extractelement {kind} {value}, i32 {lane}")
                place = self._lane(pointer, dtype, lane, step, extra)
                self.lines.append(f"store {TYPES[_stored(dtype)]} {item}, ptr {place}")
        self.known = {text: v for text, v in self.known.items() if not text.startswith("load")}

    def evaluate(
        self, root: Expr, at: Sequence[str], axis: int, width: int, *given: tuple[Load, str]
    ) -> str:
        """`root` at `width` consecutive places along `axis`, from the indices `at` on.

        The loads of some buffers may have `given` values.
        """
        values = {load.buffer: value for load, value in given}

        @functools.cache
        def visit(node: Expr) -> str:
            if isinstance(node, Load):
                return values.get(node.buffer) or self._load(node, at, axis, width)
            args = list(map(visit, node.args))
            return self._operate(node, args, width) if args else splat(node.value, node.dtype)

        return visit(root)

    def _load(self, load: Load, at: Sequence[str], axis: int, width: int) -> str:
        position, step = self.position(at, load.strides), load.strides[axis]
        offsets = vector(torch.int64, width)
        if load.buffer is not None:
            pointer, extra = self.locate(load, at, axis, width)
            return self.read(pointer, load.dtype, width, step, extra)
        first = self.let(f"insertelement <1 x i64> poison, i64 {position}, i32 0")
        start = self.shuffle("<1 x i64>", first, "poison", [0] * width)
        lanes = ", ".join(f"i64 {load.offset + lane * step}" for lane in range(width))
        return self.let(f"add {offsets} {start}, <{lanes}>")

    def _operate(self, node: Expr, args: list[str], width: int) -> str:
        op, source, kind = node.op, node.args[0].dtype, vector(node.dtype, width)
        if op == "select":
            return self.let(f"select <{width} x i1> {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if op == "bitcast":
            return self.let(f"bitcast {vector(source, width)} {args[0]} to {kind}")
        if op == "cast":
            return self._cast(args[0], source, node.dtype, width)
        if op == "neg":
            return self.let(f"fneg {kind} {args[0]}")
        if op == "checked":
            name = f"llvm.vector.reduce.and.v{width}i1"
            valid = self.call(name, "i1", (f"<{width} x i1>", args[1]))
            failed = self.let(f"select i1 {valid}, i1 {self.get('%failed', 'i1')}, i1 true")
            self.set("%failed", "i1", failed)
            return args[0]
        if op == "call":
            return self._library(node.value, args, node.dtype, width)
        if op in MATH_FUNCTIONS or op == "fma":
            return self.intrinsic(op, args, node.dtype, width)
        return self.binary(op, args[0], args[1], source, width)

    def intrinsic(self, op: str, args: Sequence[str], dtype: torch.dtype, width: int) -> str:
        kind = vector(dtype, width)
        name = f"llvm.{'fmuladd' if op == 'fma' else op}.v{width}{_SUFFIXES[TYPES[dtype]]}"
        return self.call(name, kind, *((kind, arg) for arg in args))

    def binary(self, op: str, a: str, b: str, dtype: torch.dtype, width: int) -> str:
        kind, floating = vector(dtype, width), dtype.is_floating_point
        sign = "s" if dtype.is_signed else "u"
        op = ON_BOOLEANS.get(op, op) if dtype == torch.bool else op
        if op in ("max", "min"):
            first = self.binary("gt" if op == "max" else "lt", a, b, dtype, width)
            result = self.let(f"select <{width} x i1> {first}, {kind} {a}, {kind} {b}")
            if not floating:
                return result
            is_nan = self.let(f"fcmp uno {kind} {a}, {a}")
            return self.let(f"select <{width} x i1> {is_nan}, {kind} {a}, {kind} {result}")
        if op in COMPARISONS:
            if floating:
                op = "fcmp une" if op == "ne" else f"fcmp o{op}"
            else:
                op = f"icmp {op}" if op in ("eq", "ne") else f"icmp {sign}{op}"
        elif floating:
            op = f"f{op}"
        elif op == "div":
            op = f"{sign}div"
        return self.let(f"{op} {kind} {a}, {b}")

    def _cast(self, value: str, source: torch.dtype, dtype: torch.dtype, width: int) -> str:
        typed, kind = f"{vector(source, width)} {value}", vector(dtype, width)
        if source.is_floating_point and not dtype.is_floating_point:
            # NaN has no integer; `freeze` makes the result some number instead of undefined.
            whole = self.let(f"fptosi {typed} to <{width} x i64>")
            frozen = self.let(f"freeze <{width} x i64> {whole}")
            return self._cast(frozen, torch.int64, dtype, width)
        if TYPES[source] == TYPES[dtype]:
            return value
        narrower = dtype.itemsize < source.itemsize
        if source.is_floating_point:
            op = "fptrunc" if narrower else "fpext"
        elif dtype.is_floating_point:
            op = "sitofp" if source.is_signed else "uitofp"
        else:
            op = "trunc" if narrower else "sext" if source.is_signed else "zext"
        return self.let(f"{op} {typed} to {kind}")

    def _library(self, name: str, args: list[str], dtype: torch.dtype, width: int) -> str:
        kind, scalar, result = vector(dtype, width), TYPES[dtype], "poison"
        for lane in range(width):
            items = [(scalar, self.let(f"extractelement {kind} {arg}, i32 {lane}")) for arg in args]
            item = self.call(name + "f" * (dtype == torch.float32), scalar, *items)
            result = self.let(f"insertelement {kind} {result}, {scalar} {item}, i32 {lane}")
        return result


def _stored(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype
