"""Rows of a table with named columns, in CSV or Parquet, as the fields of transitions."""

from collections.abc import Hashable
from typing import Protocol

import numpy as np

from rlkit.offline.formats import csv_typed, names
from rlkit.offline.formats.dtypes import as_meant
from rlkit.offline.log import Log, error_at, errors_at
from rlkit.offline.rows import put
from rlkit.spaces import Columns, leaves_with_paths
from rlkit.spaces.columns import Path

Layout = dict[Path, np.ndarray]
"""For each array of a row, the position of each of its values among the columns."""


class Block(Protocol):
    """Some rows of a table. Each method gives the column at a position, read in one way."""

    def numbers(self, position: int) -> Columns:
        """For a field that learning reads."""

    def ids(self, position: int, field: str) -> Columns:
        """For an "episode" or a "step"."""

    def other(self, position: int, key: str) -> Columns | None:
        """For a column that goes under `info`; None if it holds nothing."""

    def typed(self, position: int) -> Columns:
        """For one whose name says its type."""


def open_table(cells: list[str], layout: Layout, log: Log) -> None:
    """Have errors call each field by the names of its columns."""
    for keys, positions in layout.items():
        log.file.names[".".join(keys)] = [cells[position] for position in positions.flat]


def add(block: Block, layout: Layout, numbers: np.ndarray, log: Log, scope: Hashable) -> None:
    """Add rows, which have these line or row `numbers`. Episode ids hold within a `scope`."""
    columns: dict[str, Columns] = {}
    typed: dict[str, Columns] = {}
    place = log.file.describe(int(numbers[0]), 0)
    for keys, positions in layout.items():
        if keys[0] == csv_typed.FIELD:
            put(typed, keys[1:], block.typed(int(positions)))
            continue
        if keys[0] in ("info", names.OTHERS) and not positions.ndim:
            values = block.other(int(positions), keys[-1])
            is_info = keys[0] == names.OTHERS and names.plain_name(keys[-1]) in names.INFO
            if is_info and type(values) is dict:
                keys = ("info",)
        elif keys[0] in ("episode", "step") and not positions.ndim:
            values = block.ids(int(positions), keys[0])
        else:
            parts = [block.numbers(position) for position in positions.flat]
            if positions.ndim or keys[0] in ("rew", *names.FLAGS):  # such as tensor([1.])
                parts = list(map(_without_axes_of_one, parts))
                is_single = (type(part) is not dict and part.ndim == 1 for part in parts)
                if positions.ndim and not all(is_single):
                    raise error_at(place, f"{log.field(keys)} must be single numbers.")
            shape = (len(numbers), *positions.shape)
            values = np.stack(parts, 1).reshape(shape) if positions.ndim else parts[0]
        for path, leaf in leaves_with_paths({} if values is None else values, keys):
            put(columns, path, as_meant(log, path, leaf))
    if "terminated" not in columns and "done" not in columns:
        columns["terminated"] = np.zeros(len(numbers), bool)
    columns.setdefault("info", {})
    with errors_at(place):
        marks = names.standardize(columns, log, scope)
        for keys, values in leaves_with_paths(typed):
            put(columns, keys, values)
        log.add(columns, numbers, **marks)


def _without_axes_of_one(part: Columns) -> Columns:
    return part.reshape(-1) if type(part) is np.ndarray and part.size == len(part) else part
