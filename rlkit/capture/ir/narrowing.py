"""Leaves out the columns of a matrix product that nothing reads.

The gradient of a layer's input has such columns wherever frozen features were joined to it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlkit.capture.ir.expr import Buffer, Load
from rlkit.capture.ir.graph import Product, Statement, count_writes, fills_scratch, is_dense

# Fewer than these save too little to pay for a result that is no longer contiguous.
MIN_UNREAD = 64


def _columns(load: Load, width: int) -> tuple[int, int]:
    """The start and stop of those that a load may touch, in a matrix of that width."""
    start = load.offset % width
    steps = zip(load.shape, load.strides, strict=True)
    stop = start + 1 + sum((size - 1) * (stride % width) for size, stride in steps)
    return (0, width) if load.args or stop > width else (start, stop)


def _narrowed(product: Product, reads: Sequence[Load]) -> Product:
    width = product.target.shape[-1]
    starts, stops = zip(*(_columns(load, width) for load in reads), strict=True)
    start, length = min(starts), max(stops) - min(starts)
    if width - length < MIN_UNREAD:
        return product
    target, right = (each.narrow(-1, start, length) for each in (product.target, product.right))
    addend = product.addend and product.addend.narrow(-1, start, length)
    return replace(product, target=target, right=right, addend=addend)


def narrow_products(statements: list[Statement]) -> list[Statement]:
    writes = count_writes(statements)
    reads: dict[Buffer | None, list[Load]] = defaultdict(list)
    for load in (load for s in statements for load in s.reads()):
        reads[load.buffer].append(load)

    def is_private(target: Load) -> bool:
        once = writes[target.buffer] == 1 and target.buffer in reads
        return once and fills_scratch(target) and is_dense(target)

    return [
        _narrowed(s, reads[s.target.buffer])
        if isinstance(s, Product) and is_private(s.target)
        else s
        for s in statements
    ]
