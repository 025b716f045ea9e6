"""Parquet tables with one row for each step, whose columns are named as those of CSV are."""

import itertools
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.formats import arrow, csv_header, names, pickled, rllib_episodes, tables
from rlkit.offline.log import Log, error_at, errors_at
from rlkit.spaces import Columns, leaves, tree_map

# As Spark, Dask, pyarrow and Ray name the files of one table.
_PART = re.compile(r"part[-._]?\d.*|.*_\d{6}_\d{6}(-\d+)?\.parquet")
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def read(path: Path, log: Log) -> None:
    file = arrow.ParquetFile(path, log)
    if file.schema.names == [rllib_episodes.COLUMN]:
        return rllib_episodes.read(str(path), file, log)
    log.open(str(path), lambda row, _: f"row {row}")
    log.formats.append("parquet")
    folders = itertools.takewhile(lambda folder: "=" in folder.name, path.parents)
    partitions = _partitions(folders, file.schema.names)
    start = 0
    for batch in file.batches():
        block = _Block(batch, file.stored, partitions, start, log)
        if not start:
            layout = csv_header.lay_out(block.names, log)
            tables.open_table(block.names, layout, log)
            keys = set(map(names.plain_name, block.names))
            if {"eps_id", "new_obs"} <= keys:
                names.note_rllib(keys, log)
            scope: Hashable = len(log.files)
            if "eps_id" in keys:  # RLlib's ids are random, and its episodes go on in other files.
                scope = ("RLlib", None)
            elif _PART.fullmatch(path.name):
                scope = path.parent
        tables.add(block, layout, np.arange(start, start + len(batch)), log, scope)
        start += len(batch)


def _partitions(folders: Iterable[Path], columns: list[str]) -> dict[str, str]:
    """The `key=value` of each folder. Sweeps name folders so too: the table's own columns win."""

    def meaning(name: str) -> str:
        return csv_header.field_of(name) or names.plain_name(name)

    taken = set(map(meaning, columns))
    pairs = (unquote(folder.name).split("=", 1) for folder in folders)
    return {key: text for key, text in pairs if meaning(key) not in taken}


class _Block:
    """One batch, with a column for each `key=value` among the folders above its file."""

    def __init__(
        self, batch: Any, stored: dict[str, Any], partitions: dict[str, str], start: int, log: Log
    ) -> None:
        self.stored, self.start, self.log = stored, start, log
        self.names: list[str] = []
        self.arrays: list[Any] = []
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            self._append(name, array)
        for name, text in partitions.items():
            value = int(text) if _WHOLE.fullmatch(text) else text
            self._append(name, arrow.pyarrow().repeat(value, len(batch)))

    def _append(self, name: str, array: Any) -> None:
        """A struct is one column, unless `columns=` names one of its fields."""
        chosen = (self.log.options.columns or {}).values()
        wanted = (str(each) for choice in chosen for each in csv_header.listed(choice))
        is_struct = arrow.pyarrow().types.is_struct(array.type)
        if is_struct and any(each.startswith(f"{name}.") for each in wanted):
            for field, part in zip(array.type, array.flatten(), strict=True):
                self._append(f"{name}.{field.name}", part)
        else:
            self.names.append(name.strip(names.PADDING))
            self.arrays.append(array)

    def numbers(self, position: int) -> Columns:
        name = self.names[position]
        try:
            values = arrow.to_columns(self.arrays[position], self.stored.get(name))
        except arrow.RowError as error:
            raise error_at(f"row {self.start + error.row}", error.of(name)) from None
        return tree_map(lambda leaf: self._unpacked(leaf, name), values)

    def ids(self, position: int, field: str) -> Columns:
        values = self.numbers(position)
        if type(values) is dict:
            return values
        is_quoted = field == "step" and values.dtype.hasobject
        is_quoted = is_quoted and all(_WHOLE.fullmatch(str(each)) for each in values.flat)
        return values.astype(np.int64) if is_quoted or names.are_whole(values) else values

    def other(self, position: int, key: str) -> Columns | None:
        array, name = self.arrays[position], self.names[position]
        if arrow.pyarrow().types.is_null(array.type):  # as RLlib's `agent_id` is for one agent
            return None
        if names.plain_name(name) in (*names.MASK_OF, *names.ACTORS):
            return self.numbers(position)
        return arrow.to_any_columns(array, self.stored.get(name))

    def typed(self, position: int) -> Columns:
        return arrow.to_any_columns(self.arrays[position])

    def _unpacked(self, values: np.ndarray, name: str) -> np.ndarray:
        """RLlib compresses the array of each row by itself."""
        if not values.dtype.hasobject or values.ndim > 1 or not pickled.is_packed(values[0]):
            return values
        rows: list[np.ndarray] = []
        size = 0
        for number, text in enumerate(values):
            with errors_at(f"row {self.start + number}"):
                try:
                    row = pickled.unpack(str(text), self.log.reserve)
                except DatasetError as error:
                    raise DatasetError(f"{name!r} {error}") from None
                self.log.reserve(size := size + sum(leaf.nbytes for leaf in leaves(row)))
                if type(row) is dict or (rows and row.shape != rows[0].shape):
                    raise DatasetError(f"{name!r} is not an array of the shape of other rows.")
            rows.append(row)
        return np.stack(rows)
