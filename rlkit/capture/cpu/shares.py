"""Deals the kernels of each stage out to threads, so that data stays with the core that has it.

A stage's kernels lie side by side on a line from 0 to 1, each as long as its cost, and each thread
owns an equal stretch of the line. So two critics get a core each, and one large kernel gets all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rlkit.capture.cpu.order import Work, all_reads, extent
from rlkit.capture.ir.expr import Buffer

Share = tuple[float, float]
Data = tuple[Buffer | None, int]

SWEEPS = 3


def _data(work: Work) -> dict[Data, int]:
    """The buffers that it uses, and where in them, with the number of elements."""
    found: dict[Data, int] = {}
    for load in (*all_reads(work), *work.writes()):
        low, high = extent(load)
        found[load.buffer, low] = max(found.get((load.buffer, low), 0), high - low + 1)
    return found


class _Line:
    def __init__(self, works: Mapping[int, Work], costs: Sequence[float]) -> None:
        self.costs, self.data = costs, {number: _data(work) for number, work in works.items()}
        self.shares: dict[int, Share] = {}
        # Over the kernels that use some data: their costs times their middles, and their costs.
        self.moments: dict[Data, float] = defaultdict(float)
        self.weights: dict[Data, float] = defaultdict(float)

    def _count(self, number: int, sign: int) -> None:
        for data in self.data[number]:
            self.moments[data] += sign * self.costs[number] * (sum(self.shares[number]) - 1) / 2
            self.weights[data] += sign * self.costs[number]

    def _pull(self, number: int) -> float:
        """How far from the middle of the line its data is used."""
        pulls = (
            size * self.moments[data] / self.weights[data]
            for data, size in self.data[number].items()
            if self.weights[data] > 1
        )
        return sum(pulls) / sum(self.data[number].values())

    def arrange(self, stage: Sequence[int]) -> None:
        for number in self.shares.keys() & stage:
            self._count(number, -1)
        start, total = 0.0, sum(self.costs[number] for number in stage)
        for number in sorted(stage, key=self._pull):
            self.shares[number] = start / total, (start + self.costs[number]) / total
            start += self.costs[number]
            self._count(number, 1)


def shares_of(
    stages: Sequence[Sequence[int]], works: Sequence[Work], costs: Sequence[float]
) -> dict[int, Share]:
    """For each kernel of these stages, its stretch of the line."""
    line = _Line({number: works[number] for stage in stages for number in stage}, costs)
    for sweep in range(SWEEPS):
        for stage in stages[:: 1 if sweep % 2 == 0 else -1]:
            line.arrange(stage)
    return line.shares
