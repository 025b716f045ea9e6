"""A step's statements as a table of native kernels, over memory that is allocated once."""

from collections import defaultdict

import numpy as np

from rlkit.capture.cpu.compiler import compiler
from rlkit.capture.cpu.emitter import Kernel
from rlkit.capture.cpu.loops import loop_kernel
from rlkit.capture.cpu.products import product_kernel
from rlkit.capture.ir.expr import Buffer
from rlkit.capture.ir.graph import Call, Loop, Statement
from rlkit.capture.lower.calls import bind_call, describe
from rlkit.capture.table import Table
from rlkit.capture.trace.recording import Replay

ALIGNMENT = 64


def _place(kernels: list[Kernel]) -> tuple[dict[Buffer, int], int]:
    """Offsets of the scratch buffers in one block. Memory is reused at once, while in cache."""
    last_use = {buffer: n for n, kernel in enumerate(kernels) for buffer, _ in kernel.pointers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for number, kernel in enumerate(kernels):
        # One spare line each keeps equal blocks from competing for the same cache sets.
        sizes = {
            buffer: (buffer.size * buffer.dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
            for buffer, _ in kernel.pointers
            if buffer.address is None
        }
        for buffer, size in sizes.items():
            if buffer not in offsets:
                offsets[buffer] = free[size].pop() if free[size] else end
                end = max(end, offsets[buffer] + size)
        for buffer, size in sizes.items():
            if last_use[buffer] == number:
                free[size].append(offsets[buffer])
    return offsets, end


def _index_error() -> IndexError:
    return IndexError(
        "A captured step met an index out of range or an integer division by zero. "
        "Run with capture=False to see where."
    )


def _kernel(statement: Statement) -> Kernel:
    if isinstance(statement, Call):  # no code, but it keeps its buffers in use
        used = (*statement.reads(), *statement.writes())
        return Kernel("", frozenset(), [(load.buffer, 0) for load in used if load.buffer])
    return loop_kernel(statement) if isinstance(statement, Loop) else product_kernel(statement)


def link(statements: list[Statement], threads: int = 1) -> Replay:
    """Compile a kernel for each statement. Buffers that have an address must outlive the result."""
    kernels = list(map(_kernel, statements))
    table, (offsets, size) = Table(), _place(kernels)
    base = -(-table.data(np.zeros(size + ALIGNMENT, np.uint8)) // ALIGNMENT) * ALIGNMENT

    def address(buffer: Buffer) -> int:
        return buffer.address or base + offsets.get(buffer, 0)

    pointers = table.block(
        address(buffer) + offset * buffer.dtype.itemsize
        for kernel in kernels
        for buffer, offset in kernel.pointers
    )
    native = [kernel for kernel in kernels if kernel.body]
    codes = iter(compiler().compile(native))
    for statement, kernel in zip(statements, kernels, strict=True):
        if isinstance(statement, Call):
            table.call(bind_call(statement, address, threads))
        else:
            error = statement.error if isinstance(statement, Loop) else None
            table.add(next(codes), pointers, error=error or _index_error)
        pointers += 8 * len(kernel.pointers)
    return Replay(table, describe(statements, len(native)))
