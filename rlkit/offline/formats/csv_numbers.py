"""Numbers from the cells of a CSV file, whose decimal mark may be a point or a comma."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.formats import csv_printed
from rlkit.offline.log import error_at
from rlkit.spaces import object_array

_TRUE = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar")
_FALSE = ("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar")
_WORDS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_OTHER_MARK = {".": ",", ",": "."}
_MAY_BE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")
_VALUE = re.compile(r"[-+−]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)|true|false", re.I)
_HAS_THOUSANDS = re.compile(r"[-+]?\d{1,3}([.'\s]\d{3})+(\.\d*)?")
# No flags or numbers: a lone letter, 1_2 (to Python, 12), 007, and an id that no int64 can hold.
_LABEL = re.compile(r"\D|[^(]*\d_.*|0\d+|9[3-9]\d{17}|\d{20,}", re.S)


def is_value(cell: str) -> bool:
    """Whether a cell holds a number, a flag that is spelled out, or an array of those."""
    return _VALUE.fullmatch(cell.strip()) is not None or (
        csv_printed.is_printed(cell)
        and re.search(r"[\[(]\s*([-+.\d]|True|False)", cell) is not None
    )


class Cells(NamedTuple):
    """Some cells of one column, with the line of each."""

    name: str
    lines: Sequence[int]
    texts: Sequence[str]

    def error(self, row: int, fault: str) -> DatasetError:
        return error_at(f"line {self.lines[row]}", f"{self.name!r} {fault}")

    def only(self, row: int) -> "Cells":
        return Cells(self.name, [self.lines[row]], [self.texts[row]])


class NumberReader:
    """Reads the cells of one file. `finish` raises if the decimal mark is still ambiguous."""

    def __init__(self, decimal: str | None) -> None:
        self._decimal = decimal
        self._is_sure = decimal is not None
        self._first: dict[str, Cells] = {}
        """The first cell with each decimal mark."""
        self._loose: dict[tuple[str, str], tuple[Cells, bool]] = {}
        """The same for each column of `numbers_or_text`, and whether it leaves no doubt."""
        self._listed: Cells | None = None
        """The first array with a decimal point. It has one even beside decimal commas."""

    def numbers(self, cells: Cells) -> np.ndarray:
        texts = cells.texts
        for kind in (int, float):
            try:
                values = np.fromiter(map(kind, texts), kind, len(texts))
            except (ValueError, OverflowError):
                continue
            if kind is float and ("." not in self._first or not self._is_sure):
                self._see(".", cells)
            return values
        with contextlib.suppress(KeyError):
            return np.array([_WORDS[cell.strip().lower()] for cell in texts])
        if any(map(csv_printed.is_printed, texts)):
            if self._listed is None:
                pointed = (row for row, cell in enumerate(texts) if re.search(r"\d\.\d", cell))
                self._listed = next(map(cells.only, pointed), None)
            return _arrays(cells)
        for mark in ",.":
            self._see(mark, cells)
        values = np.empty(len(texts))
        for row, cell in enumerate(texts):
            text = cell.strip().lower().replace(",", ".").replace("−", "-")
            try:
                values[row] = _WORDS[text] if text in _WORDS else float(text)
            except ValueError:
                fault = f"has {cell!r:.80}, which is not a number." if text else "is empty."
                if _HAS_THOUSANDS.fullmatch(text):
                    fault += " Remove the separators of thousands."
                raise cells.error(row, fault) from None
        return values

    def numbers_or_text(self, cells: Cells) -> np.ndarray:
        """A column that learning does not read. Its marks prove nothing about the others."""
        texts = [cell.strip() for cell in cells.texts]
        if any(map(_LABEL.fullmatch, texts)):
            return object_array(texts)
        aside = NumberReader(self._decimal)
        try:
            values = aside.numbers(cells._replace(texts=[text or "nan" for text in texts]))
        except DatasetError:
            return object_array(texts)
        for mark, cell in aside._first.items():
            first, was_sure = self._loose.get((cells.name, mark), (cell, False))
            self._loose[cells.name, mark] = first, was_sure or aside._is_sure
        return values

    def finish(self, separator: str) -> None:
        # Where semicolons separate cells, a point is as likely to separate thousands.
        doubted = ",." if separator == ";" else ","
        for mark, cell in self._first.items():
            if not self._is_sure and mark in doubted:
                raise _doubt(cell, mark, f"Pass decimal={mark!r}")
        examples = self._first or ({} if self._listed is None else {".": self._listed})
        known = self._decimal or next(iter(examples), None)
        for (_, mark), (cell, is_sure) in self._loose.items():
            other = _OTHER_MARK[mark]
            as_text = f"decimal={other!r} to keep such cells as text"
            if known is None and not is_sure and mark in doubted:
                raise _doubt(cell, mark, f"Pass decimal={mark!r}, or {as_text}")
            # Beside decimal points, even 3,4 is more likely a pair than a number.
            if known == other and (mark == "," or not is_sure):
                example = examples[other]
                raise cell.error(
                    0,
                    f"has {cell.texts[0]!r:.80}, but {example.name!r} has {example.texts[0]!r:.80}"
                    f", so {mark!r} may separate thousands or items. Remove it, or pass {as_text}.",
                )

    def _see(self, mark: str, cells: Cells) -> None:
        """Note a decimal mark. A file has only one, or some separate thousands."""
        for row, cell in enumerate(cells.texts):
            if mark not in cell or not re.fullmatch(r"[-+−\d.,eE\s]+", cell):
                continue
            if self._decimal not in (None, mark):
                fault = f"has {cell!r:.80}, but the decimal mark is {self._decimal!r}."
                raise cells.error(row, fault)
            self._first.setdefault(mark, cells.only(row))
            if (other := self._first.get(_OTHER_MARK[mark])) is not None:
                raise cells.error(
                    row,
                    f"has {cell!r:.80}, but line {other.lines[0]} has {other.texts[0]!r:.80}. Use "
                    "one decimal mark, and no separator for thousands.",
                )
            self._is_sure = self._is_sure or not _MAY_BE_THOUSANDS.fullmatch(cell.strip())
            if self._is_sure:
                return


def _doubt(cell: Cells, mark: str, mend: str) -> DatasetError:
    return cell.error(
        0,
        f"has {cell.texts[0]!r}, where {mark!r} may mark decimals or thousands. {mend}, or remove "
        "the separators of thousands.",
    )


def _arrays(cells: Cells) -> np.ndarray:
    """Cells that each hold an array. Those of one value may also be bare numbers."""
    shapes, rows = [], []
    for row, cell in enumerate(cells.texts):
        try:
            shape, items = csv_printed.parse(cell) if csv_printed.is_printed(cell) else ((), [cell])
        except DatasetError as error:
            raise cells.error(row, f"has {cell!r:.80}, {error}") from None
        shapes.append(shape)
        rows.append(items)
        if shape != shapes[0] and not len(items) == len(rows[0]) == 1:
            fault = f"has {cell!r:.80}, but line {cells.lines[0]} has {cells.texts[0]!r:.80}."
            raise cells.error(row, f"{fault} All rows need the same shape.")
    reader = NumberReader(".")
    parts = [reader.numbers(cells._replace(texts=part)) for part in zip(*rows, strict=True)]
    return np.stack(parts, 1).reshape(len(rows), *max(shapes, key=len))
