"""Orders a large step in stages, inside each of which threads may work in any order.

Sizes alone decide all of this, and the number of threads plays no part.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from rlkit.capture.cpu.groups import Group
from rlkit.capture.cpu.loops import loop_cycles
from rlkit.capture.cpu.order import dependencies
from rlkit.capture.cpu.products import product_cycles
from rlkit.capture.ir.expr import Load
from rlkit.capture.ir.graph import Call, Loop, Product, Statement, scratch

THREAD_CYCLES = 135_000
"""What each thread is taken to add to a step, by being woken and waited for."""
TASK_CYCLES = 40_000
"""About as much as a thread takes at a time."""
SHARED_CYCLES = 8_000
"""Of the least kernel that is worth sending to another core."""
MAX_TASKS = 128
"""For one kernel."""
SUM_BLOCK = 4096


class Stage(NamedTuple):
    """The numbers of some statements. Unless it is `shared`, there is one, for the caller."""

    numbers: list[int]
    shared: bool


def cycles(work: Statement | Group) -> float:
    """Roughly what its kernel takes."""
    if isinstance(work, Group):
        return 0.6 * sum(map(loop_cycles, work.loops))
    if isinstance(work, Product):
        return product_cycles(work)
    return 0 if isinstance(work, Call) else loop_cycles(work)


def in_blocks(statements: Sequence[Statement]) -> list[Statement]:
    """Reduce each long vector in blocks, which threads can share, and then the blocks' results."""
    result: list[Statement] = []
    for each in statements:
        if isinstance(each, Loop) and each.reduction and each.target.strides == (0,):
            result += _in_blocks(each) if each.target.shape[0] >= 8 * SUM_BLOCK else [each]
        else:
            result.append(each)
    return result


def _in_blocks(loop: Loop) -> list[Loop]:
    count, rest = divmod(loop.target.shape[0], SUM_BLOCK)
    totals, shape = scratch([count + bool(rest)], loop.target.dtype), (count, SUM_BLOCK)

    def blocks(load: Load) -> Load:
        return load.strided(shape, (load.strides[0] * SUM_BLOCK, load.strides[0]))

    loops = [Loop(totals.strided(shape, (1, 0)), loop.value.rewrite(blocks), loop.reduction)]
    if rest:
        value = loop.value.rewrite(lambda load: load.narrow(0, count * SUM_BLOCK, rest))
        loops.append(Loop(totals.strided([rest], [0], count), value, loop.reduction))
    return [*loops, Loop(loop.target.strided(totals.shape, [0]), totals, loop.reduction)]


def useful_threads(costs: Sequence[float]) -> int:
    """How many a step can keep busy, if its kernels take so many cycles.

    The square root makes the least of `work / threads + threads * THREAD_CYCLES`.
    """
    work = sum(cost for cost in costs if cost >= SHARED_CYCLES)
    return max(1, int(math.sqrt(work / THREAD_CYCLES)))


def _size(work: Statement | Group, cost: float, largest: float) -> int:
    """0 for a kernel that the caller runs alone, 2 for the step's largest, and 1 for the rest."""
    # A stage has one error for all of its kernels, so a loop that has its own stays out.
    if cost < SHARED_CYCLES or (isinstance(work, Loop) and work.error):
        return 0
    return 2 if cost > largest / 2 else 1


def in_stages(works: Sequence[Statement | Group], costs: Sequence[float]) -> list[Stage]:
    """Smaller kernels go first, so that as many large ones as can be are ready together."""
    if useful_threads(costs) == 1:
        return [Stage([number], False) for number in range(len(works))]
    earlier = dependencies(works)
    later: list[list[int]] = [[] for _ in works]
    for number, others in enumerate(earlier):
        for other in others:
            later[other].append(number)
    largest = max(costs)
    sizes = [_size(work, cost, largest) for work, cost in zip(works, costs, strict=True)]
    ready = sorted((sizes[number], number) for number, others in enumerate(earlier) if not others)
    stages = []
    while ready:
        size, first = heapq.heappop(ready)
        numbers = [first]
        while size and ready and ready[0][0] == size:
            numbers.append(heapq.heappop(ready)[1])
        stages.append(Stage(numbers, size > 0))
        for number in numbers:
            for other in later[number]:
                earlier[other].remove(number)
                if not earlier[other]:
                    heapq.heappush(ready, (sizes[other], other))
    return stages


def task_bounds(parts: int, cost: float) -> list[int]:
    """Where to cut a kernel's parts: into a power of two of tasks, so that shares come out even."""
    count = min(parts, MAX_TASKS, 2 ** max(1, round(math.log2(cost / TASK_CYCLES))))
    return [round(parts * number / count) for number in range(count + 1)]
