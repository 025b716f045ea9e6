"""Keeps the metrics of a step that a native table calls many times."""

from typing import Any

import numpy as np

from rlkit.capture.bound import BoundStep
from rlkit.capture.series import Series
from rlkit.capture.table import Slot, Table
from rlkit.spaces import leaves

_ROOM, _ROOM_BYTES = 1024, 2**20


class MetricLog:
    """What each call of `step` returned, but for the output `left_out`."""

    def __init__(self, step: BoundStep, left_out: str | None = None) -> None:
        self.step, self._left_out = step, left_out
        self._slot = Slot()
        self._series: dict[str, Series] = {}
        self._records: list[dict[str, Any]] = []

    def add_to(self, table: Table) -> None:
        """Rows that call the step and keep its outputs."""
        self.step.add_to(table)
        table.attempt(self._slot, self._keep_in_python)

    def take(self) -> list[dict[str, Any]]:
        """A record for each call since this was last asked, as the step would have given it."""
        self._gather()
        records, self._records = self._records, []
        return records

    def _gather(self) -> None:
        taken = (series.take() for series in self._series.values())
        columns = [values.tolist() if values.ndim == 1 else list(values) for values in taken]
        names = list(self._series)
        self._records += [dict(zip(names, row)) for row in zip(*columns)]  # noqa: B905 (slow)

    def _keep_in_python(self) -> None:
        """For the first call, one with other outputs, and one that finds no room."""
        self._gather()
        record = self.step.results()
        record.pop(self._left_out, None)
        self._records.append(record)
        outputs = {name: self.step.outputs[name] for name in record}
        self._series, table = {}, None
        if outputs and all(isinstance(output, np.ndarray) for output in outputs.values()):
            size, table = sum(output.nbytes for output in leaves(outputs)), Table()
            self.step.add_output_check(table)
            for name, output in outputs.items():
                self._series[name] = Series(output, min(_ROOM, _ROOM_BYTES // (1 + size)))
                self._series[name].add_write(table)
        self._slot.use(table)
