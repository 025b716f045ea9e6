"""Joins elementwise loops with several results, such as an optimiser's, into one pass."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rlkit.capture.cpu.order import all_reads, dependencies
from rlkit.capture.ir.expr import Buffer, Load, nodes
from rlkit.capture.ir.graph import Loop, Statement

# Smaller loops stay in the first-level cache, and apart they are more often a kernel that is known.
MIN_ELEMENTS = 1024
MAX_NODES = 120


@dataclass
class Group:
    """Loops of one shape, in order. Nothing else reads the buffers in `private`."""

    loops: list[Loop]
    private: set[Buffer | None]

    def reads(self) -> list[Load]:
        return [load for loop in self.loops for load in loop.reads()]

    def writes(self) -> list[Load]:
        return [loop.target for loop in self.loops]


def _is_plain(loop: Loop) -> bool:
    """Whether it goes straight through enough memory."""
    target = loop.target
    if loop.reduction or loop.accumulate or math.prod(target.shape) < MIN_ELEMENTS:
        return False
    straight = all(load.strides[-1] in (0, 1) and not load.args for load in (target, *loop.reads()))
    return straight and all(target.strides) and target.shape[-1] >= 16 and not loop.can_fail()


def _fit(loops: list[Loop]) -> bool:
    """Whether each element depends on the same element alone of what the loops write."""
    written = {loop.target.buffer: loop.target.place for loop in loops}
    used = (load for loop in loops for load in (loop.target, *loop.reads()))
    return (
        len({loop.target.shape for loop in loops}) == 1
        and all(written.get(load.buffer, load.place) == load.place for load in used)
        and len(nodes(*(loop.value for loop in loops))) <= MAX_NODES
    )


def grouped(statements: Sequence[Statement]) -> list[Statement | Group]:
    """Move each loop down to the first that must follow it, if the two can be one."""
    plain = {n: s for n, s in enumerate(statements) if isinstance(s, Loop) and _is_plain(s)}
    if not plain:
        return list(statements)
    members = {number: [number] for number in range(len(statements))}  # by the last of them
    last = list(range(len(statements)))
    movable = set(plain)
    for number, earlier in enumerate(dependencies(statements)):
        for other in sorted({last[each] for each in earlier} & movable):
            movable.remove(other)
            joined = sorted(members[other] + members[number])
            if number in plain and _fit([plain[each] for each in joined]):
                members[number] = joined
                for each in members.pop(other):
                    last[each] = number
    users = Counter(
        buffer
        for numbers in members.values()
        for buffer in {load.buffer for n in numbers for load in all_reads(statements[n])}
    )

    def group(loops: list[Loop]) -> Group:
        read = {load.buffer for loop in loops for load in loop.reads()}
        own = (loop.target.buffer for loop in loops if loop.target.buffer in read)
        return Group(loops, {b for b in own if b and b.address is None and users[b] == 1})

    return [
        group([plain[n] for n in numbers]) if len(numbers) > 1 else statements[number]
        for number, numbers in members.items()
    ]
