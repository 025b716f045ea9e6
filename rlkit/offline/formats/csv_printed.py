"""Cells that hold a list, an array or a tensor as Python prints it, which pandas writes as is."""

import math
import re

from rlkit.errors import DatasetError
from rlkit.spaces.columns import MAX_DEPTH

_CALL = r"(?:(?:np|numpy|torch|tf|jnp)\.)?(?:[aA]rray|[tT]ensor|u?int\d+|float\d+|bool_?)\("
# To a spreadsheet, (5) is -5.
_START = re.compile(rf"\s*(\[|\(.*, |\(.*,\)|{_CALL}|np\.(True|False)_)")
_KEYWORD = re.compile(r",\s*\w+=(?:\([^()]*\)|<[^<>]*>|'[^']*'|[\w.:]+)")
_TOKEN = re.compile(rf"{_CALL}|[\[\]()]|[^\s,\[\]()]+")
_NUMPY_FLAG = re.compile(r"np\.(True|False)_")
_FLAT = re.compile(r"\[[^\[\]()=_]*\]")
_NO_ARRAY = "which is not a list of numbers."

Shape = tuple[int, ...]


def is_printed(cell: str) -> bool:
    return _START.match(cell) is not None


def parse(cell: str) -> tuple[Shape, list[str]]:
    """The shape of a cell's array, and the text of each value. An error says "which is ..."."""
    text = cell.strip()
    if "..." in text:
        raise DatasetError(
            "which was printed with values left out. Write the file again with array.tolist() in "
            "each cell, or with a column for each value."
        )
    if not _FLAT.fullmatch(text):
        text = _NUMPY_FLAG.sub(r"\1", _KEYWORD.sub("", text))
    if re.search(r"\d,\d", text) and re.search(r"[\d.],?\s+[-+\d.]", text):
        raise DatasetError(
            "where ',' may mark decimals, thousands or the next item. In a list, use decimal "
            "points and separate all items alike."
        )
    if _FLAT.fullmatch(text):
        items = text[1:-1].replace(",", " ").split()
        shape: Shape = (len(items),)
    else:
        shape, items = _nested(text)
    if not items or len(items) != math.prod(shape) or re.search(r"[,\[(]\s*,", text):
        raise DatasetError(_NO_ARRAY)
    return shape, items


def _nested(text: str) -> tuple[Shape, list[str]]:
    items: list[str] = []
    open_: list[tuple[str, list[Shape]]] = [("", [])]  # each opening, and the shapes inside it
    for token in _TOKEN.findall(text):
        if token[-1] in "[(":
            open_.append((token, []))
        elif token in ("]", ")"):
            opening, inside = open_.pop()
            is_call = len(opening) > 1
            if opening[-1:] + token not in ("[]", "()") or len(set(inside)) != 1:
                raise DatasetError(_NO_ARRAY)
            open_[-1][1].append(inside[0] if is_call else (len(inside), *inside[0]))
        else:
            items.append(token)
            open_[-1][1].append(())
        if len(open_) > MAX_DEPTH // 2:
            raise DatasetError(_NO_ARRAY)
    if len(open_) > 1 or len(open_[0][1]) != 1:
        raise DatasetError(_NO_ARRAY)
    return open_[0][1][0], items
