"""A loop as a C99 function, with no undefined behaviour for any input."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from rlkit.capture.ir.expr import (
    MATH_FUNCTIONS,
    ON_BOOLEANS,
    Expr,
    Load,
    Unsupported,
    neutral,
)
from rlkit.capture.ir.graph import Loop
from rlkit.exporting.c.loops import buffers_of

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_OPERATORS = {**_WRAPPING, "div": "/", "and": "&", "or": "|", "xor": "^", "ashr": ">>"}


def literal(value: float, dtype: torch.dtype) -> str:
    """The shortest text that reads back as exactly this value of the type."""
    if dtype == torch.bool:
        return str(int(bool(value)))
    if not dtype.is_floating_point:
        low, span = torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize
        whole = (int(value) - low) % span + low
        return "INT64_MIN" if whole == -(2**63) else str(whole)
    if dtype == torch.float32:
        with np.errstate(over="ignore"):
            value = np.float32(value)  # type: ignore[assignment]
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
    if dtype == torch.float64:
        return repr(float(value))
    return np.format_float_scientific(value, trim="-", exp_digits=1) + "f"


class Function:
    """It takes a pointer to each of `buffers`. If it `can_fail`, it returns whether it did."""

    def __init__(self, loop: Loop) -> None:
        self.buffers, self.can_fail = buffers_of(loop), False
        self._lines: list[str] = []
        self._depth, self._known = 1, dict[Expr, str]()
        target = loop.target
        axes = [axis for axis, size in enumerate(target.shape) if size > 1]
        reduced = [axis for axis in axes if loop.reduction and not target.strides[axis]]
        with self._nest(target.shape, [axis for axis in axes if axis not in reduced]):
            if loop.reduction:
                start = literal(neutral(loop.reduction, target.dtype), target.dtype)
                self._add(f"{TYPES[target.dtype]} all = {start};")
                with self._nest(target.shape, reduced):
                    term = self._value(loop.value)
                    self._add(f"all = {self._binary(loop.reduction, 'all', term, target.dtype)};")
                result = "all"
            else:
                result = self._value(loop.stored())
            self._add(f"{self._element(target)} = {result};")

    def definition(self) -> tuple[str, str]:
        """What comes before its name, and what follows."""
        parameters = ", ".join(
            f"{'const ' * bool(n)}{TYPES[buffer.dtype]} *restrict p{n}"
            for n, buffer in enumerate(self.buffers)
        )
        lines = self._lines
        if self.can_fail:
            lines = ["  int failed = 0;", *lines, "  return failed;"]
        body = "\n".join(lines)
        return f"static {'int' if self.can_fail else 'void'}", f"({parameters})\n{{\n{body}\n}}\n"

    def _add(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextmanager
    def _nest(self, shape: Sequence[int], axes: Sequence[int]) -> Iterator[None]:
        for axis in axes:
            self._add(f"for (long i{axis} = 0; i{axis} < {shape[axis]}; i{axis}++) {{")
            self._depth += 1
        yield
        for _ in axes:
            self._depth -= 1
            self._add("}")

    def _let(self, text: str, dtype: torch.dtype) -> str:
        name = f"v{len(self._lines)}"
        self._add(f"{TYPES[dtype]} {name} = {text};")
        return name

    def _element(self, load: Load) -> str:
        """With no buffer, its position."""
        terms = [
            f"i{a}" + f" * {step}" * (step != 1) for a, step in enumerate(load.strides) if step
        ]
        terms += [*map(self._value, load.args), *[str(load.offset)] * bool(load.offset)]
        position = " + ".join(terms) or "0"
        return f"p{self.buffers.index(load.buffer)}[{position}]" if load.buffer else position

    def _value(self, node: Expr) -> str:
        """A variable or a literal. Every operation is assigned, which rounds it to its type."""
        if node not in self._known:
            if isinstance(node, Load):
                text = self._element(node) + " != 0" * (node.dtype == torch.bool)
            elif node.args:
                text = self._operation(node, list(map(self._value, node.args)))
            else:
                text = literal(node.value, node.dtype)
                return f"({text})" if text.startswith("-") else text
            self._known[node] = self._let(text, node.dtype)
        return self._known[node]

    def _operation(self, node: Expr, args: list[str]) -> str:
        op, source, kind = node.op, node.args[0].dtype, TYPES[node.dtype]
        if op == "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if op == "bitcast":
            return f"((union {{ {TYPES[source]} from; {kind} to; }}){{{args[0]}}}).to"
        if op == "cast" and source.is_floating_point and not node.dtype.is_floating_point:
            fits = f"{args[0]} > -9.2e18f && {args[0]} < 9.2e18f"  # false for NaN too
            return f"({kind})({fits} ? (int64_t){args[0]} : 0)"
        if op == "cast":
            return f"({kind}){args[0]}"
        if op == "neg":
            return f"-{args[0]}"
        if op == "fma":  # `fmaf` is very slow on a processor that lacks the instruction
            return f"{args[0]} * {args[1]} + {args[2]}"
        if op == "checked":
            self.can_fail = True
            self._add(f"failed |= !{args[1]};")
            return args[0]
        if op == "call" or op in MATH_FUNCTIONS:
            name = node.value if op == "call" else op
            return f"{name}{'f' * (node.dtype == torch.float32)}({', '.join(args)})"
        return self._binary(op, args[0], args[-1], source)

    def _binary(self, op: str, a: str, b: str, dtype: torch.dtype) -> str:
        op = ON_BOOLEANS.get(op, op) if dtype == torch.bool else op
        is_float = dtype.is_floating_point
        if not is_float and op in (*_COMPARISONS, "max", "min"):
            b = self._let(b, dtype)  # Compilers warn of `x == x`, and of `x >= 0` for a byte.
        if op in _COMPARISONS:
            return f"{a} {_COMPARISONS[op]} {b}"
        if op in ("max", "min"):
            is_nan = f" | ({a} != {a})" * is_float
            return f"(({a} {'>' if op == 'max' else '<'} {b}){is_nan}) ? {a} : {b}"
        if op not in _OPERATORS:
            raise Unsupported(f"it needs the operation `{op}`")
        if op in _WRAPPING and not is_float:  # Only unsigned numbers may overflow.
            unsigned = "uint64_t" if dtype == torch.int64 else "uint32_t"
            return f"({TYPES[dtype]})(({unsigned}){a} {_WRAPPING[op]} ({unsigned}){b})"
        return f"{a} {_OPERATORS[op]} {b}"
