"""Which of a step's statements must wait for which."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from rlkit.capture.ir.expr import Buffer, Load, dense, loads
from rlkit.capture.ir.graph import Call, Loop, Product


class Work(Protocol):
    """A statement, or a group of them."""

    def reads(self) -> list[Load]: ...

    def writes(self) -> list[Load]: ...


def all_reads(work: Work) -> list[Load]:
    """Those of memory, with a product's panels and epilogue."""
    found = work.reads()
    if isinstance(work, Product):
        if work.panel and work.right.buffer:
            found.append(dense(work.right.buffer, [work.right.buffer.size]))
        found += loads(work.epilogue[1]) if work.epilogue else []
    return [load for load in found if load.buffer]


def extent(load: Load) -> tuple[int, int]:
    """The first and the last element that it may touch."""
    assert load.buffer is not None
    if load.args:
        return 0, load.buffer.size
    moves = [step * (size - 1) for size, step in zip(load.shape, load.strides, strict=True)]
    return load.offset + sum(min(m, 0) for m in moves), load.offset + sum(max(m, 0) for m in moves)


class _Memory:
    """The stretches of each buffer that statements have read and written so far."""

    def __init__(self) -> None:
        self._reads: dict[Buffer | None, list[tuple[int, int, int]]] = defaultdict(list)
        self._writes: dict[Buffer | None, list[tuple[int, int, int]]] = defaultdict(list)

    def add(self, number: int, work: Work) -> set[int]:
        """Note a statement, and give the earlier ones that it must follow."""
        earlier: set[int] = set()
        for load in all_reads(work):
            low, high = extent(load)
            earlier.update(n for a, b, n in self._writes[load.buffer] if a <= high and low <= b)
            self._reads[load.buffer].append((low, high, number))
        for load in work.writes():
            low, high = extent(load)
            for uses in (self._reads[load.buffer], self._writes[load.buffer]):
                earlier.update(n for a, b, n in uses if a <= high and low <= b)
                # Whatever would have to follow those inside it will follow this write.
                uses[:] = [(a, b, n) for a, b, n in uses if a < low or high < b]
            self._writes[load.buffer].append((low, high, number))
        return earlier - {number}


def _effect(work: Work) -> object:
    """Effects that outlast a step keep their order, unless they are equal."""
    lasts = any(load.buffer and load.buffer.address for load in work.writes())
    can_fail = isinstance(work, Loop) and work.can_fail()
    if (isinstance(work, Loop) and work.error) or (lasts and can_fail):
        return object()
    return "writes" if lasts else "may find a bad index" if can_fail else None


def dependencies(works: Sequence[Work]) -> list[set[int]]:
    """For each, the earlier ones that it must follow.

    In any order that respects these, a step has the same results. One that fails raises the same
    error, and has by then changed the same weights.
    """
    result: list[set[int]] = []
    memory, barrier = _Memory(), range(0)
    effect: object = None
    earlier_effects: list[int] = []
    equal_effects: list[int] = []
    for number, work in enumerate(works):
        if isinstance(work, Call):
            result.append(set(range(barrier.start, number)))
            memory, barrier = _Memory(), range(number, number + 1)
            continue
        result.append(memory.add(number, work).union(barrier))
        if own := _effect(work):
            if own != effect:
                effect, earlier_effects, equal_effects = own, equal_effects, []
            result[-1].update(earlier_effects)
            equal_effects.append(number)
    return result
