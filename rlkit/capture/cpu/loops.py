"""Kernels for elementwise loops and reductions, with every size and stride a constant."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from rlkit.capture.cpu.emitter import Emitter, Kernel, splat, vector
from rlkit.capture.ir.expr import Ints, Load, loads, nodes
from rlkit.capture.ir.graph import Loop

LANES = 8


def loop_kernel(loop: Loop) -> Kernel:
    if not loop.target.rank:
        loop = loop.map(lambda load: load.expand((1,)))
    code = Emitter()
    if loop.reduction:
        _reduce(code, loop, loop.reduction)
    elif not _transpose(code, loop):
        _assign(code, loop)
    return code.finish()


def _access_cost(load: Load, axis: int) -> int:
    step = load.strides[axis]
    if load.args or not 0 <= step <= 4:
        return 12
    return 1 if step <= 1 else 4


def _vector_axis(loop: Loop) -> tuple[int, int]:
    """The axis along which vectors are cheapest, in rough instructions, and their width."""
    target, operands = loop.target, [load for load in loop.reads() if load.buffer]
    work = len(nodes(loop.value))
    total = math.prod(target.shape)
    results = math.prod(n for n, step in zip(target.shape, target.strides, strict=True) if step)

    def cost(axis: int) -> float:
        share = math.ceil(target.shape[axis] / LANES) / target.shape[axis]
        reading = total * share * (work + sum(_access_cost(load, axis) for load in operands))
        if loop.reduction and not target.strides[axis]:
            return reading + 10 * results
        return reading + results * share * (1 if target.strides[axis] == 1 else 12)

    axis = min(reversed(range(target.rank)), key=cost)
    if loop.accumulate and (target.args or not target.strides[axis]):
        return axis, 1  # lanes could hit the same element
    light = work <= 8 and all(_access_cost(load, axis) == 1 for load in operands)
    if light and loop.reduction:
        # Several registers hide the latency of adding to each.
        return axis, next((w for w in (4 * LANES, 2 * LANES) if target.shape[axis] >= w), LANES)
    return axis, 2 * LANES if light and target.strides[axis] == 1 else LANES


@contextmanager
def _nest(code: Emitter, shape: Ints, axes: Ints, at: list[str]) -> Iterator[None]:
    """A loop over each of `axes`, whose indices go in `at`."""
    with ExitStack() as stack:
        for axis in axes:
            at[axis] = stack.enter_context(code.loop(shape[axis]))
        yield


def _store(code: Emitter, target: Load, value: str, at: list[str], axis: int, width: int) -> None:
    extra = "".join(f"<{width} x i64> {code.evaluate(a, at, axis, width)}" for a in target.args)
    code.write(value, code.address(target, at), target.dtype, width, target.strides[axis], extra)


def _assign(code: Emitter, loop: Loop) -> None:
    target = loop.target
    value = target + loop.value if loop.accumulate else loop.value
    axis, lanes = _vector_axis(loop)
    if target.args and not loop.accumulate:
        axis = target.rank - 1  # where an index repeats, the last write must win
    at = ["0"] * target.rank
    with _nest(code, target.shape, [a for a in range(target.rank) if a != axis], at):
        for start, width in code.chunks(target.shape[axis], lanes):
            at[axis] = start
            _store(code, target, code.evaluate(value, at, axis, width), at, axis, width)


def _identity(how: str, dtype: torch.dtype) -> str:
    if how in ("add", "mul") or dtype == torch.bool:
        return splat(how in ("mul", "min"), dtype)
    if dtype.is_floating_point:
        return splat(math.inf if how == "min" else -math.inf, dtype)
    return splat(torch.iinfo(dtype).max if how == "min" else torch.iinfo(dtype).min, dtype)


def _reduce(code: Emitter, loop: Loop, how: str) -> None:
    target, dtype = loop.target, loop.target.dtype
    shape, identity = target.shape, _identity(how, dtype)
    axis, lanes = _vector_axis(loop)
    kept = [a for a in range(target.rank) if target.strides[a] and a != axis]
    reduced = [a for a in range(target.rank) if not target.strides[a] and a != axis]
    at = ["0"] * target.rank

    def gather(total: str, width: int, full: int) -> None:
        value, kind = code.evaluate(loop.value, at, axis, width), vector(dtype, full)
        if width < full:
            padding = [min(lane, width) for lane in range(full)]
            value = code.shuffle(vector(dtype, width), value, identity, padding)
        code.set(total, kind, code.binary(how, code.get(total, kind), value, dtype, full))

    with _nest(code, shape, kept, at):
        if target.strides[axis]:
            for start, width in code.chunks(shape[axis], lanes):
                at[axis] = start
                total = code.variable(vector(dtype, width), identity)
                with _nest(code, shape, reduced, at):
                    gather(total, width, width)
                _store(code, target, code.get(total, vector(dtype, width)), at, axis, width)
            return
        lanes = min(lanes, 1 << (shape[axis] - 1).bit_length())
        total = code.variable(vector(dtype, lanes), identity)
        with _nest(code, shape, reduced, at):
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


def _transpose(code: Emitter, loop: Loop) -> bool:
    """Write a transposing copy in blocks of 8 by 8, if `loop` is one."""
    target, source = loop.target, loop.value
    if not isinstance(source, Load) or source.buffer is None or loop.accumulate:
        return False
    if len(loads(target, source)) > 2 or 1 not in source.strides or 1 not in target.strides:
        return False
    along, across = source.strides.index(1), target.strides.index(1)
    shape, dtype = target.shape, target.dtype
    if along == across or shape[along] % 8 or shape[across] % 8 or source.args or target.args:
        return False
    at = ["0"] * target.rank
    others = [axis for axis in range(target.rank) if axis not in (along, across)]
    with (
        _nest(code, shape, others, at),
        code.loop(shape[across], 8) as at[across],
        code.loop(shape[along], 8) as at[along],
    ):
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
