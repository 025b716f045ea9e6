"""Lets a matrix product apply the loop that follows it, while its results are in registers."""

import math
from collections import Counter
from dataclasses import replace

from rlkit.capture.ir.expr import Buffer, Load, loads, nodes
from rlkit.capture.ir.graph import (
    Call,
    Loop,
    Product,
    Statement,
    count_writes,
    fills_scratch,
    is_dense,
)

# An activation such as ReLU, or the gradient of one. Longer loops gain nothing, since their time
# goes on arithmetic, and they would push the product's tile out of the registers.
MAX_NODES = 8


def _as_matrix(load: Load, shape: tuple[int, ...]) -> Load | None:
    """An operand of a collapsed loop, over the rows and columns of a product."""
    if load.args or load.buffer is None:
        return None
    if load.shape == (math.prod(shape),):
        load = load.strided(shape, (load.strides[0] * shape[1], load.strides[0]))
    return load if load.shape == shape and load.strides[1] in (0, 1) else None


def _joined(product: Product, loop: Loop) -> Product | None:
    shape = product.target.shape
    if loop.reduction or loop.accumulate or loop.error or loop.target.dtype != product.target.dtype:
        return None
    parts = nodes(loop.value)
    if len(parts) > MAX_NODES or any(part.op in ("checked", "call") for part in parts):
        return None
    operands = [_as_matrix(load, shape) for load in loads(loop.target, loop.value)]
    overwrites = any(load.buffer is loop.target.buffer for load in loop.reads() + product.reads())
    if None in operands or overwrites:
        return None
    own = [load for load in operands if load and load.buffer is product.target.buffer]
    target = _as_matrix(loop.target, shape)
    if target is None or any(load.place != product.target.place for load in own):
        return None
    value = loop.value.rewrite(lambda load: _as_matrix(load, shape) or load)
    return replace(product, target=target, epilogue=(product.target, value))


def attach(statements: list[Statement]) -> list[Statement]:
    """Move each product that only one short loop reads down into that loop."""
    writes = count_writes(statements)
    readers = Counter(b for s in statements for b in {load.buffer for load in s.reads()})
    waiting: dict[Buffer | None, tuple[int, Product]] = {}
    result: dict[int, Statement] = {}
    for number, statement in enumerate(statements):
        result[number] = statement
        if isinstance(statement, Call):
            waiting.clear()
            continue
        target = statement.target
        ready = [waiting.pop(load.buffer) for load in statement.reads() if load.buffer in waiting]
        for position, product in ready:
            if isinstance(statement, Loop) and (joined := _joined(product, statement)):
                del result[position]
                result[number] = joined
                break
        for buffer, (_, product) in list(waiting.items()):
            if any(load.buffer is target.buffer for load in product.reads()):
                del waiting[buffer]
        if isinstance(statement, Product) and target.rank == 2 and min(target.shape) > 1:
            once = writes[target.buffer] == readers[target.buffer] == 1
            if once and fills_scratch(target) and is_dense(target):
                waiting[target.buffer] = number, statement
    return list(result.values())
