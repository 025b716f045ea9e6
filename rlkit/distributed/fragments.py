"""What comes back from a worker, and how its rows get from its buffer into the learner's."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlkit.data import CollectStats, ReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.kernels import LENGTH, START
from rlkit.data.checks import check_buffer_ids
from rlkit.distributed.shipping import TrainerCall
from rlkit.spaces import Columns, take
from rlkit.utils import RunningMeanStd


class Rows(NamedTuple):
    """Transitions in order of time: the first of each ring, then the second of each, and so on."""

    columns: dict[str, Columns]
    rings: np.ndarray
    """Of each row, counted within its worker."""
    starts: list[int]
    """Where each step in time begins, and then the number of rows."""
    cut: np.ndarray
    """Rings whose episode was broken off between the last fragment and this one."""
    priority: np.ndarray | None = None


@dataclass
class Fragment:
    """What one worker sampled with one set of weights."""

    id: int
    """Unique in the run."""
    follows: int | None
    """The id of the fragment whose episodes this one goes on with."""
    worker_index: int
    gradient_steps: int
    """Those of the weights that it was sampled with."""
    stats: CollectStats
    statistics: list[RunningMeanStd]
    """For each normaliser, those of this fragment's observations alone."""
    rows: Rows | None = None
    payload: Any = None
    """What comes in place of `rows`, such as a gradient or the rows of many policies."""
    notes: list[TrainerCall] = field(default_factory=list)
    """The calls that callbacks made to the trainer."""


class FragmentBuffer(VectorReplayBuffer):
    """Holds one fragment, and remembers cuts of episodes whose rows have already left."""

    def __init__(self, rings: int, stack_num: int = 1) -> None:
        super().__init__(rings, rings, stack_num)
        self._was_cut = np.zeros(rings, bool)

    def make_room(self, size: int) -> None:
        """Between fragments. It grows in place, as a collector cuts all episodes in a new one."""
        if size > self.maxsize:
            super().__init__(size, self.buffer_num, self.stack_num)

    def cut(self, buffer_ids: ArrayLike | None = None) -> None:
        ids = check_buffer_ids(buffer_ids, self.buffer_num)
        self._was_cut[ids[self._store.rings[ids, LENGTH] == 0]] = True
        super().cut(ids)

    def in_time_order(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The slots of `Rows`, their rings, and `Rows.starts`."""
        cursors = self._store.rings
        filled = np.arange(cursors[:, LENGTH].max())[:, None] < cursors[:, LENGTH]
        steps, rings = filled.nonzero()
        return cursors[rings, START] + steps, rings, [0, *filled.sum(1).cumsum().tolist()]

    def export(self) -> Rows:
        slots, rings, starts = self.in_time_order()
        columns = take(self._store.table.columns, slots)
        columns.pop("done", None)
        cut = np.flatnonzero(self._was_cut)
        self._was_cut[:] = False
        return Rows(columns, rings, starts, cut)


def store(rows: Rows, buffer: ReplayBuffer, first_ring: int) -> None:
    """Write the rows as if a collector of the learner's own had made them."""
    if len(rows.cut):
        buffer.cut(rows.cut + first_ring)
    rings, columns = rows.rings + first_ring, rows.columns
    parts = map(slice, rows.starts, rows.starts[1:])
    slots = [buffer.write(take(columns, part), rings[part]) for part in parts]
    if rows.priority is not None and slots:
        buffer.update_weight(np.concatenate(slots), rows.priority)
