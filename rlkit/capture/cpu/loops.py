"""Kernels for elementwise loops and reductions, with every size and stride a constant."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from rlkit.capture.cpu.emitter import Emitter, Span, is_scattered, splat, vector
from rlkit.capture.cpu.groups import Group
from rlkit.capture.ir.expr import Ints, Load, loads, neutral, nodes
from rlkit.capture.ir.graph import Loop

# An axis of this many parts is long enough to share out, and the outermost such is the best.
ENOUGH_PARTS = 16


def write_loop(code: Emitter, loop: Loop, shared: bool) -> None:
    """With `shared`, in parts that threads can take, if it has any."""
    if not loop.target.rank:
        loop = loop.map(lambda load: load.expand((1,)))
    if loop.reduction:
        _reduce(code, loop, loop.reduction, shared)
    elif not _transpose(code, loop, shared):
        _assign(code, loop, shared)


def write_group(code: Emitter, group: Group, shared: bool) -> None:
    """Each loop in turn on one vector, which hands its value to the later ones in a register."""
    target = group.loops[0].target
    axis, lanes, at = target.rank - 1, _lanes(code), ["0"] * target.rank
    spans = _share(code, target, {axis: lanes}) if shared else {}
    with _nest(code, target.shape, range(axis), at, spans):
        for start, width in code.chunks(target.shape[axis], lanes, spans.get(axis)):
            at[axis] = start
            values: list[tuple[Load, str]] = []
            for loop in group.loops:
                values.append((loop.target, code.evaluate(loop.value, at, axis, width, *values)))
                if loop.target.buffer not in group.private:
                    _store(code, loop.target, values[-1][1], at, axis, width)


def loop_cycles(loop: Loop) -> float:
    """A rough count, for a processor with vectors of 8."""
    parts, shape = nodes(loop.value), loop.target.shape
    calls, slow = (sum(part.op in ops for part in parts) for ops in (["call"], ["div", "sqrt"]))
    each = 1 + len(parts) / 6 + len(loop.reads()) + 3 * slow + 200 * calls
    return math.prod(shape) * each / (2 if loop.accumulate else 8)


def _lanes(code: Emitter) -> int:
    """Narrow vectors go in pairs, so that one's work hides the other's latency."""
    return max(code.processor.lanes(torch.float32), 8)


def _share(code: Emitter, target: Load, widths: dict[int, int]) -> dict[int, Span | None]:
    """Choose the axis of the kernel's parts. `widths` has those that go several at a time.

    It is one along which the target moves, so no sum is ever split between threads.
    """
    axes = [axis for axis in range(target.rank) if target.strides[axis]]
    if not axes:
        return {}
    axis = max(axes, key=lambda a: min(target.shape[a] / widths.get(a, 1), ENOUGH_PARTS))
    return {axis: code.share(target.shape[axis], widths.get(axis, 1))}


def _access_cost(load: Load, axis: int) -> int:
    step = load.strides[axis]
    if is_scattered(load, axis) or not 0 <= step <= 4:
        return 12
    return 1 if step <= 1 else 4


def _vector_axis(loop: Loop, lanes: int) -> tuple[int, int]:
    """The axis along which vectors are cheapest, in rough instructions, and their width."""
    target, operands = loop.target, [load for load in loop.reads() if load.buffer]
    work = len(nodes(loop.value))
    total = math.prod(target.shape)
    results = math.prod(n for n, step in zip(target.shape, target.strides, strict=True) if step)

    def collides(axis: int) -> bool:
        """Whether lanes could hit the same element."""
        return loop.accumulate and (is_scattered(target, axis) or not target.strides[axis])

    def cost(axis: int) -> float:
        share = 1 if collides(axis) else math.ceil(target.shape[axis] / lanes) / target.shape[axis]
        reading = total * share * (work + sum(_access_cost(load, axis) for load in operands))
        if loop.reduction and not target.strides[axis]:
            return reading + 10 * results
        return reading + results * share * (1 if target.strides[axis] == 1 else 12)

    axis = min(reversed(range(target.rank)), key=cost)
    if collides(axis):
        return axis, 1
    light = work <= 8 and all(_access_cost(load, axis) == 1 for load in operands)
    if light and loop.reduction:
        # Several registers hide the latency of adding to each.
        return axis, next((w for w in (4 * lanes, 2 * lanes) if target.shape[axis] >= w), lanes)
    return axis, 2 * lanes if light and target.strides[axis] == 1 else lanes


@contextmanager
def _nest(
    code: Emitter, shape: Ints, axes: Ints, at: list[str], spans: dict[int, Span | None]
) -> Iterator[None]:
    """A loop over each of `axes`, whose indices go in `at`."""
    with ExitStack() as stack:
        for axis in axes:
            first, stop = spans.get(axis) or ("0", shape[axis])
            at[axis] = stack.enter_context(code.loop(stop, 1, first))
        yield


def _store(code: Emitter, target: Load, value: str, at: list[str], axis: int, width: int) -> None:
    pointer, extra = code.locate(target, at, axis, width)
    code.write(value, pointer, target.dtype, width, target.strides[axis], extra)


def _is_disjoint(target: Load) -> bool:
    """Whether each index surely has an element of its own, unlike in a scatter or in windows."""
    reach = 0
    for step, size in sorted(zip(map(abs, target.strides), target.shape, strict=True)):
        if size > 1 and step <= reach:
            return False
        reach += step * (size - 1)
    return not target.args


def _assign(code: Emitter, loop: Loop, shared: bool) -> None:
    target, value = loop.target, loop.stored()
    axis, lanes = _vector_axis(loop, _lanes(code))
    if target.args and not loop.accumulate:
        axis = target.rank - 1  # where an index repeats, the last write must win
    at = ["0"] * target.rank
    spans = _share(code, target, {axis: lanes}) if shared and _is_disjoint(target) else {}
    with _nest(code, target.shape, [a for a in range(target.rank) if a != axis], at, spans):
        for start, width in code.chunks(target.shape[axis], lanes, spans.get(axis)):
            at[axis] = start
            _store(code, target, code.evaluate(value, at, axis, width), at, axis, width)


def _reduce(code: Emitter, loop: Loop, how: str, shared: bool) -> None:
    target, dtype = loop.target, loop.target.dtype
    shape, identity = target.shape, splat(neutral(how, dtype), dtype)
    axis, lanes = _vector_axis(loop, _lanes(code))
    kept = [a for a in range(target.rank) if target.strides[a] and a != axis]
    reduced = [a for a in range(target.rank) if not target.strides[a] and a != axis]
    at = ["0"] * target.rank

    def gather(total: str, width: int, full: int) -> None:
        value, kind = code.evaluate(loop.value, at, axis, width), vector(dtype, full)
        if width < full:
            padding = [min(lane, width) for lane in range(full)]
            value = code.shuffle(vector(dtype, width), value, identity, padding)
        code.set(total, kind, code.binary(how, code.get(total, kind), value, dtype, full))

    spans = _share(code, target, {axis: lanes}) if shared else {}
    with _nest(code, shape, kept, at, spans):
        if target.strides[axis]:
            for start, width in code.chunks(shape[axis], lanes, spans.get(axis)):
                at[axis] = start
                total = code.variable(vector(dtype, width), identity)
                with _nest(code, shape, reduced, at, spans):
                    gather(total, width, width)
                _store(code, target, code.get(total, vector(dtype, width)), at, axis, width)
            return
        lanes = min(lanes, 1 << (shape[axis] - 1).bit_length())
        total = code.variable(vector(dtype, lanes), identity)
        with _nest(code, shape, reduced, at, spans):
            for start, width in code.chunks(shape[axis], lanes):
                at[axis] = start
                gather(total, width, lanes)
        value = code.get(total, vector(dtype, lanes))
        while lanes > 1:
            kind, lanes = vector(dtype, lanes), lanes // 2
            low = code.shuffle(kind, value, "poison", range(lanes))
            high = code.shuffle(kind, value, "poison", range(lanes, 2 * lanes))
            value = code.binary(how, low, high, dtype, lanes)
        _store(code, target, value, at, axis, 1)


# Three rounds of these shuffles transpose 8 vectors of 8: the distance between the two vectors of
# a pair, and the lanes that each of them takes from both.
_TRANSPOSE_ROUNDS = [
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
]
_TRANSPOSED_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)


def _transpose(code: Emitter, loop: Loop, shared: bool) -> bool:
    """Write a transposing copy in blocks of 8 by 8, if `loop` is one.

    Where 8 does not divide an axis, its last block overlaps the one before.
    """
    target, source = loop.target, loop.value
    if not isinstance(source, Load) or source.buffer is None or loop.accumulate:
        return False
    if len(loads(target, source)) > 2 or 1 not in source.strides or 1 not in target.strides:
        return False
    along, across = source.strides.index(1), target.strides.index(1)
    shape, dtype = target.shape, target.dtype
    if along == across or min(shape[along], shape[across]) < 8 or source.args or target.args:
        return False
    at = ["0"] * target.rank
    others = [axis for axis in range(target.rank) if axis not in (along, across)]
    counts = [-(-size // 8) if a in (along, across) else size for a, size in enumerate(shape)]
    # Writes go straight through memory, unless its rows are as short as a panel's.
    inner = [across, along] if counts[across] <= 4 else [along, across]
    # Overlapping blocks must be one thread's.
    steps = [0 if a not in others and size % 8 else 1 for a, size in enumerate(shape)]
    spans = _share(code, Load(None, counts, steps), {}) if shared else {}
    with _nest(code, counts, [*others, *inner], at, spans):
        for axis in (across, along):
            at[axis] = code.position([at[axis]], [8])
            at[axis] = code.least(at[axis], shape[axis] - 8) if shape[axis] % 8 else at[axis]
        start, apart = code.address(source, at), source.strides[across]
        rows = [code.read(code.step(start, dtype, row * apart), dtype, 8, 1) for row in range(8)]
        for distance, first, second in _TRANSPOSE_ROUNDS:
            for row in (row for row in range(8) if not row & distance):
                pair = vector(dtype, 8), rows[row], rows[row + distance]
                rows[row] = code.shuffle(*pair, first)
                rows[row + distance] = code.shuffle(*pair, second)
        start = code.address(target, at)
        for row, value in zip(_TRANSPOSED_ORDER, rows, strict=True):
            code.write(value, code.step(start, dtype, row * target.strides[along]), dtype, 8, 1)
    return True
