"""CSV logs: a header that names the columns, then one row for each step."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from rlkit.atomic import replace_file
from rlkit.errors import DatasetError
from rlkit.offline.episodes import spans
from rlkit.offline.formats import csv_header, csv_typed, names, tables
from rlkit.offline.formats.csv_header import NAMES, Header
from rlkit.offline.formats.csv_numbers import Cells, NumberReader, is_value
from rlkit.offline.log import MASKS, Log, error_at
from rlkit.spaces import Columns, leaves_with_paths, object_array

_BLOCK_CELLS = 2**15
_MOST_UNIT_ROWS = 2
_NO_VALUE = {"", "?", "n/a", "#n/a", "na", "null", "none"}
_WRITTEN = NAMES | {"mask": "action_mask", "mask_next": "next_action_mask"}
_CAN_BE_CUT = ("obs", "obs_next", "act", "rew", "episode", "step")


def write(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    starts, lengths = spans(columns["terminated"] | columns["truncated"])
    count = int(lengths.sum())
    arrays = {
        "episode": np.repeat(np.arange(len(starts)), lengths),
        "step": np.arange(count) - np.repeat(starts, lengths),
    }
    typed = {}
    for keys, values in leaves_with_paths(columns):
        # A name that began with a user's key could be a formula to a spreadsheet.
        name = ".".join((_WRITTEN.get(keys[0], "info"), *keys[1:]))
        is_named = all(re.fullmatch(r"\w+", key) for key in keys)
        is_usual = keys[0] in NAMES or (keys[0] == "info" and _is_plain_info(keys, values))
        is_usual |= keys[0] in MASKS and len(keys) == 1 and values.ndim == 2
        if values.dtype.kind in "biuf" and values.size and is_named and is_usual:
            arrays[name] = values
        elif keys[0] in NAMES:
            raise DatasetError(f'CSV cannot store {".".join(keys)!r}. Use format="rlkit".')
        else:
            typed[keys] = values
    order = ["episode", "step", *_WRITTEN.values(), "info"]
    arrays = dict(sorted(arrays.items(), key=lambda item: order.index(item[0].split(".")[0])))
    header = [
        "_".join((name, *map(str, index)))
        for name, values in arrays.items()
        for index in np.ndindex(values.shape[1:])
    ]
    header += [csv_typed.header(keys, values) for keys, values in typed.items()]
    if len(set(map(names.plain_name, header))) < len(header):
        raise DatasetError('two columns would get one name in CSV. Use format="rlkit".')

    def fill(file: BinaryIO) -> None:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(header)
        step = max(1, _BLOCK_CELLS // len(header))
        for start in range(0, count, step):
            span = slice(start, start + step)
            parts = (values[span] for values in arrays.values())
            cells = [column for part in parts for column in part.reshape(len(part), -1).T.tolist()]
            cells += [csv_typed.texts(keys, values[span]) for keys, values in typed.items()]
            writer.writerows(zip(*cells, strict=True))

    replace_file(path, fill)


def _is_plain_info(keys: tuple[str, ...], values: np.ndarray) -> bool:
    """Whether it reads back under its own name: `info.motor_1` would be part of an array."""
    return len(keys) > 1 and not re.search(r"(^|_)\d+$", keys[-1]) and values.itemsize <= 8


def read(name: str, lines: Iterator[tuple[int, str]], log: Log) -> None:
    log.open(name, lambda line, _: f"line {line}")
    log.formats.append("csv")
    number, header, lines = csv_header.find(lines, log)
    tables.open_table(header.cells, header.layout, log)
    table = _Table(header, log)
    rows = table.rows(lines, number)
    while block := list(itertools.islice(rows, max(1, _BLOCK_CELLS // len(header.cells)))):
        table.add(*zip(*block, strict=True))
    table.finish(name)


def _are_units(cells: list[str]) -> bool:
    """Whether a row under the header describes the columns, and is not a step that lacks values."""
    words = {cell.strip(" []()").lower() for cell in cells}
    has_values = any(is_value(cell) and cell.strip() != "[1]" for cell in cells)
    return not has_values and bool(words - _NO_VALUE - {"1"})


class _Block(NamedTuple):
    columns: list[Cells]
    reader: NumberReader

    def numbers(self, position: int) -> np.ndarray:
        return self.reader.numbers(self.columns[position])

    def ids(self, position: int, field: str) -> np.ndarray:
        cells = self.columns[position]
        stripped = [cell.strip() for cell in cells.texts]
        if "" in stripped:
            raise cells.error(stripped.index(""), "is empty.")
        if field == "episode":
            return object_array(stripped)
        is_count = all(map(str.isdecimal, stripped))  # also as 000, 001
        values = self.reader.numbers(cells) if is_count else self.reader.numbers_or_text(cells)
        return values.astype(np.int64) if names.are_whole(values) else values

    def other(self, position: int, key: str) -> np.ndarray | None:
        cells = self.columns[position]
        if not cells.name and not "".join(cells.texts).strip():
            return None
        return self.reader.numbers_or_text(cells._replace(name=cells.name or key))

    def typed(self, position: int) -> np.ndarray:
        return csv_typed.values(self.columns[position])


class _Table:
    def __init__(self, header: Header, log: Log) -> None:
        self.header, self.log = header, log
        self.reader = NumberReader(log.options.decimal)
        self.last_line = ""
        self.last: tuple[int, list[str]] = (0, [])

    def rows(self, lines: Iterator[tuple[int, str]], start: int) -> Iterator[tuple[int, list[str]]]:
        def texts() -> Iterator[str]:
            for _, self.last_line in lines:
                yield self.last_line

        names, number = self.header.cells, start + 1
        reader, width = csv_header.split(texts(), self.header.separator), len(names)
        units: list[list[str]] = []
        try:
            for cells in reader:
                line, number = number, start + reader.line_num + 1
                if not (cells and cells[0]) and not "".join(cells).strip():
                    continue
                if cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
                    continue  # The header again, where files were joined.
                if len(cells) != width:
                    cells = self.padded(line, cells)
                if not self.last[0] and len(units) < _MOST_UNIT_ROWS and _are_units(cells):
                    units.append(cells)
                if cells in units:
                    continue
                self.last = line, cells
                yield self.last
        except csv.Error as error:
            fault = f"its quotes are unbalanced or it is not CSV ({error})."
            raise error_at(f"line {number}", fault) from None

    def padded(self, line: int, cells: list[str]) -> list[str]:
        """A row that differs from the header only by empty cells at the end."""
        names = self.header.cells
        if not "".join(cells[len(names) :] + names[len(cells) :]).strip():
            return (cells + [""] * len(names))[: len(names)]
        if cells[0].startswith("```"):
            cause = "It is a Markdown fence: delete it."
        elif len(cells) < len(names):
            cause = f"{names[len(cells)]!r} is missing."
            cause += "" if self.last_line.endswith("\n") else " The last line seems cut off."
        elif self.header.separator == ",":
            cause = "If numbers have decimal commas, separate the cells with semicolons."
        else:
            cause = "Quote any cell that holds the separator."
        raise error_at(
            f"line {line}",
            f"it has {len(cells)} cell(s), from {cells[0]!r:.40}, but the header has {len(names)}. "
            + cause,
        )

    def add(self, lines: Sequence[int], rows: Sequence[list[str]]) -> None:
        named = zip(self.header.cells, zip(*rows, strict=True), strict=True)
        block = _Block([Cells(name, lines, texts) for name, texts in named], self.reader)
        tables.add(block, self.header.layout, np.array(lines), self.log, len(self.log.files))

    def finish(self, name: str) -> None:
        self.reader.finish(self.header.separator)
        line, cells = self.last
        arrays = [part for keys, part in self.header.layout.items() if keys[0] in _CAN_BE_CUT]
        is_unended = cells and not self.last_line.endswith("\n")
        if is_unended and any(len(cells) - 1 in positions for positions in arrays):
            self.log.note(
                f"{name}, line {line}: the file has no final line break, so "
                f"{self.header.cells[-1]!r} may be cut off. It is read as {cells[-1]!r:.80}."
            )
