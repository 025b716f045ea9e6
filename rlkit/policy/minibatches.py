"""Passes over a rollout, and the table that runs a step on all their minibatches in one call."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlkit.capture import CapturedStep
from rlkit.capture.arrays import Arrays, as_input, layout_of
from rlkit.capture.series import Series
from rlkit.capture.table import Table
from rlkit.data.buffers.native_table import NativeTable
from rlkit.policy.metric_log import MetricLog
from rlkit.spaces import leaves, take, tree_map, unstack

Until = Callable[[dict[str, float]], bool]
# Rows of small minibatches that Python gathers in one call.
_GATHERED = 1024
_MAX_LOOPS = 16


class Epoch(NamedTuple):
    """One pass over `data`."""

    data: Arrays
    rows: np.ndarray
    """`[minibatch, row]`, or for sequences `[minibatch, time, sequence]`."""

    def views(self) -> Iterator[Arrays]:
        if self.rows.ndim > 2:
            yield from (_shaped(take(self.data, rows.ravel()), rows.shape) for rows in self.rows)
            return
        together = max(1, _GATHERED // self.rows.shape[1])
        for first in range(0, len(self.rows), together):
            yield from unstack(take(self.data, self.rows[first : first + together]))


def _shaped(view: Arrays, shape: tuple[int, ...]) -> Arrays:
    """Of a minibatch of sequences, `restart` alone keeps time as an axis."""
    return {**view, "restart": view["restart"].reshape(shape)} if len(shape) > 1 else view


class Minibatches(Iterator[Arrays]):
    """The views of some epochs over the same data. Each epoch is shuffled as it is reached."""

    def __init__(self, epochs: Iterator[Epoch]) -> None:
        self.epochs, self.has_begun = epochs, False
        self._views = (view for epoch in epochs for view in epoch.views())

    def __next__(self) -> Arrays:
        self.has_begun = True
        return next(self._views)


class EpochLoops:
    """Runs steps on `Minibatches`, with a table for each step and layout."""

    def __init__(self) -> None:
        self._loops: dict[object, _EpochLoop] = {}

    def fit(
        self, step: CapturedStep, batches: Minibatches, until: Until | None
    ) -> list[dict[str, Any]]:
        """The metrics of each call of `step`, up to the first for which `until` holds."""
        epochs, records = batches.epochs, []
        if until is None and (every := list(epochs)):  # else later ones may never be shuffled
            epochs = iter([Epoch(every[0].data, np.concatenate([each.rows for each in every]))])
        for data, rows in epochs:
            data = tree_map(lambda column: np.ascontiguousarray(as_input(column)), data)
            key = step, rows.shape[1:], layout_of(take(data, slice(0))), until is None
            if key not in self._loops:
                if len(self._loops) >= _MAX_LOOPS:
                    self._loops.clear()
                self._loops[key] = _EpochLoop(step, data, rows.shape[1:], until is not None)
            made, has_stopped = self._loops[key].run(data, rows, until)
            records += made
            if has_stopped:
                break
        return records


class _EpochLoop:
    def __init__(
        self, step: CapturedStep, data: Arrays, shape: tuple[int, ...], may_stop: bool
    ) -> None:
        rows = np.zeros(shape, np.int64)
        view, everywhere = take(data, rows.ravel()), np.ones(rows.size, bool)
        self._rows, self._left = Series(rows), np.zeros((), np.int64)
        self._log = MetricLog(step.bind(_shaped(view, shape)))
        self._sources = np.zeros(len([*leaves(view)]), np.int64)
        self._until: Until | None = None
        gathering, minibatch, table = NativeTable(), Table(), Table()
        for number, target in enumerate(leaves(view)):
            gathering.take(everywhere, target, rows, self._sources[number:])
        self._rows.add_read(minibatch)
        gathering.add_to(minibatch, rows.size)
        self._log.add_to(minibatch)
        if may_stop:
            minibatch.check(self._is_over, False)
        table.repeat(self._left, minibatch)
        self._run = table.runner()

    def _is_over(self) -> bool:
        return self._until is not None and bool(self._until(self._log.step.results()))

    def run(
        self, data: Arrays, rows: np.ndarray, until: Until | None
    ) -> tuple[list[dict[str, Any]], bool]:
        """The metrics of each call, and whether `until` has ended them."""
        if min(map(len, leaves(data))) <= rows.max():
            lengths = tree_map(len, data)
            raise IndexError(f"A rollout's columns need a row for each step, but have {lengths}.")
        self._sources[:] = [column.ctypes.data for column in leaves(data)]
        self._rows.load(rows)
        self._left[()], self._until = len(rows), until
        try:
            has_stopped = bool(self._run())
        finally:
            records, self._until = self._log.take(), None
        return records, has_stopped
