"""A step's statements as a table of native kernels, over memory that is allocated once."""

from collections import defaultdict

import numpy as np

from rlkit.capture.cpu.compiler import compiler
from rlkit.capture.cpu.emitter import Kernel
from rlkit.capture.cpu.loops import loop_kernel
from rlkit.capture.cpu.products import product_kernel
from rlkit.capture.ir.expr import Buffer
from rlkit.capture.ir.graph import Loop, Statement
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


def link(statements: list[Statement]) -> Replay:
    """Compile a kernel for each statement. Buffers that have an address must outlive the result."""
    kernels = [loop_kernel(s) if isinstance(s, Loop) else product_kernel(s) for s in statements]
    table, (offsets, size) = Table(), _place(kernels)
    base = -(-table.data(np.zeros(size + ALIGNMENT, np.uint8)) // ALIGNMENT) * ALIGNMENT
    pointers = table.block(
        (buffer.address or base + offsets.get(buffer, 0)) + offset * buffer.dtype.itemsize
        for kernel in kernels
        for buffer, offset in kernel.pointers
    )
    addresses = compiler().compile(kernels)
    for statement, kernel, code in zip(statements, kernels, addresses, strict=True):
        error = statement.error if isinstance(statement, Loop) else None
        table.add(code, pointers, error=error or _index_error)
        pointers += 8 * len(kernel.pointers)
    return Replay(table, f"native, {len(kernels)} kernels")
