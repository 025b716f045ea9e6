"""A step's statements as a table of native kernels, over memory that is allocated once."""

from collections import defaultdict

import numpy as np

from rlkit.capture.cpu.emitter import Kernel
from rlkit.capture.cpu.loops import loop_kernel
from rlkit.capture.cpu.native import compile_kernels, table_runner
from rlkit.capture.cpu.products import lay_out, product_kernel
from rlkit.capture.ir.epilogues import attach
from rlkit.capture.ir.expr import Buffer
from rlkit.capture.ir.fusion import fuse
from rlkit.capture.ir.graph import Loop, Statement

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


class Executable:
    """Statements as native code. The memory of buffers with an address must outlive it."""

    def __init__(self, statements: list[Statement]) -> None:
        statements = attach(lay_out(fuse(statements)))
        kernels = [loop_kernel(s) if isinstance(s, Loop) else product_kernel(s) for s in statements]
        self._errors = [s.error if isinstance(s, Loop) else None for s in statements]
        offsets, size = _place(kernels)
        self._scratch = np.zeros(size + ALIGNMENT, np.uint8)
        base = -(-self._scratch.ctypes.data // ALIGNMENT) * ALIGNMENT
        pointers = [
            (buffer.address or base + offsets.get(buffer, 0)) + offset * buffer.dtype.itemsize
            for kernel in kernels
            for buffer, offset in kernel.pointers
        ]
        self._pointers = np.array(pointers, np.uint64)
        starts = np.cumsum([0, *(8 * len(kernel.pointers) for kernel in kernels)])[:-1]
        rows = zip(compile_kernels(kernels), starts + self._pointers.ctypes.data, strict=True)
        self._run = table_runner([(kernel, int(start), 0, 0) for kernel, start in rows])

    def __len__(self) -> int:
        return len(self._errors)

    def describe(self) -> str:
        return f"native, {len(self)} kernels"

    def run(self) -> None:
        failed = self._run()
        if failed:
            error = self._errors[failed - 1]
            raise (
                error()
                if error
                else IndexError(
                    "A captured step met an index out of range or an integer division by zero. "
                    "Run with capture=False to see where."
                )
            )
