"""The routine call of a traced step, written out as one straight Python function.

A small step takes about a microsecond natively, so walking its inputs and outputs with general code
would be most of its cost. The source holds only names that are made here, never the caller's keys.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlkit.capture.program import CHECK_EVERY, FIRST_CHECKS, Program

Shortcut = Callable[[Any, bool], dict[str, Any] | None]


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"ndarray": np.ndarray}

    def name(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def let(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def leave_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def arrays(self, tree: dict[str, Any], value: str) -> Iterator[str]:
        """Check that `value`, a dict or a Batch, is laid out as `tree`, and name its arrays."""
        items = self.let(f"{value} if type({value}) is dict else getattr({value}, '__dict__', ())")
        self.leave_if(f"type({items}) is not dict or len({items}) != {len(tree)}")
        for key, example in tree.items():
            item = self.let(f"{items}.get({self.name(key)})")
            if isinstance(example, dict):
                yield from self.arrays(example, item)
                continue
            shape, dtype = self.name(example.shape), self.name(example.dtype)
            self.leave_if(
                f"type({item}) is not ndarray or {item}.shape != {shape} "
                f"or ({item}.dtype is not {dtype} and {item}.dtype != {dtype})"
            )
            yield item

    def copies(self, tree: Any) -> str:
        if not isinstance(tree, dict):
            return f"{self.name(tree.copy if tree.ndim else tree.item)}()"
        return f"{{{', '.join(f'{self.name(k)}: {self.copies(v)}' for k, v in tree.items())}}}"


def make_shortcut(
    program: Program, example: dict[str, Any], generator: torch.Generator | None
) -> Shortcut:
    """`program.run`, for inputs laid out as `example`. It gives None if a call needs care."""
    source = _Source()
    arrays, this = list(source.arrays(example, "inputs")), source.name(program)
    calls = source.let(f"{this}.calls + 1")
    source.leave_if(f"{calls} <= {FIRST_CHECKS} or not {calls} % {CHECK_EVERY}")
    for place, cell in program.floats:
        value = source.let(f"{source.name(place.reader())}()")
        source.leave_if(f"not isinstance({value}, float) and type({value}) is not int")
        source.lines.append(f"{source.name(cell.reshape(1).data)}[0] = {value}")
    source.leave_if(f"guarded and {source.name(program.guards.broken)}()")
    source.lines.append(f"{this}.calls = {calls}")
    for destination, array in zip(program.inputs, arrays, strict=True):
        source.lines.append(f"{source.name(destination)}[...] = {array}")
    source.lines += [f"{source.name(d)}(generator={source.name(generator)})" for d in program.draws]
    source.lines.append(f"{source.name(program.executable.run)}()")
    source.lines.append(f"return {source.copies(program.outputs)}")
    exec("\n    ".join(["def shortcut(inputs, guarded):", *source.lines]), source.constants)
    shortcut: Shortcut = source.constants["shortcut"]
    return shortcut
