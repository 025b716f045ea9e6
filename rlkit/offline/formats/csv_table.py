"""CSV logs: a header that names the columns, then one row for each step."""

import contextlib
import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlkit.checkpoint.atomic import replace_file
from rlkit.data.leaves import object_array
from rlkit.errors import DatasetError
from rlkit.offline.checks import as_meant
from rlkit.offline.episodes import spans
from rlkit.offline.formats import csv_header, names
from rlkit.offline.formats.csv_header import NAMES, Header
from rlkit.offline.log import Log, placed
from rlkit.offline.rows import leaves, put
from rlkit.spaces import Columns

_BLOCK_CELLS = 2**15
_CAN_BE_CUT = ("obs", "obs_next", "act", "rew", "episode", "step")
_TRUE = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar")
_FALSE = ("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar")
_WORDS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def write(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    starts, lengths = spans(columns["terminated"] | columns["truncated"])
    count = int(lengths.sum())
    arrays = {
        "episode": np.repeat(np.arange(len(starts)), lengths),
        "step": np.arange(count) - np.repeat(starts, lengths),
    }
    left_out = []
    for keys, values in (leaf for key in columns for leaf in leaves(columns[key], (key,))):
        # A name that began with a user's key could be a formula to a spreadsheet.
        name = ".".join((NAMES.get(keys[0], "info"), *keys[1:]))
        is_named = all(re.fullmatch(r"\w+", key) for key in keys)
        is_usual = keys[0] in NAMES or (keys[0] == "info" and len(keys) > 1)
        if values.dtype.kind in "biuf" and values.size and is_named and is_usual:
            arrays[name] = values
        elif keys[0] in NAMES:
            raise DatasetError(f'CSV cannot store {".".join(keys)!r}. Use format="rlkit".')
        else:
            left_out.append(".".join(keys))
    order = ["episode", "step", *NAMES.values(), "info"]
    arrays = dict(sorted(arrays.items(), key=lambda item: order.index(item[0].split(".")[0])))
    header = [
        "_".join((name, *map(str, index)))
        for name, values in arrays.items()
        for index in np.ndindex(values.shape[1:])
    ]
    if len(set(map(names.plain_name, header))) < len(header):
        raise DatasetError('two columns would get one name in CSV. Use format="rlkit".')

    def fill(file: BinaryIO) -> None:
        file.write(",".join(header).encode() + b"\n")
        step = max(1, _BLOCK_CELLS // len(header))
        for start in range(0, count, step):
            parts = (values[start : start + step] for values in arrays.values())
            cells = [column for part in parts for column in part.reshape(len(part), -1).T.tolist()]
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(zip(*cells, strict=True))
            file.write(text.getvalue().encode())

    replace_file(path, fill)
    if left_out:
        warnings.warn(f"CSV has no place for {left_out}, so {path} lacks them.", stacklevel=3)


def read(name: str, lines: Iterator[tuple[int, str]], log: Log) -> None:
    log.open(name, lambda line, _: f"line {line}")
    log.formats.append("csv")
    number, header = csv_header.find(lines, log)
    for keys, positions in header.layout.items():
        log.names[".".join(keys)] = [header.cells[position] for position in positions.flat]
    table = _Table(header, log)
    rows = table.rows(lines, number)
    while block := list(itertools.islice(rows, max(1, _BLOCK_CELLS // len(header.cells)))):
        table.add(*zip(*block, strict=True))
    table.finish(name)


class _Table:
    def __init__(self, header: Header, log: Log) -> None:
        self.header, self.log = header, log
        self.decimal = log.options.decimal
        self.seen: dict[str, tuple[int, int, str]] = {}
        """The first line, column and cell with each decimal mark."""
        self.is_sure = self.decimal is not None
        self.last_line = ""
        self.last: tuple[int, list[str]] = (0, [])

    def rows(self, lines: Iterator[tuple[int, str]], start: int) -> Iterator[tuple[int, list[str]]]:
        def texts() -> Iterator[str]:
            for _, self.last_line in lines:
                yield self.last_line

        names, number = self.header.cells, start + 1
        reader, width = csv_header.split(texts(), self.header.separator), len(names)
        try:
            for cells in reader:
                line, number = number, start + reader.line_num + 1
                if not (cells and cells[0]) and not "".join(cells).strip():
                    continue
                if cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
                    continue  # The header again, where files were joined.
                if len(cells) != width:
                    cells = self.fitted(line, cells)
                self.last = line, cells
                yield self.last
        except csv.Error as error:
            raise placed(
                f"line {number}", f"its quotes are unbalanced or it is not CSV ({error})."
            ) from None

    def fitted(self, line: int, cells: list[str]) -> list[str]:
        """A row that differs from the header only by empty cells at the end."""
        names = self.header.cells
        if not "".join(cells[len(names) :] + names[len(cells) :]).strip():
            return (cells + [""] * len(names))[: len(names)]
        if len(cells) < len(names):
            cause = f"{names[len(cells)]!r} is missing."
            cause += "" if self.last_line.endswith("\n") else " The last line seems cut off."
        elif self.header.separator == ",":
            cause = "If numbers have decimal commas, separate the cells with semicolons."
        else:
            cause = "Quote any cell that holds the separator."
        raise placed(
            f"line {line}",
            f"it has {len(cells)} cell(s), from {cells[0]!r:.40}, but the header has {len(names)}. "
            + cause,
        )

    def add(self, lines: Sequence[int], rows: Sequence[list[str]]) -> None:
        log, cells = self.log, list(zip(*rows, strict=True))
        columns: dict[str, Columns] = {}
        for keys, positions in self.header.layout.items():
            if keys[0] in ("info", names.OTHERS) and not positions.ndim:
                values = self.anything(lines, int(positions), cells[positions])
                if values is None:
                    continue
            elif keys[0] in ("episode", "step") and not positions.ndim:
                values = self.marks(lines, int(positions), cells[positions], keys[0])
            else:
                parts = [self.numbers(lines, p, cells[p]) for p in positions.ravel().tolist()]
                if positions.ndim and any(part.ndim > 1 for part in parts):
                    raise placed(f"line {lines[0]}", f"{log.field(keys)} must be single numbers.")
                shape = (len(lines), *positions.shape)
                values = np.stack(parts, 1).reshape(shape) if positions.ndim else parts[0]
            put(columns, keys, as_meant(log, keys, values))
        if "terminated" not in columns and "done" not in columns:
            columns["terminated"] = np.zeros(len(lines), bool)
        try:
            marks = names.take_marks(columns, log, len(log.files))
            names.place_others(columns)
            names.resolve_done(columns, log)
            log.add(columns, np.array(lines), **marks)
        except DatasetError as error:
            raise placed(f"line {lines[0]}", error) from None

    def marks(self, lines: Sequence[int], position: int, cells: Sequence[str], key: str) -> Any:
        stripped = [cell.strip() for cell in cells]
        if "" in stripped:
            raise self.error(lines[stripped.index("")], position, "is empty.")
        if key == "episode":
            return object_array(stripped)
        values = self.anything(lines, position, cells)
        is_whole = (
            values.dtype.kind == "f" and (abs(values) < 2**53).all() and not (values % 1).any()
        )
        return values.astype(np.int64) if is_whole else values

    def anything(self, lines: Sequence[int], position: int, cells: Sequence[str]) -> Any:
        """A column that learning does not read: numbers if it has them, else its text."""
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) and not self.header.cells[position]:
            return None
        aside = _Table(self.header, self.log)  # Its decimal marks prove nothing about the others.
        with contextlib.suppress(DatasetError):
            if all(len(cell) != 1 or cell.isdigit() for cell in stripped):
                return aside.numbers(lines, position, [cell or "nan" for cell in stripped])
        return object_array(stripped)

    def numbers(self, lines: Sequence[int], position: int, cells: Sequence[str]) -> np.ndarray:
        for kind in (int, float):
            try:
                values = np.fromiter(map(kind, cells), kind, len(cells))
            except (ValueError, OverflowError):
                continue
            if kind is float and ("." not in self.seen or not self.is_sure):
                self.see(".", lines, position, cells)
            return values
        with contextlib.suppress(KeyError):
            return np.array([_WORDS[cell.strip().lower()] for cell in cells])
        if re.match(r"\s*(\[|\(.*, |\(.*,\))", cells[0]):  # To a spreadsheet, (5) is -5.
            return self.lists(lines, position, cells)
        for mark in ",.":
            self.see(mark, lines, position, cells)
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            text = cell.strip().lower().replace(",", ".").replace("−", "-")
            try:
                values[row] = _WORDS[text] if text in _WORDS else float(text)
            except ValueError:
                fault = f"has {cell!r:.80}, which is not a number." if text else "is empty."
                raise self.error(lines[row], position, fault) from None
        return values

    def lists(self, lines: Sequence[int], position: int, cells: Sequence[str]) -> np.ndarray:
        """Cells that each hold a vector, as Python or NumPy prints one."""
        rows = [re.split(r"[\s,]+", cell.strip()[1:-1].strip().rstrip(",")) for cell in cells]
        for line, cell, row in zip(lines, cells, rows, strict=True):
            if cell.strip()[:1] + cell.strip()[-1:] not in ("[]", "()") or len(row) != len(rows[0]):
                fault = f"has {cell!r:.80}, which is not a list of {len(rows[0])} numbers."
                raise self.error(line, position, fault)
            if any(item[:1] in ("[", "(") for item in row):
                raise self.error(line, position, "has nested lists. Give each value a column.")
        aside = _Table(self.header, self.log)
        aside.decimal = "."
        return np.stack(
            [aside.numbers(lines, position, part) for part in zip(*rows, strict=True)], 1
        )

    def see(self, mark: str, lines: Sequence[int], position: int, cells: Sequence[str]) -> None:
        """Note a decimal mark. A file has only one, or some separate thousands."""
        for line, cell in zip(lines, cells, strict=True):
            if mark not in cell or not re.fullmatch(r"[-+−\d.,eE\s]+", cell):
                continue
            if self.decimal not in (None, mark):
                fault = f"has {cell!r:.80}, but the decimal mark is {self.decimal!r}."
                raise self.error(line, position, fault)
            self.seen.setdefault(mark, (line, position, cell))
            if len(self.seen) > 1:
                other, _, example = next(iter(self.seen.values()))
                raise self.error(
                    line,
                    position,
                    f"has {cell!r:.80}, but line {other} has {example!r:.80}. Use one decimal "
                    "mark, and no separator for thousands.",
                )
            self.is_sure = self.is_sure or not _MAY_BE_THOUSANDS.fullmatch(cell.strip())
            if self.is_sure:
                return

    def finish(self, name: str) -> None:
        for mark, (line, position, cell) in self.seen.items():
            if not self.is_sure and (mark == "," or self.header.separator == ";"):
                raise self.error(
                    line,
                    position,
                    f"has {cell!r}, where {mark!r} may mark decimals or thousands. Pass "
                    f"decimal={mark!r}, or remove the separators of thousands.",
                )
        line, cells = self.last
        arrays = [part for keys, part in self.header.layout.items() if keys[0] in _CAN_BE_CUT]
        is_unended = cells and not self.last_line.endswith("\n")
        if is_unended and any(len(cells) - 1 in positions for positions in arrays):
            self.log.notes.append(
                f"{name}, line {line}: the file has no final line break, so "
                f"{self.header.cells[-1]!r} may be cut off. It is read as {cells[-1]!r:.80}."
            )

    def error(self, line: int, position: int, fault: str) -> DatasetError:
        return placed(f"line {line}", f"{self.header.cells[position]!r} {fault}")
