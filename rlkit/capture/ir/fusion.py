"""Rewrites a step's statements so that fewer values pass through memory."""

import math
from collections import Counter

import torch

from rlkit.capture.ir.expr import Buffer, Expr, Load, loads, nodes
from rlkit.capture.ir.graph import (
    Call,
    Loop,
    Product,
    Statement,
    clashes,
    count_writes,
    covers,
    fills_scratch,
)

# A value with at most this many nodes is computed again by each reader, and not stored.
CHEAP = 4
MAX_FUSED_NODES = 200
_SLOW = {"div", "sqrt", "call"}
# Has a new version at each effect that outlasts the step, so that a bad index stops it before that.
_EFFECTS = Buffer(0, torch.bool)


def prune(statements: list[Statement]) -> list[Statement]:
    """Drop the statements whose results nothing reads."""
    kept: list[Statement] = []
    needed: set[Buffer | None] = set()
    for statement in reversed(statements):
        if isinstance(statement, Call):
            needed.update(load.buffer for load in statement.reads())
            kept.append(statement)
            continue
        buffer = statement.target.buffer
        assert buffer is not None
        required = isinstance(statement, Loop) and statement.error is not None
        if required or buffer in needed or buffer.address is not None:
            if covers(statement.target) and not getattr(statement, "accumulate", False):
                needed.discard(buffer)
            needed.update(load.buffer for load in statement.reads())
            kept.append(statement)
    return kept[::-1]


def collapse(loop: Loop) -> Loop:
    """Order the axes by the target's strides, and merge those that are one run in every operand."""
    strides = [load.strides for load in loads(loop.target, loop.value)]
    shape = loop.target.shape
    groups: list[list[int]] = []
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in sorted(axes, key=lambda axis: -loop.target.strides[axis]):
        runs = (steps[groups[-1][-1]] == steps[axis] * shape[axis] for steps in strides)
        if groups and all(runs):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if groups == [[axis] for axis in range(len(shape))]:
        return loop
    merged = [math.prod(shape[axis] for axis in group) for group in groups]
    return loop.map(lambda load: load.strided(merged, [load.strides[g[-1]] for g in groups]))


def _seen_through(load: Load, producer: Loop) -> Expr | None:
    """The producer's value at the elements that `load` reads, if strides can express that."""
    sizes, steps = producer.target.shape, producer.target.strides
    start = [load.offset // step % size for size, step in zip(sizes, steps, strict=True)]
    reach = list(start)
    moves = []
    for length, stride in zip(load.shape, load.strides, strict=True):
        axis = next((axis for axis, step in enumerate(steps) if step <= stride), None)
        if stride == 0:
            moves.append((0, 0))
        elif axis is None or stride % steps[axis]:
            return None
        else:
            moves.append((axis, stride // steps[axis]))
            reach[axis] += stride // steps[axis] * (length - 1)
    if any(far >= size for far, size in zip(reach, sizes, strict=True)):
        return None

    def move(inner: Load) -> Load:
        strides = [count and count * inner.strides[axis] for axis, count in moves]
        shift = sum(index * stride for index, stride in zip(start, inner.strides, strict=True))
        return inner.strided(load.shape, strides, shift)

    return producer.value.rewrite(move)


class _Fuser:
    def __init__(self, statements: list[Statement]) -> None:
        self.writes = count_writes(statements)
        views = ({load.place[:4] for load in statement.reads()} for statement in statements)
        self.readers = Counter(buffer for distinct in views for buffer, *_ in distinct)
        # A call reads memory, so a loop gains nothing by computing the same values again.
        calls = (statement for statement in statements if isinstance(statement, Call))
        self.readers.update(load.buffer for call in calls for load in call.reads())
        self.versions: Counter[Buffer | None] = Counter()
        self.producers: dict[Buffer | None, tuple[Loop, dict[Buffer | None, int]]] = {}

    def inline(self, load: Load) -> Expr:
        if load.args or load.buffer not in self.producers:
            return load
        producer, versions = self.producers[load.buffer]
        if any(self.versions[buffer] != version for buffer, version in versions.items()):
            return load
        parts = nodes(producer.value)
        cheap = len(parts) <= CHEAP and not any(part.op in _SLOW for part in parts)
        repeated = math.prod(load.shape) > math.prod(producer.target.shape)
        once = self.readers[load.buffer] == 1 and not repeated and len(parts) < MAX_FUSED_NODES
        return (_seen_through(load, producer) if cheap or once else None) or load

    def operand(self, load: Load) -> Load:
        """A matrix product reads memory, so it can only skip a plain copy."""
        source = self.inline(load)
        if isinstance(source, Load) and source.buffer and not source.args and 1 in source.strides:
            return source
        return load

    def fuse(self, statement: Statement) -> Statement:
        if isinstance(statement, Call):
            self.versions.update([_EFFECTS, *(load.buffer for load in statement.writes())])
            return statement
        target = statement.target
        if isinstance(statement, Product):
            addend = statement.addend and self.operand(statement.addend)
            left, right = self.operand(statement.left), self.operand(statement.right)
            statement = Product(target, left, right, addend)
        else:
            value = statement.value.rewrite(self.inline)
            if not clashes(target, value):
                statement.value = value
            statement = collapse(statement)
            plain = statement.reduction is None and not statement.accumulate
            if plain and fills_scratch(target) and self.writes[target.buffer] == 1:
                versions = {load.buffer: self.versions[load.buffer] for load in statement.reads()}
                if statement.can_fail():
                    versions[_EFFECTS] = self.versions[_EFFECTS]
                self.producers[target.buffer] = statement, versions
        self.versions[target.buffer] += 1
        required = isinstance(statement, Loop) and statement.error
        if required or (target.buffer and target.buffer.address):
            self.versions[_EFFECTS] += 1
        return statement


def fuse(statements: list[Statement]) -> list[Statement]:
    statements = prune(statements)
    return prune(list(map(_Fuser(statements).fuse, statements)))
