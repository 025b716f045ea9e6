"""A program as nothing but loops, and the places of their memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rlkit.capture.ir.expr import Buffer, Expr, Load, const, dense
from rlkit.capture.ir.graph import Loop, Product, Statement

# Terms of a product that are summed before they join the total. It is faster, and rounds less.
_TERMS = 8


class Loops:
    """Turns matrix products into loops whose innermost axis a C compiler can vectorise.

    Attributes:
        constants: Those given, by address, and weights in the order in which products read them.
    """

    def __init__(self, statements: Sequence[Statement], constants: dict[int, np.ndarray]) -> None:
        self.constants = dict(constants)
        self._reordered: dict[object, Load] = {}
        self.loops: list[Loop] = []
        for statement in statements:
            if isinstance(statement, Product):
                self.loops += self._multiply(statement)
            else:
                assert isinstance(statement, Loop)
                self.loops.append(statement)

    def _multiply(self, product: Product) -> Iterator[Loop]:
        target, left, right = product.target, product.left, self._by_rows(product.right)
        yield Loop(target, product.addend or const(0, target.dtype))
        blocks, rest = divmod(left.shape[-1], _TERMS)
        for first, count, terms in ((0, blocks, _TERMS), (blocks * _TERMS, 1, rest)):
            if not count or not terms:
                continue
            shape = (*target.shape[:-1], count, target.shape[-1])
            parts: list[Expr] = [
                left.narrow(-1, start, count, _TERMS).unsqueeze(-1).expand(shape)
                * right.narrow(-2, start, count, _TERMS).unsqueeze(-3).expand(shape)
                for start in range(first, first + terms)
            ]
            while len(parts) > 1:
                parts = [*parts[2:], parts[0] + parts[1]]
            yield Loop(target.unsqueeze(-2).expand(shape), parts[0], accumulate=True)

    def _by_rows(self, matrix: Load) -> Load:
        """A matrix of weights with its rows contiguous. Any other is returned as it is."""
        assert matrix.buffer is not None
        values = self.constants.get(matrix.buffer.address or 0)
        if values is None or matrix.strides[-1] in (0, 1):
            return matrix
        if matrix.place not in self._reordered:
            shape = [n if step else 1 for n, step in zip(matrix.shape, matrix.strides, strict=True)]
            steps = [step * values.itemsize for step in matrix.strides]
            copy = as_strided(values[matrix.offset :], shape, steps).flatten()
            self.constants[copy.ctypes.data] = copy
            buffer = Buffer(math.prod(shape), matrix.dtype, copy.ctypes.data)
            self._reordered[matrix.place] = dense(buffer, shape).expand(matrix.shape)
        return self._reordered[matrix.place]


def buffers_of(loop: Loop) -> list[Buffer]:
    """Each once, the target's first."""
    return list(dict.fromkeys(x.buffer for x in (loop.target, *loop.reads()) if x.buffer))


def place_scratch(loops: Sequence[Loop]) -> tuple[dict[Buffer, int], dict[torch.dtype, int]]:
    """Where each scratch buffer starts in the array of its type, and the lengths of those arrays.

    A buffer takes the first gap between those that are still needed.
    """
    used = [[buffer for buffer in buffers_of(loop) if buffer.address is None] for loop in loops]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    starts: dict[Buffer, int] = {}
    lengths: dict[torch.dtype, int] = {}
    live: list[Buffer] = []
    for number, buffers in enumerate(used):
        for buffer in (each for each in buffers if each not in starts):
            start = 0
            for other in sorted(live, key=starts.__getitem__):
                if other.dtype == buffer.dtype and starts[other] < start + buffer.size:
                    start = starts[other] + other.size
            starts[buffer] = start
            lengths[buffer.dtype] = max(lengths.get(buffer.dtype, 1), start + buffer.size)
            live.append(buffer)
        live = [buffer for buffer in live if last_use[buffer] > number]
    return starts, lengths
